"""Starts two tasks of an MPI image under Slurm, with the script that `job` writes."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from imgbuild.cluster import slurm
from imgbuild.cluster.image import JobImage, inspect
from imgbuild.cluster.request import Request, Resources
from imgbuild.oci.platform import native
from imgbuild.progress import SILENT
from imgbuild.runtimes import Unavailable
from imgbuild.runtimes import slurm as scheduler
from imgbuild.system import cache, process
from imgbuild.verify.image import TestedImage
from imgbuild.verify.routes import RouteFailed

SCRIPT = Path(__file__).with_name("world.sh")
RUNTIMES = {"two MPI tasks, pyxis": ("pyxis", "sqsh"), "two MPI tasks, apptainer": ("apptainer", "sif")}
ONE_WORLD = ["rank 0 of 2", "rank 1 of 2"]
COPY_SECONDS = 60  # For each GB, to copy the image to the node and to unpack it there.


def has_mpi(image: TestedImage) -> bool:
    return any(_inspected(file, kind).mpi not in (None, "none") for kind, file in image.files.items())


def _inspected(file: Path, kind: str) -> JobImage:
    return inspect(JobImage(kind, file.absolute()), SILENT, required=False, platform=native())


def check_world(route: str, image: TestedImage, options: Sequence[str], timeout: float) -> None:
    """Raise RouteFailed unless the tasks form one world, or Unavailable if they cannot be started here."""
    runtime, kind = RUNTIMES[route]
    scheduler.require()
    env = {"SLURM_TMPDIR": os.environ.get("SLURM_TMPDIR") or "/tmp"}  # So that the node keeps no copy.
    if runtime == "pyxis":
        scheduler.require_pyxis(timeout)
    else:
        image.require_apptainer()
    scheduler.srun_command(options, tasks=2)
    found = _inspected(file := image.file(kind), kind)
    command = ("/bin/sh", "-c", SCRIPT.read_text(), "sh", found.mpi_library)
    limit = timeout + scheduler.QUEUE_SECONDS + COPY_SECONDS * file.stat().st_size / 1e9
    with cache.scratch() as scratch:
        request = Request(found, runtime, command, Resources(), results=scratch / "results")
        (scratch / "job").write_bytes(os.fsencode(slurm.batch_script(request)))
        salloc = ["salloc", "--ntasks=2", "--quiet", f"--immediate={scheduler.QUEUE_SECONDS}", *options]
        result = process.run([*salloc, "bash", str(scratch / "job")], env=env, timeout=limit)
    if "imgbuild-has-no-program" in result.text:
        raise Unavailable("the image has neither mpi-selftest, mpicc nor Python to call MPI with")
    ranks = sorted(re.findall(r"rank \d+ of \d+", result.text))
    if result.status or ranks != ONE_WORLD:
        lines = [line for line in result.output.splitlines() if not line.startswith(("job: the", "srun: "))]
        seen = f"they are {' and '.join(ranks)}" if ranks and not result.status else " / ".join(lines[-4:])[-400:]
        seen = f"they did not end within {limit:.0f} s" if result.status == process.TIMED_OUT else seen
        raise RouteFailed(f"two tasks under `srun --mpi={found.mpi}` do not form one MPI world: {seen}")
