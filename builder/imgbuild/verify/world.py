"""Starts an image under Slurm with the script that `job` writes, and checks that two MPI tasks form one world."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from imgbuild import runtimes
from imgbuild.launch import Launch
from imgbuild.launch.image import LaunchImage
from imgbuild.oci.platform import native
from imgbuild.progress import SILENT
from imgbuild.recipe.blocks import bundled_directory
from imgbuild.runtimes import Unavailable, pyxis
from imgbuild.schedulers import slurm
from imgbuild.schedulers.job import Job, Resources
from imgbuild.schedulers.needs import inspect
from imgbuild.system import cache, process
from imgbuild.verify import hostile
from imgbuild.verify.failure import RouteFailed
from imgbuild.verify.image import TestedImage

SCRIPT = Path(__file__).with_name("world.sh")
RUNTIMES = {f"two MPI tasks, {name}": name for name in runtimes.ON_NODES}
ONE_WORLD = ["rank 0 of 2", "rank 1 of 2"]
COPY_SECONDS = 60  # For each GB, to copy the image to the node and to unpack it there.


def selftest_source() -> str:
    return (bundled_directory() / "blocks/mpi/mpi-selftest.c").read_text()


def has_mpi(image: TestedImage) -> bool:
    return any(_inspected(file, kind).mpi not in (None, "none") for kind, file in image.files.items())


def _inspected(file: Path, kind: str) -> LaunchImage:
    return inspect(LaunchImage(kind, file.absolute()), SILENT, needs_mpi=False, thorough=False, platform=native())


@dataclass(frozen=True)
class Allocation:
    job: Job
    salloc: list[str]
    env: dict[str, str]
    file: Path

    def script(self, command: Sequence[str]) -> list[str]:
        """Write the job's script, and return the words that follow `salloc`."""
        job = replace(self.job, launch=replace(self.job.launch, command=command))
        self.file.write_bytes(os.fsencode(slurm.batch_text(job)))
        return ["bash", str(self.file)]


@contextlib.contextmanager
def job(
    runtime: str, image: TestedImage, options: Sequence[str], timeout: float, *, tasks: int
) -> Iterator[Allocation]:
    """Prepare a job as `imgbuild job` writes it, or raise Unavailable."""
    kind = runtimes.on_nodes(runtime).KINDS[0]
    slurm.require()
    env = {"SLURM_TMPDIR": os.environ.get("SLURM_TMPDIR") or "/tmp"}  # So that the node keeps no copy.
    if runtime == "pyxis":
        pyxis.require(timeout)
    elif "--userns" in image.apptainer:  # Start it as the other routes have found that it can be started.
        env["APPTAINER_USERNS" if Path(image.apptainer[-1]).is_file() else "APPTAINER_UNSQUASH"] = "1"
    slurm.srun_command(options, tasks=tasks)
    found = _inspected(image.file(kind), kind)
    salloc = ["salloc", f"--ntasks={tasks}", "--quiet", f"--immediate={slurm.QUEUE_SECONDS}", *options]
    with cache.scratch() as scratch:
        home = hostile.plant(scratch / "planted").home
        launch = Launch(found, (), home=home, results=str(scratch / "results").replace("%", "%%"))
        yield Allocation(Job(launch, runtime, Resources()), salloc, env, scratch / "job")


def check_world(route: str, image: TestedImage, options: Sequence[str], timeout: float) -> None:
    """Raise RouteFailed unless the tasks form one world, or Unavailable if they cannot be started here."""
    with job(RUNTIMES[route], image, options, timeout, tasks=2) as prepared:
        found = prepared.job.launch.image
        limit = timeout + slurm.QUEUE_SECONDS + COPY_SECONDS * image.file(found.kind).stat().st_size / 1e9
        script = prepared.script(["/bin/sh", "-c", SCRIPT.read_text(), "sh", found.mpi_library, selftest_source()])
        result = process.run([*prepared.salloc, *script], env=prepared.env, timeout=limit)
    if "imgbuild-has-no-program" in result.text:
        raise Unavailable("the image has neither mpi-selftest, mpicc nor Python to call MPI with")
    ranks = sorted(re.findall(r"rank \d+ of \d+", result.text))
    if result.status or ranks != ONE_WORLD:
        lines = [
            line
            for line in result.output.splitlines()
            if not line.startswith(("job: the", "job: not passed", "srun: "))
        ]
        seen = f"they are {' and '.join(ranks)}" if ranks and not result.status else " / ".join(lines[-4:])[-400:]
        seen = f"they did not end within {limit:.0f} s" if result.status == process.TIMED_OUT else seen
        raise RouteFailed(f"two tasks under `srun --mpi={found.mpi}` do not form one MPI world: {seen}")
