"""From the options of `imgbuild job` to the script that it prints."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

from imgbuild import shell
from imgbuild.cluster import htcondor, slurm
from imgbuild.cluster.image import MPI_WORD, JobImage, inspect
from imgbuild.cluster.request import Request
from imgbuild.errors import bad_input, check_choice
from imgbuild.oci.platform import parse_platform
from imgbuild.progress import Progress

LAUNCHERS = "/opt/launchers/"
JOB_VARIABLE = re.compile(r"(\$\{?(?:SLURM\w+|ARRAY_TASK_ID|(?:LOCAL_)?RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT)\b\}?)")


def runtime_for(image: JobImage, scheduler: str, runtime: str | None) -> str:
    """Check the choices, and return the runtime: the given one, or the default for this image and scheduler."""
    check_choice("scheduler", scheduler, ("slurm", "htcondor"))
    if runtime is not None:
        check_choice("runtime", runtime, ("pyxis", "apptainer"))
    if runtime == "pyxis" and image.kind == "sif":
        raise bad_input("pyxis cannot run a SIF", advice="Give it the .sqsh, or pass --runtime apptainer.")
    return runtime or ("apptainer" if image.kind == "sif" or scheduler == "htcondor" else "pyxis")


def with_image_needs(
    request: Request, scheduler: str, mpi: str | None, progress: Progress, platform: str | None = None
) -> Request:
    """Add what the image says about MPI, GPUs and writable directories. `mpi` overrides the image."""
    if mpi is not None and not re.fullmatch(r"\w+", mpi, re.ASCII):
        raise bad_input(f'--mpi takes a name from `srun --mpi=list`, not "{mpi}"')
    counts = [request.resources.nodes, request.resources.ntasks]
    counts += (value for name, value in request.options if name in ("-n", "-N") or name.startswith("--ntasks-per-"))
    multitask = scheduler == "slurm" and bool(set(counts) - {None, "1"})
    image = inspect(request.image, progress, required=multitask and mpi is None, platform=parse_platform(platform))
    about_mpi = _mpi_warning(request.command, image, mpi) if multitask else None
    for warning in filter(None, [about_mpi, _variable_warning(request)]):
        progress.warn(warning)
    return replace(request, image=replace(image, mpi=mpi or image.mpi))


def _mpi_warning(command: Sequence[str], image: JobImage, given: str | None) -> str | None:
    """Say why the tasks may not form one MPI world. Such a job would still exit with 0."""
    program, needed = command[0], image.mpi
    if re.fullmatch(r"(.*/)?mpi(exec|run)(\.\w+)?", program):
        return f"srun starts the ranks, so every task would run its own {program}; name the program alone"
    if not needed and not given and (image.hints_at_mpi or any(map(MPI_WORD.search, command))):
        return "no MPI was found in the image, so srun gets no --mpi; if it has one, pass --mpi pmix or pmi2"
    # The image's launchers adapt to another --mpi, or fail visibly.
    if needed and given and given.partition("_")[0] not in (needed, "none") and not program.startswith(LAUNCHERS):
        return f"the image's MPI starts with --mpi {needed}; with {given}, every task may be rank 0 of 1"
    return None


def _variable_warning(request: Request) -> str | None:
    """Say how to get the value of a job's variable that the command names where no shell expands it."""
    command = request.command
    words = [word for before, word in itertools.pairwise(("", *command)) if not re.fullmatch(r"-[a-z]*c", before)]
    found = next(filter(None, map(JOB_VARIABLE.search, [*words, *(value or "" for _, value in request.env)])), None)
    if not found:
        return None
    settings = [f"{name}={_expanding(value)}" for name, value in request.env if value and JOB_VARIABLE.search(value)]
    way = shell.quote(" ".join([*settings, *map(_expanding, command)]))
    return f"the command gets the text {found[0]}, not its value. For the value, write: -- sh -c {way}"


def _expanding(word: str) -> str:
    """Quote a word so that a shell expands the job's variables in it, and nothing else."""
    if re.fullmatch(r"[\w@%+=:,./-]+", word):
        return word
    parts = enumerate(JOB_VARIABLE.split(word))
    return '"' + "".join(part if odd % 2 else re.sub(r'["$`\\]', r"\\\g<0>", part) for odd, part in parts) + '"'


def render(request: Request, scheduler: str, *, interactive: bool) -> str:
    if scheduler == "slurm":
        return slurm.interactive_line(request) if interactive else slurm.batch_script(request)
    return htcondor.interactive_line(request) if interactive else htcondor.submit_file(request)
