"""Warnings about steps that are valid but probably mistaken, and advice for steps that fail."""

import re
from collections.abc import Iterator
from pathlib import Path

from imgbuild.plan import Copy, Env, Origin, Plan
from imgbuild.system import limits, local
from imgbuild.system.digests import of_each

BUILDING_BLOCKS = ("pip-dependencies", "pip-metadata", "pip-code", "cmake", "autotools")
NEEDS_A_PACKAGE = re.compile(
    r"\.h(pp)?: No such file|(cc|\+\+)'? failed: No such file|(?i:could not find|unknown compiler|cannot find -l)"
    r"|No CMAKE_\w+_COMPILER|configure: error|Cannot compile"
)
KEEPING_OWNERS = (
    "A .sqsh or SIF has no owners anyway, but a pushed image would be wrong. Keeping them needs user namespaces,\n"
    "Linux 5.5 or later, and extended attributes in IMGBUILD_SCRATCH."
)
STORAGE = {
    "docker": "the daemon's data-root, which `docker info` names and `docker system prune` empties",
    "podman": "the graphroot of storage.conf, which `buildah info` or `podman info` names",
    "apptainer": "APPTAINER_TMPDIR, or else TMPDIR or /tmp",
}


def likely_mistakes(plan: Plan) -> Iterator[str]:
    known = {"HOME", "USER", "PATH", "PWD"}
    for step in plan.every_step:
        if isinstance(step, Env):
            for variable in step.variables:
                named = [f"${name}" for name in re.findall(r"\$\{?(\w+)", variable.value) if name in known]
                for text in [*named, *re.findall(r"(?:^|:)(~)/", variable.value)][:1]:
                    yield f"{step.origin.at}: values are literal, so the {text} in {variable.name} is not expanded"
                known.add(variable.name)
        elif isinstance(step, Copy):
            for name in _windows_scripts(step):
                yield f"{step.origin.at}: {name} has Windows line ends, so its #! line will not work"


def advice_on_pins(output: str, plan: Plan) -> str:
    """Return advice if a step has failed because it cannot have what the lock file pins."""
    if not plan.locked_at:
        return ""
    renew = "Run `imgbuild lock` to take today's releases"
    if gone := re.findall(r"Version '([^']+)' for '([^']+)' was not found", output):
        names = ", ".join(f"{name} {version}" for version, name in gone)
        return (
            f"imgbuild.lock pins what apt can no longer get: {names}.\n{renew}, or keep these with Debian's snapshot:\n"
            f"  --snapshot http://snapshot.debian.org/archive/debian/{plan.locked_at}\n"
        )
    if gone := re.findall(r"No match for argument: (\S+)|'(\S+)' not found in package names", output):
        return f"imgbuild.lock pins what the repositories no longer have: {', '.join(map(''.join, gone))}.\n{renew}.\n"
    if re.search("No solution found|Hash mismatch|Cannot solve the request|No candidates", output):
        return f"imgbuild.lock pins a release that can no longer be had, or whose file has changed. {renew}.\n"
    return ""


def advice_for(output: str, engine: str, origin: Origin | None) -> str:
    """Return advice on a failed step's output, or "" if there is none."""
    if "xec format error" in output:
        return "An image for another processor needs qemu-user-static.\n"
    if re.search("No space left on device|Disk quota exceeded|enough free space", output, re.IGNORECASE):
        if engine == "builtin":
            return f"Steps write to {local.location()}. Set IMGBUILD_SCRATCH to a directory with more room.\n"
        return f"Steps write to {STORAGE.get(engine, STORAGE['podman'])}.\n"
    if re.search("(?i)(can.?t|cannot) fork|fork: (retry: )?Resource temporarily", output):
        return f"{limits.out_of_processes('a process').summary.capitalize()}.\n"
    if origin and origin.used_at and origin.block in BUILDING_BLOCKS and NEEDS_A_PACKAGE.search(output):
        example = "gcc, python3-dev" if origin.block.startswith("pip") else "gfortran, libfftw3-dev"
        return (
            f"Something for compiling is missing. Name it in the block's `build_packages`, such as [{example}]. "
            "For MPI, that is libmpich-dev or libopenmpi-dev.\n"
        )
    if not (missing := re.search(r"(?m)([\w.+-]+): (?:command )?not found$", output)):
        return ""
    advice = f"No earlier step has put {missing[1]} on PATH. A variant's own steps come after those under `steps`.\n"
    if re.match(r"mpi(cc|cxx|c\+\+)", missing[1]):
        advice += "An MPI block keeps its compilers only with `with: {compilers: true}`.\n"
    return advice


def _windows_scripts(step: Copy) -> list[str]:
    members = ("",) if step.members is None else step.members
    verdicts = of_each("line ends", step.source, members, lambda member: _is_windows_script(step.source / member))
    return [(step.source / member).name for member in members if verdicts[member]]


def _is_windows_script(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return re.fullmatch(rb"#!.*\r\n", file.readline(256)) is not None
