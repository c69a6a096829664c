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
# Wheels add a digest to the names of the libraries that they bring along.
NETWORK_LIBRARY = re.compile(
    r"/(libmpi(ch)?(fort|cxx|_mpifh|_usempi\w*|_cxx|_abi)?|lib[nr]ccl|libtorch_cuda)(-[0-9a-f]+)?\.so[\d.]*$"
)
SEARCHED_BYTES = 4 << 20  # The names of a library's dependencies come near its start.
PLUGIN_DIRECTORIES = ("openmpi", "openmpi/lib/openmpi*")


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


def network_libraries(files: Files, variables: str, *, thorough: bool) -> tuple[str, ...]:
    """Return the real paths of the libraries of every MPI, and of NCCL."""
    paths = (path for path, _ in files.walk() if ".so" in path) if thorough else likely_libraries(files, variables)
    real = {files.realpath(path) for path in paths if NETWORK_LIBRARY.search(path) and files.is_file(path)}
    return tuple(sorted(path for path in real if not re.search(r"[^\w/.+@=-]", path)))


def mpis_in(files: Files, variables: str = "", *, thorough: bool = True) -> Iterator[tuple[str, Mpi]]:
    """Yield each MPI's library, the likely ones first. Only a `thorough` search goes on to read every directory."""
    likely = dict.fromkeys(likely_libraries(files, variables))
    yield from ((path, mpi) for path in likely if (mpi := _mpi_of(files, path)))
    others = sorted(path for path, _ in files.walk() if "/libmpi" in path and path not in likely) if thorough else ()
    yield from ((path, mpi) for path in others if (mpi := _mpi_of(files, path)))


def _mpi_of(files: Files, path: str) -> Mpi | None:
    if not (match := re.search(r"/libmpi(?:ch)?\.so\.(12|20|40)$", path)) or not files.is_file(path):
        return None
    if b"libc.so" not in (head := files.read(path, SEARCHED_BYTES)):  # patchelf moves those names to its end.
        head = files.read(path, 16 * SEARCHED_BYTES)
    directories = {posixpath.dirname(name) for name in (path, files.realpath(path))}
    places = [f"{directory}/{below}" for directory in directories for below in PLUGIN_DIRECTORIES]
    plugin = {name: any(files.glob(f"{place}/mca_{name}.so") for place in places) for name in ("pml_ucx", "mtl_ofi")}
    has = {"UCX": plugin["pml_ucx"] or b"libucp.so" in head, "libfabric": plugin["mtl_ofi"] or b"libfabric.so" in head}
    transport = " and ".join(name for name, is_there in has.items() if is_there)
    if match[1] != "12":
        return Mpi("Open MPI", "pmix", transport)
    return Mpi("Intel MPI" if b"I_MPI_" in head else "MPICH", "pmix" if b"libpmix.so" in head else "pmi2", transport)
