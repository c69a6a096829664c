"""What every route should show: the image's ENV, and all that baking it would add."""

import contextlib
from dataclasses import dataclass

from imgbuild.environment import PER_USER
from imgbuild.environment.report import SURVEY_SECONDS, from_records, survey_command
from imgbuild.errors import Error
from imgbuild.oci.image import RuntimeConfig
from imgbuild.runtimes import Unavailable
from imgbuild.verify.probe import ask
from imgbuild.verify.routes import RouteFailed, Routes

RUNTIME_SETS = ("HOME", "HOSTNAME", "TERM", "SHELL", "USER", "LOGNAME", "PS1", "IMGBUILD_ENV")


@dataclass(frozen=True)
class Expected:
    variables: dict[str, str]
    under_home: dict[str, str]
    """What follows HOME in each, wherever a start-up script runs."""
    directories: list[str]
    """Variables that must name a writable directory."""
    commands: list[str]
    workdir: str
    """Checks start here on every route, as they do in the build."""
    trouble: str = ""
    """Why the start-up files could not be read, in which case the rest is incomplete."""


def expectation(routes: Routes, runtime: RuntimeConfig | None) -> Expected:
    records, trouble = None, ""
    for route in routes.plain():
        with contextlib.suppress(Unavailable):
            try:
                records = ask(route, survey_command(runtime or RuntimeConfig()), SURVEY_SECONDS).records
            except RouteFailed as failure:
                records, trouble = [], str(failure).removeprefix("the command did not run: imgbuild: ")
            break
    if records is None:
        raise Error(
            "no runtime on this machine can run this source", advice="verify uses Docker, enroot and Apptainer."
        )
    report = from_records(records)
    variables = {**(runtime.env if runtime else report.image), **report.baked}
    directories = variables.get(PER_USER, "").replace(":", " ").split()
    own = {*RUNTIME_SETS, *directories, *report.per_user}
    fixed = {name: value for name, value in variables.items() if name not in own}
    commands, workdir = sorted({*report.commands, *report.present}), (runtime.workdir or "/") if runtime else "."
    return Expected(fixed, report.per_user, directories, commands, workdir, trouble)
