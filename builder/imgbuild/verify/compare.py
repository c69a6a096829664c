"""What one route showed, against what is expected."""

from collections.abc import Iterator
from dataclasses import dataclass

from imgbuild.environment import ALIAS_DIRECTORY, rules
from imgbuild.oci.image import DEFAULT_PATH
from imgbuild.verify.expect import Expected
from imgbuild.verify.probe import Answer
from imgbuild.verify.routes import Route

APPTAINER_LIBS = "/.singularity.d/libs"
SYSTEM_DIRECTORIES = set(DEFAULT_PATH.split(":"))


@dataclass(frozen=True)
class Finding:
    kind: str
    """start, environment, commands, processes or checks"""
    name: str
    message: str


def compare(route: Route, expected: Expected, answer: Answer) -> Iterator[Finding]:
    found = answer.environment
    wanted = dict(expected.variables)
    if route.scripts:
        wanted |= {name: found.get("HOME", "").rstrip("/") + rest for name, rest in expected.under_home.items()}
    for name, value in wanted.items():
        if name not in found:
            yield Finding("environment", name, f"{name} is not set")
        elif not _same(name, value, found[name]):
            yield Finding("environment", name, _difference(name, value, found[name]))
    writable = {name for name, _ in answer.of("writable")}
    for name in expected.directories:
        if name not in writable:
            yield Finding("environment", name, f"{name} does not name a writable directory")
    for name, path in answer.of("command"):
        if path != f"{ALIAS_DIRECTORY}/{name}":
            yield Finding("commands", name, f"{name} runs {path}, not its alias" if path else f"{name} is not found")
    for _, command in answer.of("stray"):
        yield Finding("processes", command.strip()[:60], f"something else is running: {command.strip()[:200]}")


def _same(name: str, wanted: str, found: str) -> bool:
    if name == "LD_LIBRARY_PATH":
        return [entry for entry in found.split(":") if entry != APPTAINER_LIBS] == wanted.split(":") or found == wanted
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
