"""The rule env-value: names and values that do not survive a runtime's own converter."""

import re
from collections.abc import Iterator

from imgbuild import environment, shell
from imgbuild.doctor.finding import ADAPT, CLUSTER, Finding, Severity, listed
from imgbuild.doctor.image import ExaminedImage
from imgbuild.environment import rules

ENROOT_MANGLES = re.compile(r"""(?s)ENROOT_.*|.*(\n|\$\{.*\}).*|[^=]*=(["'\\]).*\2""")
APPTAINER_MANGLES = re.compile(r"`|\$[\w{(@*#?$!-]|\\[\\$\"]|\\$")
EXECUTED = re.compile(r"`|\$\(")


def env_value(image: ExaminedImage) -> Iterator[Finding]:
    def finding(severity: Severity, message: str, names: list[str], *, fix: str, on: tuple[str, ...]) -> Finding:
        evidence = tuple(map(image.variable, names))
        return Finding("env-value", severity, message % listed(names), fix=fix, evidence=evidence, runtimes=on)

    env = {name: value for name, value in image.runtime.env.items() if not rules.belongs_to_the_shell(name)}
    if names := [name for name in env if not shell.NAME.fullmatch(name)]:
        message = "No shell can hold a variable with such a name, so these are dropped: %s."
        fix = "Rename them, or start the program with `env 'NAME=VALUE'`."
        yield finding("warning", message, names, fix=fix, on=CLUSTER)
    if names := [name for name in image.runtime.env if name in environment.APPTAINER_KEEPS]:
        fix = "Do not rely on them; `apptainer --home` chooses the home directory."
        yield finding("note", "Apptainer does not take %s from an image.", names, fix=fix, on=("apptainer",))
    if image.oci is None:
        return  # A .sqsh or SIF no longer has the original values.
    if image.baked_at is None:
        fix = f"{ADAPT} adds scripts that repair them. `imgbuild convert` keeps them exact."
        if names := [name for name, value in env.items() if ENROOT_MANGLES.fullmatch(f"{name}={value}")]:
            yield finding("warning", "`enroot import` mangles or drops %s.", names, fix=fix, on=("enroot", "pyxis"))
        if names := [name for name, value in env.items() if APPTAINER_MANGLES.search(value)]:
            message = "After `apptainer build` or `pull`, a shell evaluates %s; one lone backtick loses every variable."
            yield finding("warning", message, names, fix=fix, on=("apptainer",))
    elif names := [name for name, value in env.items() if EXECUTED.search(value)]:
        message = "After `apptainer build` or `pull`, a command in %s runs before the value is repaired."
        yield finding("note", message, names, fix="Write the SIF with `imgbuild convert`.", on=("apptainer",))
