"""The rule env-value: names and values that do not survive a runtime's own converter."""

import re
from collections.abc import Iterator

from imgbuild import environment, shell
from imgbuild.doctor.finding import ADAPT, Finding, listed
from imgbuild.doctor.image import ExaminedImage
from imgbuild.environment import rules

ENROOT_MANGLES = re.compile(r"""(?s)ENROOT_.*|.*(\n|\$\{.*\}).*|[^=]*=(["'\\]).*\2""")
APPTAINER_MANGLES = re.compile(r"`|\$[\w{(@*#?$!-]|\\[\\$\"]|\\$")
EXECUTED = re.compile(r"`|\$\(")


def env_value(image: ExaminedImage) -> Iterator[Finding]:
    def finding(names: list[str], message: str, fix: str, *runtimes: str, note: bool = False) -> Iterator[Finding]:
        if names:
            evidence = tuple(map(image.variable, names))
            yield Finding("env-value", "note" if note else "warning", message % listed(names), fix, evidence, runtimes)

    env = {name: value for name, value in image.runtime.env.items() if not rules.belongs_to_the_shell(name)}
    yield from finding(
        [name for name in env if not shell.NAME.fullmatch(name)],
        "No shell can hold a variable with such a name, so these are dropped: %s.",
        "Rename them, or start the program with `env 'NAME=VALUE'`.",
        *("enroot", "pyxis", "apptainer"),
    )
    yield from finding(
        [name for name in image.runtime.env if name in environment.APPTAINER_KEEPS],
        "Apptainer does not take %s from an image.",
        "Do not rely on them; `apptainer --home` chooses the home directory.",
        "apptainer",
        note=True,
    )
    if image.oci is None:
        return  # What a converter has done to the values can no longer be told.
    repair = f"{ADAPT} adds scripts that repair them. `imgbuild convert` keeps them exact."
    if image.baked_at is None:
        by_enroot = [name for name, value in env.items() if ENROOT_MANGLES.fullmatch(f"{name}={value}")]
        yield from finding(by_enroot, "`enroot import` mangles or drops %s.", repair, "enroot", "pyxis")
        by_apptainer = [name for name, value in env.items() if APPTAINER_MANGLES.search(value)]
        message = "After `apptainer build` or `pull`, a shell evaluates %s; one lone backtick loses every variable."
        yield from finding(by_apptainer, message, repair, "apptainer")
    else:
        executed = [name for name, value in env.items() if EXECUTED.search(value)]
        message = "After `apptainer build` or `pull`, a command in %s runs before the value is repaired."
        yield from finding(executed, message, "Write the SIF with `imgbuild convert`.", "apptainer", note=True)
