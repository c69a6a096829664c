"""What a job must know about its image, read from the image itself."""

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from imgbuild.convert.metadata import APPTAINER_ENV, SOURCE_LABEL
from imgbuild.convert.readback import Squashfs, Unreadable, open_converted
from imgbuild.convert.recorded import labels_of, platform_of
from imgbuild.environment.writable import writable_in
from imgbuild.errors import Error, bad_input
from imgbuild.oci.archive import converted_kind
from imgbuild.oci.files import Files
from imgbuild.oci.platform import Platform
from imgbuild.oci.reference import Reference, parse_reference, standard_name
from imgbuild.progress import Progress
from imgbuild.runtimes.mpi import MPI_LABEL, mpi_of
from imgbuild.sources import ENGINE_PREFIXES
from imgbuild.system.hosts import is_loopback

MPI_WORD = re.compile(
    r"(?i)(?<![a-z])(open|o|lib|intel)?mpi(ch|exec|run|4py|cc)?(?![a-z])|mvapich|hpc-?x|\bosu_|\bIMB-"
)
LIBRARY_DIRECTORIES = (
    *("opt/hpcx/ompi/lib", "opt/mpi/mpich/lib", "usr/local/lib", "opt/conda/lib"),
    *("usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib64/openmpi/lib", "usr/lib64/mpich/lib"),
)


@dataclass(frozen=True)
class JobImage:
    kind: str  # One of sqsh, sif and reference.
    location: Path | Reference
    mpi: str | None = None  # The value for srun's --mpi.
    gpu: bool = False  # Whether it sets NVIDIA_DRIVER_CAPABILITIES.
    writable: tuple[str, ...] = ()  # Directories inside it that its programs write to.
    hints_at_mpi: bool = False  # Whether it may have an MPI that we have not identified.
    mpi_library: str = ""
    id: str = ""  # As its labels record it.
    by_digest: Reference | None = None  # What a reference names now.
    platform: Platform | None = None
    immutable: bool = False  # Its name is made from its digest.

    @property
    def name(self) -> str:
        """A name for files, which stays the same from one build to the next."""
        stem = self.location.stem if isinstance(self.location, Path) else self.location.path
        return file_name(re.sub(r"-[0-9a-f]{64}$", "", stem))

    @property
    def apptainer_arguments(self) -> list[str]:
        """The image's path or URL, with the options that Apptainer needs to reach it."""
        if isinstance(self.location, Path):
            return [str(self.location)]
        url = apptainer_url(self.location)
        return ["--no-https", url] if is_loopback(self.location.host) else [url]


def file_name(text: str) -> str:
    """Return a name that needs no quoting anywhere."""
    return re.sub(r"(?a)^\W|[^\w.-]", "_", text[:100]) or "_"


def apptainer_url(reference: Reference) -> str:
    # Apptainer refuses a name that has both a tag and a digest.
    return f"docker://{reference.repository}{'@' if reference.digest else ':'}{reference.version}"


def locate(text: str) -> JobImage:
    """Parse the IMAGE argument: a .sqsh, a SIF or a reference in a registry."""
    path = Path(text).absolute()
    if text and path.is_file() and (kind := converted_kind(path)):
        return JobImage(kind, path)
    if text and path.exists():
        raise bad_input(f"{text} is neither a .sqsh nor a SIF", advice="`imgbuild convert` makes one.")
    if re.search(r"^[./~]|\.(sqsh|sif|squashfs)$", text):
        raise bad_input(f'there is no file "{text}"')
    unreachable = "Compute nodes cannot reach an engine's own images. Push it, or write a file with `imgbuild convert`."
    if text.startswith((*ENGINE_PREFIXES, "localhost/")):
        raise bad_input(f"{text} is in no registry", advice=unreachable)
    return JobImage("reference", parse_reference(standard_name(text.removeprefix("docker://"))))


def inspect(image: JobImage, progress: Progress, *, required: bool, platform: Platform) -> JobImage:
    """Read the image's needs. If `required`, an unreadable image is an error: a wrong --mpi would fail silently."""
    try:
        if isinstance(image.location, Path):
            with open_converted(image.location) as files:
                return replace(_from_files(image, files), platform=platform_of(files), writable=writable_of(files))
        from imgbuild.registry.repository import Repository

        repository = Repository(image.location)
        runtime = repository.image(platform).config.runtime
        image = replace(
            image,
            gpu="NVIDIA_DRIVER_CAPABILITIES" in runtime.env,
            hints_at_mpi=any(MPI_WORD.search(f"{name}={value}") for name, value in runtime.env.items()),
            writable=writable_in(runtime.labels, runtime.volumes),
            by_digest=replace(image.location, tag="", digest=repository.digest()),
        )
        return _from_labels(image, runtime.labels)
    except Error as error:
        if isinstance(image.location, Path) and not isinstance(error, Unreadable):
            raise
        if required:
            advice = "Say which MPI it has, with --mpi pmix, pmi2 or none."
            raise Error(f"cannot read {image.location}: {error.summary}", advice=advice) from error
        progress.warn(f"cannot read {image.location}: {error.summary}")
        return image


def _from_files(image: JobImage, files: Files) -> JobImage:
    variables = files.text("/etc/environment") + files.text(APPTAINER_ENV)
    image = replace(image, gpu="NVIDIA_DRIVER_CAPABILITIES=" in variables)
    libraries = [path for directory in LIBRARY_DIRECTORIES for path in files.glob(f"/{directory}/libmpi*")]
    for path in libraries:
        if found := mpi_of(files, path):
            return _from_labels(replace(image, mpi=found.launch, mpi_library=path), labels_of(files))
    hints = [variables, files.text("/etc/ld.so.cache"), *libraries, *files.names("/opt"), *files.glob("/usr/bin/mpi*")]
    return _from_labels(replace(image, hints_at_mpi=any(map(MPI_WORD.search, hints))), labels_of(files))


def _from_labels(image: JobImage, labels: Mapping[str, object]) -> JobImage:
    mpi = str(labels.get(MPI_LABEL, ""))
    image = replace(image, id=str(labels.get(SOURCE_LABEL, "")))
    return replace(image, mpi=mpi if re.fullmatch(r"\w+", mpi) else image.mpi)


def _volumes_of(files: Squashfs) -> list[str]:
    """Ours are in the label. `apptainer build` keeps the image's config, and `enroot import` writes them to fstab."""
    found = re.findall(r"(?m)^\$\{ENROOT_ROOTFS\}(\S+) ", files.text("/etc/fstab"))
    with contextlib.suppress(ValueError, AttributeError, TypeError, RecursionError):
        found += map(str, json.loads(files.sif_object("oci-config.json") or b"").get("Volumes") or ())
    return found


def writable_of(files: Squashfs) -> tuple[str, ...]:
    return writable_in(labels_of(files), _volumes_of(files))
