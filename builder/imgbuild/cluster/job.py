"""From the choices of `imgbuild job` to the text that it prints."""

import re
from dataclasses import replace

from imgbuild.cluster import htcondor, slurm
from imgbuild.cluster.needs import JobImage, inspect
from imgbuild.cluster.request import Request
from imgbuild.errors import bad_input, suggest
from imgbuild.progress import Progress

SCHEDULERS = ("slurm", "htcondor")
RUNTIMES = ("pyxis", "apptainer")
LAUNCHERS = "/opt/launchers/"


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
    several = scheduler == "slurm" and bool(set(counts) - {None, "1"})
    image = inspect(request.image, several and mpi is None, progress)
    if several and (doubt := _doubt(request.command[0], image.mpi, mpi)):
        progress.warn(doubt)
    return replace(request, image=replace(image, mpi=mpi or image.mpi))


def _doubt(program: str, needed: str | None, given: str | None) -> str | None:
    """Why several tasks may not form one world. Such a job still exits with 0."""
    if re.fullmatch(r"(.*/)?mpi(exec|run)(\.\w+)?", program):
        return f"srun starts the ranks, so every task would run its own {program}; name the program alone"
    if not needed and not given:
        return "no MPI was found in the image, so srun gets no --mpi; if it has one, pass --mpi pmix or pmi2"
    # A launcher adapts to the other kind, or fails.
    if needed and given and given.partition("_")[0] not in (needed, "none") and not program.startswith(LAUNCHERS):
        return f"the image's MPI starts with --mpi {needed}; with {given}, every task may be rank 0 of 1"
    return None


def script(request: Request, scheduler: str, interactive: bool) -> str:
    if scheduler == "slurm":
        return slurm.interactive_line(request) if interactive else slurm.batch_script(request)
    return htcondor.interactive_line(request) if interactive else htcondor.submit_file(request)
