"""What a finished image has installed: whether that is what the lock file says, and whether it has two of a kind."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from imgbuild import plan as p
from imgbuild.engines.protocol import Engine
from imgbuild.errors import Error
from imgbuild.oci.packages import dpkg_packages, reached_from
from imgbuild.progress import Progress

SCRIPT = Path(__file__).with_suffix(".sh")
MPI_BLOCKS = {"mpich": "MPICH", "mpich-pmix": "MPICH", "openmpi": "Open MPI", "hpcx": "Open MPI"}
MPI_PACKAGES = {"MPICH": "libmpich", "Open MPI": "libopenmpi"}
PYTHON_TOOLS = re.compile(r"python3-(dev|venv|pip|minimal|full|tk|setuptools|wheel)")


@dataclass(frozen=True)
class Installed:
    packages: dict[tuple[str, str, str], str]  # Versions, by manager, prefix and name.
    pythons: list[str]
    mpis: list[tuple[str, str]]


def parse_installed(text: str) -> Installed:
    found = Installed({}, [], [])
    for line in text.splitlines():
        match line.split(" "):
            case ["apt" | "pip" | "conda" as manager, prefix, name, version]:
                found.packages[manager, prefix, canonicalize_name(name) if manager == "pip" else name] = version
            case ["python", prefix]:
                found.pythons.append(prefix)
            case ["mpi", prefix, kind] if (pair := (prefix, kind.replace("nM", "n M"))) not in found.mpis:
                found.mpis.append(pair)
    return found


def read_installed(engine: Engine, image: str) -> Installed:
    listed = engine.run(image, ["/bin/sh", "-c", SCRIPT.read_text()]).checked("cannot list the image's packages")
    return parse_installed(listed.text)


def check_installed(engine: Engine, image: str, plan: p.Plan, progress: Progress, *, locked: bool) -> None:
    blocks = {step.origin.block for step in plan.steps}
    own = [step for step in plan.steps if isinstance(step, p.Packages) and not step.origin.used_at]
    environments, has_mpi = blocks & {"python", "conda"}, bool(blocks & MPI_BLOCKS.keys())
    two_pythons = len(environments) > 1 or (environments and any(map(_python_libraries, own)))
    if not (plan.unpinned or two_pythons or (has_mpi and _may_bring_mpi(plan, own))):
        return
    found = read_installed(engine, image)
    for warning in (*_two_pythons(found, plan, own), *(_two_mpis(found, plan, engine, image) if has_mpi else ())):
        progress.warn(warning)
    if differences := list(_differences(found, plan.unpinned or ())):
        summary = f"`run` steps of {plan.variant} have installed other packages than imgbuild.lock has"
        advice = "Name the versions in those steps, or run `imgbuild lock`."
        error = Error(summary, details="\n".join(differences), advice=advice)
        if locked and not plan.upgraded:
            raise error
        progress.warn(str(error))


def _may_bring_mpi(plan: p.Plan, own: Sequence[p.Packages]) -> bool:
    installs = (isinstance(step, p.Run) and not step.origin.used_at and "install" in step.script for step in plan.steps)
    return bool(own) or any(installs) or any(isinstance(step, p.File) and step.manager for step in plan.every_step)


def _differences(found: Installed, locked: Sequence[str]) -> Iterator[str]:
    for manager, prefix, name, version in (line.split(" ") for line in locked):
        if (now := found.packages.get((manager, prefix, name))) != version:
            yield f"  {manager}: {name} is {now or 'missing'}, and the lock has {version}"


def _python_libraries(step: p.Packages) -> list[str]:
    names = (name.partition("=")[0] for name in step.for_apt)
    asked = (name for name in names if name not in step.automatic)
    return [name for name in asked if name.startswith("python3-") and not PYTHON_TOOLS.fullmatch(name)]


def _two_pythons(found: Installed, plan: p.Plan, own: Sequence[p.Packages]) -> Iterator[str]:
    outputs = (step for step in plan.steps if isinstance(step, p.Outputs))
    origins = {path: step.origin for step in outputs for path in step.paths if step.origin.block in ("python", "conda")}
    if not (prefixes := [prefix for prefix in found.pythons if prefix in origins]):
        return
    first, by_block = prefixes[0], {origins[prefix].block: prefix for prefix in prefixes}
    if len(by_block) > 1:
        other = next(prefix for prefix in prefixes if origins[prefix].block != origins[first].block)
        yield (
            f"{origins[by_block['python']].own_place}: the image has two Pythons. `python` is the one in {first}, "
            f"and cannot import what is in {other}.\nFor one environment, leave the python block out, and give its "
            "packages to conda's own `pip` parameter: {use: conda, with: {pip: [...]}}"
        )
    for step in own:
        if names := _python_libraries(step):
            yield (
                f"{step.origin.at}: the image has two Pythons. Only /usr/bin/python3 can import {', '.join(names)}, "
                f"and `python` is the one in {first}.\nName the library in the {origins[first].block} block instead."
            )


def _two_mpis(found: Installed, plan: p.Plan, engine: Engine, image: str) -> Iterator[str]:
    meant = {MPI_BLOCKS[block] for step in plan.steps if (block := step.origin.block) in MPI_BLOCKS}
    for prefix, kind in found.mpis:
        beside = f"beside the recipe's {' and '.join(sorted(meant))}"
        if prefix == "/usr" and kind not in meant:
            packages = dpkg_packages(engine.run(image, ["/bin/cat", "/var/lib/dpkg/status"]).text)
            steps = [step for step in plan.steps if isinstance(step, p.Packages)]
            for step, name in [(found, word.partition("=")[0]) for found in steps for word in found.for_apt]:
                brings = any(other.startswith(MPI_PACKAGES[kind]) for other in reached_from(name, packages))
                if brings and name not in step.automatic:
                    culprit = f"{step.origin.own_place}: the package {name}"
                    break
            else:
                culprit = "the base or a `run` step"
            yield (
                f"{culprit} has brought in {kind}, {beside}. Its programs use {kind}, and mpiexec may be either's.\n"
                "Use one MPI: its own block, or the package's build for the other, or a build from source."
            )
        elif prefix != "/usr" and not prefix.startswith(("/opt/mpi/", "/opt/hpcx", "/opt/paraview")):
            yield (
                f"a package in {prefix} has brought in its own {kind}, {beside}. Its programs use that one.\n"
                "To use the image's, have pip compile the package, as with `--no-binary mpi4py`."
            )
