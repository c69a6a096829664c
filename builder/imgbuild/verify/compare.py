"""What every route should show (the image's ENV, and all that baking would add), and how one route differs."""

from collections.abc import Iterator
from dataclasses import dataclass

from imgbuild.environment import ALIAS_DIRECTORY, GLVND_DIRECTORY, PER_USER, rules
from imgbuild.environment.report import SURVEY_SECONDS, from_records, survey_command
from imgbuild.errors import Error
from imgbuild.launch import GLVND
from imgbuild.oci.image import DEFAULT_PATH, RuntimeConfig
from imgbuild.runtimes import Unavailable
from imgbuild.verify import hostile
from imgbuild.verify.failure import RouteFailed
from imgbuild.verify.needs import Needs
from imgbuild.verify.probe import ProbeOutput, run_on
from imgbuild.verify.routes import Route, Routes

APPTAINER_LIBS = "/.singularity.d/libs"
SYSTEM_DIRECTORIES = set(DEFAULT_PATH.split(":"))
SET_BY_RUNTIMES = ("HOME", "HOSTNAME", "TERM", "SHELL", "USER", "LOGNAME", "PS1", "IMGBUILD_ENV")


@dataclass(frozen=True)
class Expected:
    variables: dict[str, str]
    # Variables that start with HOME, each with the rest of its value. Only start-up scripts set them.
    under_home: dict[str, str]
    directories: list[str]  # Variables that must name a writable directory.
    commands: list[str]
    workdir: str  # Checks start here on every route, as they do in the build.
    needs: Needs
    unwatched: str = ""  # Which part of the entrypoint could not be watched.
    trouble: str = ""  # Why the start-up files could not be read, in which case the rest is incomplete.


def expectation(routes: Routes, runtime: RuntimeConfig | None, needs: Needs) -> Expected:
    """Run survey.sh on the plainest route that this machine has. `runtime` is None for a .sqsh or SIF."""
    records, trouble = [], ""
    for route in routes.plain():
        try:
            records = run_on(route, survey_command(needs.original), SURVEY_SECONDS).records
        except Unavailable:
            continue
        except RouteFailed as failure:
            trouble = str(failure).removeprefix("the command did not run: imgbuild: ")
        break
    else:
        advice = "verify uses Docker, enroot and Apptainer."
        raise Error("no runtime on this machine can run this source", advice=advice)
    report = from_records(records)
    variables = {**(runtime.env if runtime else report.image), **report.baked}
    directories = variables.get(PER_USER, "").replace(":", " ").split()
    varying = {*SET_BY_RUNTIMES, *directories, *report.per_user}
    fixed = {name: value for name, value in variables.items() if name not in varying}
    commands, workdir = sorted({*report.commands, *report.present}), (runtime.workdir or "/") if runtime else "."
    return Expected(
        fixed,
        report.per_user,
        directories,
        commands=commands,
        workdir=workdir,
        needs=needs,
        unwatched=report.unwatched,
        trouble=trouble,
    )


@dataclass(frozen=True)
class Finding:
    kind: str  # start, environment, commands, files, host, processes, checks, gpu or mpi
    name: str
    message: str


def compare(route: Route, expected: Expected, output: ProbeOutput) -> Iterator[Finding]:
    found = output.environment
    wanted = dict(expected.variables)
    if route.scripts:
        wanted |= {name: found.get("HOME", "").rstrip("/") + rest for name, rest in expected.under_home.items()}
    if route.job:
        wanted.pop("TMPDIR", None)  # A job has its own.
    for name, value in wanted.items():
        if name not in found:
            yield Finding("environment", name, f"{name} is not set")
        elif not _same(name, value, found[name]):
            yield Finding("environment", name, _difference(name, value, found[name]))
    for name in () if route.read_only else expected.directories:
        if name not in dict(output.of("writable")):
            yield Finding("environment", name, f"{name} does not name a writable directory")
    for name, path in output.of("command"):
        if path != f"{ALIAS_DIRECTORY}/{name}":
            yield Finding("commands", name, f"{name} runs {path}, not its alias" if path else f"{name} is not found")
    for path, _ in output.of("unreadable"):
        yield Finding("files", path, f"{path} cannot be read")
    for path, _ in output.of("read-only"):
        yield Finding("files", path, f"{path} cannot be written")
    for text, _ in output.of("mpiexec"):
        yield Finding("commands", "mpiexec", f"in a Slurm job, `mpiexec -n 2` does not start two ranks: {text[:200]}")
    yield from _from_the_host(expected, output)
    for _, command in output.of("stray"):
        yield Finding("processes", command.strip()[:60], f"something else is running: {command.strip()[:200]}")


def _from_the_host(expected: Expected, output: ProbeOutput) -> Iterator[Finding]:
    if leaked := sorted(name for name, value in output.environment.items() if hostile.MARK in value):
        yield Finding("host", leaked[0], f"the host's variables get in: {', '.join(leaked)}")
    for name, _ in output.of("home"):
        yield Finding("host", name, f"{name} takes packages from the user's home directory")
    if expected.needs.has_glvnd and (APPTAINER_LIBS, "") in output.of("glvnd"):
        yield Finding("host", "glvnd", "under --nv, the host's libGLdispatch.so.0 comes before the image's")


def _same(name: str, wanted: str, found: str) -> bool:
    if name == "LD_LIBRARY_PATH":
        added = (APPTAINER_LIBS, GLVND_DIRECTORY, GLVND)
        return [entry for entry in found.split(":") if entry not in added] == wanted.split(":") or found == wanted
    if name == "PATH" and found.startswith(f"{wanted}:"):
        # Apptainer appends the system's directories to a PATH that lacks them.
        return set(found[len(wanted) + 1 :].split(":")) <= SYSTEM_DIRECTORIES - set(wanted.split(":"))
    return found == wanted


def _difference(name: str, wanted: str, found: str) -> str:
    if rules.is_private(name, wanted) or rules.is_private(name, found):
        return f"{name} has another value"
    lost = [entry for entry in wanted.split(":") if entry not in (*found.split(":"), ALIAS_DIRECTORY)]
    if name.endswith("PATH") and ":" in wanted and lost:
        return f"{name} lacks {', '.join(lost)}"
    return f"{name} is {_shortened(found)!r}, not {_shortened(wanted)!r}"


def _shortened(value: str) -> str:
    return value if len(value) <= 200 else f"{value[:197]}..."
