"""From the choices of `imgbuild job` to the text that it prints."""

from __future__ import annotations

import re
from dataclasses import replace

from imgbuild.cluster import htcondor, slurm
from imgbuild.cluster.needs import JobImage, inspect
from imgbuild.cluster.request import Request
from imgbuild.errors import bad_input, suggest
from imgbuild.progress import Progress

SCHEDULERS = ("slurm", "htcondor")
RUNTIMES = ("pyxis", "apptainer")


def runtime_for(image: JobImage, scheduler: str, runtime: str | None) -> str:
    for what, name, known in (("scheduler", scheduler, SCHEDULERS), ("runtime", runtime, RUNTIMES)):
        if name is not None and name not in known:
            raise bad_input(f'unknown {what} "{name}"', advice=suggest(name, known, f"{what.capitalize()}s"))
    if runtime == "pyxis" and image.kind == "sif":
        raise bad_input("pyxis cannot run a SIF", advice="Give it the .sqsh, or pass --runtime apptainer.")
    return runtime or ("apptainer" if image.kind == "sif" or scheduler == "htcondor" else "pyxis")


def completed(request: Request, scheduler: str, mpi: str | None, progress: Progress) -> Request:
    """The request with what its image says. `mpi` beats that."""
    if mpi is not None and not re.fullmatch(r"\w+", mpi, re.ASCII):
        raise bad_input(f'--mpi takes a name from `srun --mpi=list`, not "{mpi}"')
    for path in [*filter(None, [request.stage]), *(bind.source for bind in request.binds)]:
        if not path.exists():
            progress.warn(f"there is no {path} on this machine")
    counts = [request.resources.nodes, request.resources.ntasks]
    counts += (value for name, value in request.options if name in ("-n", "-N") or name.startswith("--ntasks-per-"))
    several = scheduler == "slurm" and mpi is None and bool(set(counts) - {None, "1"})
    image = inspect(request.image, several, progress)
    if several and not image.mpi:
        progress.warn("no MPI was found in the image, so srun gets no --mpi; if it has one, pass --mpi pmix or pmi2")
    return replace(request, image=replace(image, mpi=mpi or image.mpi))


def script(request: Request, scheduler: str, interactive: bool) -> str:
    if scheduler == "slurm":
        return slurm.interactive_line(request) if interactive else slurm.batch_script(request)
    return htcondor.interactive_line(request) if interactive else htcondor.submit_file(request)
