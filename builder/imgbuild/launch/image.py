"""What a Launch must know about its image, read from the image itself."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from imgbuild.contents.mpi import MPI_LABEL, MPI_WORD, likely_libraries, mpis_in, network_libraries
from imgbuild.convert.metadata import APPTAINER_ENV, SOURCE_LABEL
from imgbuild.convert.recorded import labels_of, platform_of
from imgbuild.convert.stacked import Stacked, open_parts
from imgbuild.environment import HOME_LABEL, PER_USER
from imgbuild.environment.writable import writable_in
from imgbuild.errors import Error
from imgbuild.oci.files import Files
from imgbuild.oci.image import Config
from imgbuild.oci.platform import Platform
from imgbuild.oci.reference import Reference

# Hosts keep their users' files in these, so what an image has there says nothing about a path below them.
SHARED_WITH_HOSTS = ("/home", "/root", "/var", "/tmp", "/mnt", "/media")


@dataclass(frozen=True)
class LaunchImage:
    kind: str  # One of sqsh, sif and reference, or the engine that has it.
    location: Path | Reference | str  # In an engine, it is known by its ID.
    top: Path | None = None  # If the file is only the image's lower part.
    removed: tuple[str, ...] = ()  # The paths that the top deletes.
    offset: int = 0  # Where the file's squashfs starts.
    id: str = ""  # As its labels record it.
    immutable: bool = False  # Its name is made from its digest.
    by_digest: Reference | None = None  # What a reference names now.
    platform: Platform | None = None
    writable: tuple[str, ...] = ()  # Directories inside it that its programs write to.
    home_settings: str = ""  # A digest of what a job's home starts with.
    sets_capabilities: bool = False  # NVIDIA_DRIVER_CAPABILITIES.
    has_per_user_caches: bool = False
    mpi: str | None = None  # The value for srun's --mpi.
    mpi_library: str = ""
    hints_at_mpi: bool = False  # Whether it may have an MPI that we have not identified.
    # These are known only if its files can be read.
    has_shell: bool = True
    accounts: str = ""  # Its /etc/passwd.
    occupied: tuple[str, ...] = ()  # The top-level directories in which it has files.
    software: tuple[str, ...] = ()  # What it has in /opt.
    # The real paths of its MPIs' libraries and of NCCL. Only a thorough search finds all.
    libraries: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """A name for files, which stays the same from one build to the next."""
        location = self.location
        stem = location.stem if isinstance(location, Path) else getattr(location, "path", str(location))
        return file_name(re.sub(r"-[0-9a-f]{64}$", "", stem))

    def require_shell(self) -> None:
        if not self.has_shell:
            advice = "`imgbuild adapt` adds one."
            raise Error("the image has no /bin/sh, which imgbuild needs to start a command in it", advice=advice)


def file_name(text: str) -> str:
    """Return a name that needs no quoting anywhere."""
    return re.sub(r"(?a)^\W|[^\w.-]", "_", text[:100]) or "_"


def with_config(image: LaunchImage, config: Config) -> LaunchImage:
    runtime = config.runtime
    variables = "\n".join(f"{name}={value}" for name, value in runtime.env.items())
    return replace(_with_settings(image, variables, runtime.labels, runtime.volumes), id=config.digest)


def with_file(image: LaunchImage, path: Path, *, thorough: bool = False) -> LaunchImage:
    """Read a .sqsh or a SIF. If `thorough`, all of it is searched for an MPI."""
    with open_parts(path, image.top) as files:
        image = replace(image, removed=tuple(files.removed()), offset=files.lower.offset)
        variables = files.text("/etc/environment") + files.text(APPTAINER_ENV)
        variables += "".join(map(files.text, files.glob("/.singularity.d/env/9[01]-environment.sh")))
        image = _with_settings(image, variables, labels_of(files), _volumes_of(files))
        return with_files(replace(image, platform=platform_of(files)), files, variables, thorough=thorough)


def with_files(image: LaunchImage, files: Files, variables: str = "", *, thorough: bool = False) -> LaunchImage:
    occupied = (f"/{name}" for name in files.names("/") if files.names(f"/{name}"))
    image = with_listing(image, files.text("/etc/passwd"), occupied)
    libraries = network_libraries(files, variables, thorough=thorough)
    image = replace(
        image, has_shell=files.is_file("/bin/sh"), software=tuple(files.glob("/opt/*")), libraries=libraries
    )
    for path, found in mpis_in(files, variables, thorough=thorough):
        return replace(image, mpi=image.mpi or found.launch, mpi_library=path)
    hints = [
        files.text("/etc/ld.so.cache"),
        *likely_libraries(files, variables),
        *files.names("/opt"),
        *files.glob("/usr/bin/mpi*"),
    ]
    return replace(image, hints_at_mpi=image.hints_at_mpi or any(map(MPI_WORD.search, hints)))


def with_listing(image: LaunchImage, accounts: str, occupied: Iterable[str]) -> LaunchImage:
    kept = tuple(path for path in occupied if path not in SHARED_WITH_HOSTS and not path.startswith("/."))
    return replace(image, accounts=accounts.replace("\0", "").strip(), occupied=kept)


def _with_settings(
    image: LaunchImage, variables: str, labels: Mapping[str, str], volumes: Iterable[str]
) -> LaunchImage:
    mpi = labels.get(MPI_LABEL, "")
    return replace(
        image,
        id=labels.get(SOURCE_LABEL, ""),
        writable=writable_in(labels, volumes),
        home_settings=labels.get(HOME_LABEL, ""),
        sets_capabilities="NVIDIA_DRIVER_CAPABILITIES=" in variables,
        has_per_user_caches=f"{PER_USER}=" in variables,
        mpi=mpi if re.fullmatch(r"\w+", mpi) else None,
        hints_at_mpi=bool(MPI_WORD.search(variables)),
    )


def _volumes_of(files: Stacked) -> list[str]:
    """Ours are in the label. `apptainer build` keeps the image's config, and `enroot import` writes them to fstab."""
    found = re.findall(r"(?m)^\$\{ENROOT_ROOTFS\}(\S+) ", files.text("/etc/fstab"))
    with contextlib.suppress(ValueError, AttributeError, TypeError, RecursionError):
        found += map(str, json.loads(files.sif_object("oci-config.json") or b"").get("Volumes") or ())
    return found
