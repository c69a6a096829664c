"""Finds a job's image and what that needs, and warns of commands that would not do what they seem to."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from imgbuild import shell
from imgbuild.contents.mpi import MPI_WORD
from imgbuild.convert.readback import Unreadable
from imgbuild.errors import Error, bad_input
from imgbuild.launch import Launch
from imgbuild.launch.image import LaunchImage, with_config, with_file
from imgbuild.oci.archive import converted_kind
from imgbuild.oci.platform import Platform, parse_platform
from imgbuild.oci.reference import Reference, parse_reference, standard_name
from imgbuild.progress import Progress
from imgbuild.schedulers.job import Job
from imgbuild.sources import ENGINE_PREFIXES

LAUNCHERS = "/opt/launchers/"
JOB_VARIABLE = re.compile(r"(\$\{?(?:SLURM\w+|ARRAY_TASK_ID|(?:LOCAL_)?RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT)\b\}?)")


def locate(text: str) -> LaunchImage:
    """Parse the IMAGE argument: a .sqsh, a SIF or a reference in a registry."""
    path = Path(text).absolute()
    if text and path.is_file() and (kind := converted_kind(path)):
        return LaunchImage(kind, path)
    if text and path.exists():
        raise bad_input(f"{text} is neither a .sqsh nor a SIF", advice="`imgbuild convert` makes one.")
    if re.search(r"^[./~]|\.(sqsh|sif|squashfs)$", text):
        raise bad_input(f'there is no file "{text}"')
    unreachable = "Compute nodes cannot reach an engine's own images. Push it, or write a file with `imgbuild convert`."
    if text.startswith((*ENGINE_PREFIXES, "localhost/")):
        raise bad_input(f"{text} is in no registry", advice=unreachable)
    return LaunchImage("reference", parse_reference(standard_name(text.removeprefix("docker://"))))


def with_image_needs(job: Job, mpi: str | None, progress: Progress, platform: str | None = None) -> Job:
    """Add what the image says about MPI, GPUs and writable directories. `mpi` overrides the image."""
    if mpi is not None and not re.fullmatch(r"\w+", mpi, re.ASCII):
        raise bad_input(f'--mpi takes a name from `srun --mpi=list`, not "{mpi}"')
    launch, counts = job.launch, [job.resources.nodes, job.resources.ntasks]
    counts += (value for name, value in job.options if name in ("-n", "-N") or name.startswith("--ntasks-per-"))
    multitask = bool(set(counts) - {None, "1"})
    uses_own_mpi = not launch.host_mpi  # Otherwise the node finds out how the MPI starts.
    needs_mpi = multitask and uses_own_mpi and mpi is None
    thorough = multitask or not uses_own_mpi
    image = inspect(launch.image, progress, needs_mpi=needs_mpi, thorough=thorough, platform=parse_platform(platform))
    image = image if uses_own_mpi else replace(image, mpi=None, hints_at_mpi=False)
    about_mpi = _mpi_warning(launch.command, image, mpi or (None if uses_own_mpi else "none")) if multitask else None
    for warning in filter(None, [about_mpi, _variable_warning(launch)]):
        progress.warn(warning)
    return replace(job, launch=replace(launch, image=replace(image, mpi=mpi or image.mpi)))


def inspect(
    image: LaunchImage, progress: Progress, *, needs_mpi: bool, thorough: bool, platform: Platform
) -> LaunchImage:
    """If `needs_mpi`, an unreadable image is an error, since a wrong --mpi would fail silently."""
    try:
        if not isinstance(image.location, Reference):
            return with_file(image, Path(image.location), thorough=thorough)
        from imgbuild.registry.repository import Repository

        repository = Repository(image.location)
        config = repository.image(platform).config
        return replace(
            with_config(image, config), by_digest=replace(image.location, tag="", digest=repository.digest())
        )
    except Error as error:
        if isinstance(image.location, Path) and not isinstance(error, Unreadable):
            raise
        if needs_mpi:
            advice = "Say which MPI it has, with --mpi pmix, pmi2 or none."
            raise Error(f"cannot read {image.location}: {error.summary}", advice=advice) from error
        progress.warn(f"cannot read {image.location}: {error.summary}")
        return image


def _mpi_warning(command: Sequence[str], image: LaunchImage, given: str | None) -> str | None:
    """Say why the tasks may not form one MPI world. Such a job would still exit with 0."""
    program, needed = command[0] if command else "", image.mpi
    if re.fullmatch(r"(.*/)?mpi(exec|run)(\.\w+)?", program):
        return f"srun starts the ranks, so every task would run its own {program}; name the program alone"
    if not needed and not given and (image.hints_at_mpi or any(map(MPI_WORD.search, command))):
        return "no MPI was found in the image, so srun gets no --mpi; if it has one, pass --mpi pmix or pmi2"
    # The image's launchers adapt to another --mpi, or fail visibly.
    if needed and given and given.partition("_")[0] not in (needed, "none") and not program.startswith(LAUNCHERS):
        return f"the image's MPI starts with --mpi {needed}; with {given}, every task may be rank 0 of 1"
    return None


def _variable_warning(launch: Launch) -> str | None:
    """Say how to get the value of a job's variable that the command names where no shell expands it."""
    command = launch.command
    words = [word for before, word in itertools.pairwise(("", *command)) if not re.fullmatch(r"-[a-z]*c", before)]
    found = next(
        filter(None, map(JOB_VARIABLE.search, [*words, *(value or "" for value in launch.env.values())])), None
    )
    if not found:
        return None
    settings = [
        f"{name}={_expanding(value)}" for name, value in launch.env.items() if value and JOB_VARIABLE.search(value)
    ]
    way = shell.quote(" ".join([*settings, *map(_expanding, command)]))
    return f"the command gets the text {found[0]}, not its value. For the value, write: -- sh -c {way}"


def _expanding(word: str) -> str:
    """Quote a word so that a shell expands the job's variables in it, and nothing else."""
    if re.fullmatch(r"[\w@%+=:,./-]+", word):
        return word
    parts = enumerate(JOB_VARIABLE.split(word))
    return '"' + "".join(part if i % 2 else re.sub(r'["$`\\]', r"\\\g<0>", part) for i, part in parts) + '"'
