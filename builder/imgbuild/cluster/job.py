"""From the options of `imgbuild job` to the script that it prints."""

import re
from dataclasses import replace

from imgbuild.cluster import htcondor, slurm
from imgbuild.cluster.image import JobImage, inspect
from imgbuild.cluster.request import Request
from imgbuild.errors import bad_input, check_choice
from imgbuild.progress import Progress

LAUNCHERS = "/opt/launchers/"


def runtime_for(image: JobImage, scheduler: str, runtime: str | None) -> str:
    """Check the choices, and return the runtime: the given one, or the default for this image and scheduler."""
    check_choice("scheduler", scheduler, ("slurm", "htcondor"))
    if runtime is not None:
        check_choice("runtime", runtime, ("pyxis", "apptainer"))
    if runtime == "pyxis" and image.kind == "sif":
        raise bad_input("pyxis cannot run a SIF", advice="Give it the .sqsh, or pass --runtime apptainer.")
    return runtime or ("apptainer" if image.kind == "sif" or scheduler == "htcondor" else "pyxis")


def with_image_needs(request: Request, scheduler: str, mpi: str | None, progress: Progress) -> Request:
    """Add what the image says about MPI, GPUs and writable directories. `mpi` overrides the image."""
    if mpi is not None and not re.fullmatch(r"\w+", mpi, re.ASCII):
        raise bad_input(f'--mpi takes a name from `srun --mpi=list`, not "{mpi}"')
    for path in [*filter(None, [request.stage]), *(bind.source for bind in request.binds)]:
        if not path.exists():
            progress.warn(f"there is no {path} on this machine")
    counts = [request.resources.nodes, request.resources.ntasks]
    counts += (value for name, value in request.options if name in ("-n", "-N") or name.startswith("--ntasks-per-"))
    multitask = scheduler == "slurm" and bool(set(counts) - {None, "1"})
    image = inspect(request.image, progress, required=multitask and mpi is None)
    if multitask and (warning := _mpi_warning(request.command[0], image.mpi, mpi)):
        progress.warn(warning)
    return replace(request, image=replace(image, mpi=mpi or image.mpi))


def _mpi_warning(program: str, needed: str | None, given: str | None) -> str | None:
    """Say why the tasks may not form one MPI world. Such a job would still exit with 0."""
    if re.fullmatch(r"(.*/)?mpi(exec|run)(\.\w+)?", program):
        return f"srun starts the ranks, so every task would run its own {program}; name the program alone"
    if not needed and not given:
        return "no MPI was found in the image, so srun gets no --mpi; if it has one, pass --mpi pmix or pmi2"
    # The image's launchers adapt to another --mpi, or fail visibly.
    if needed and given and given.partition("_")[0] not in (needed, "none") and not program.startswith(LAUNCHERS):
        return f"the image's MPI starts with --mpi {needed}; with {given}, every task may be rank 0 of 1"
    return None


def render(request: Request, scheduler: str, *, interactive: bool) -> str:
    if scheduler == "slurm":
        return slurm.interactive_line(request) if interactive else slurm.batch_script(request)
    return htcondor.interactive_line(request) if interactive else htcondor.submit_file(request)
