"""Identifies an image's MPI library, and the `srun --mpi` value that it needs."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from imgbuild.oci.files import Files

MPI_LABEL = "imgbuild.srun-mpi"
MPI_WORD = re.compile(
    r"(?i)(?<![a-z])(open|o|lib|intel)?mpi(ch|exec|run|4py|cc)?(?![a-z])|mvapich|hpc-?x|\bosu_|\bIMB-"
)
USUAL_DIRECTORIES = (
    *("/opt/hpcx/ompi/lib", "/opt/mpi/mpich/lib", "/usr/local/lib", "/opt/conda/lib"),
    *("/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64/openmpi/lib", "/usr/lib64/mpich/lib"),
)
SEARCHED_BYTES = 4 << 20  # The names of a library's dependencies come near its start.
UCX_PLUGINS = ("openmpi/mca_pml_ucx.so", "openmpi/lib/openmpi*/mca_pml_ucx.so")


@dataclass(frozen=True)
class Mpi:
    name: str
    launch: str  # The value for srun's --mpi.
    transport: str

    @property
    def family(self) -> str:
        return "Open MPI" if self.name == "Open MPI" else "MPICH"


def likely_libraries(files: Files, variables: str) -> list[str]:
    """List the files that may be an MPI, first those on LD_LIBRARY_PATH. `variables` has lines of NAME=VALUE."""
    searched = re.findall(r"/[\w./+@-]+", " ".join(re.findall(r"\bLD_LIBRARY_PATH=.*", variables)))
    return [path for directory in (*searched, *USUAL_DIRECTORIES) for path in files.glob(f"{directory}/libmpi*")]


def mpis_in(files: Files, variables: str = "", *, thorough: bool = True) -> Iterator[tuple[str, Mpi]]:
    """Yield each MPI's library, the likely ones first. Only a `thorough` search goes on to read every directory."""
    likely = dict.fromkeys(likely_libraries(files, variables))
    yield from ((path, mpi) for path in likely if (mpi := _mpi_of(files, path)))
    others = sorted(path for path, _ in files.walk() if "/libmpi" in path and path not in likely) if thorough else ()
    yield from ((path, mpi) for path in others if (mpi := _mpi_of(files, path)))


def _mpi_of(files: Files, path: str) -> Mpi | None:
    if not (match := re.search(r"/libmpi(?:ch)?\.so\.(12|20|40)$", path)) or not files.is_file(path):
        return None
    head = files.read(path, SEARCHED_BYTES)
    directories = {posixpath.dirname(name) for name in (path, files.realpath(path))}
    plugin = any(files.glob(f"{directory}/{name}") for directory in directories for name in UCX_PLUGINS)
    transport = "UCX" if plugin or b"libucp.so" in head else "libfabric" if b"libfabric.so" in head else ""
    if match[1] != "12":
        return Mpi("Open MPI", "pmix", transport)
    return Mpi("Intel MPI" if b"I_MPI_" in head else "MPICH", "pmix" if b"libpmix.so" in head else "pmi2", transport)
