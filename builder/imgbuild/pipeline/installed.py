"""Checks a finished image's packages: against the lock file, and for a second Python or MPI."""

import re
from collections.abc import Iterator, Sequence

from imgbuild import plan as p
from imgbuild.contents.mpi import mpis_in
from imgbuild.contents.packages import packages_in, reached_from
from imgbuild.contents.records import SCRIPT, Records
from imgbuild.engines.protocol import Engine
from imgbuild.errors import Error
from imgbuild.progress import Progress

MPI_BLOCKS = {"mpich": "MPICH", "mpich-pmix": "MPICH", "openmpi": "Open MPI", "hpcx": "Open MPI"}
MPI_PACKAGES = {"MPICH": "libmpich", "Open MPI": "libopenmpi"}
PYTHON_TOOLS = re.compile(r"python3-(dev|venv|pip|minimal|full|tk|setuptools|wheel)")


def read_records(engine: Engine, image: str) -> Records:
    listed = engine.run(image, ["/bin/sh", "-c", SCRIPT.read_text()]).checked("cannot list the image's packages")
    return Records(listed.stdout)


def versions_in(records: Records) -> dict[tuple[str, str, str], str]:
    """Return the versions of the packages that a lock file can name, by manager, prefix and name."""
    packages = (package for package in packages_in(records) if not package.is_local)
    return {(found.manager, found.prefix or "-", found.name.partition(":")[0]): found.version for found in packages}


def check_installed(engine: Engine, image: str, plan: p.Plan, progress: Progress, *, locked: bool) -> None:
    blocks = {step.origin.block for step in plan.steps}
    packages = (step for step in plan.steps if isinstance(step, p.Packages))
    own = [step for step in packages if not (step.origin.used_at or step.for_fabric)]
    environments, has_mpi = blocks & {"python", "conda"}, bool(blocks & MPI_BLOCKS.keys())
    two_pythons = len(environments) > 1 or (environments and any(map(_python_libraries, own)))
    if not (plan.unpinned or two_pythons or (has_mpi and _may_bring_mpi(plan, own))):
        return
    found = read_records(engine, image)
    for warning in (*_two_pythons(found, plan, own), *(_two_mpis(found, plan) if has_mpi else ())):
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
    requests = (step for step in plan.every_step if isinstance(step, p.File) and step.manager)
    return bool(own) or any(installs) or any(step.origin.block != "mpich-conda" for step in requests)


def _differences(found: Records, locked: Sequence[str]) -> Iterator[str]:
    versions = versions_in(found)
    for manager, prefix, name, version in (line.split(" ") for line in locked):
        if (now := versions.get((manager, prefix, name))) != version:
            yield f"  {manager}: {name} is {now or 'missing'}, and the lock has {version}"


def _python_libraries(step: p.Packages) -> list[str]:
    names = (name.partition("=")[0] for name in step.for_apt)
    asked = (name for name in names if name not in step.automatic)
    return [name for name in asked if name.startswith("python3-") and not PYTHON_TOOLS.fullmatch(name)]


def _two_pythons(found: Records, plan: p.Plan, own: Sequence[p.Packages]) -> Iterator[str]:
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


def _two_mpis(found: Records, plan: p.Plan) -> Iterator[str]:
    meant = {MPI_BLOCKS[block] for step in plan.steps if (block := step.origin.block) in MPI_BLOCKS}
    for prefix, kind in dict.fromkeys((path.rpartition("/lib/")[0], mpi.family) for path, mpi in mpis_in(found)):
        beside = f"beside the recipe's {' and '.join(sorted(meant))}"
        if prefix == "/usr" and kind not in meant:
            packages = {package.name: package for package in packages_in(found) if package.manager == "apt"}
            steps = [step for step in plan.steps if isinstance(step, p.Packages)]
            for step, name in [(one, word.partition("=")[0]) for one in steps for word in one.for_apt]:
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
