"""Identifies an image's MPI library, and the `srun --mpi` value that it needs."""

import posixpath
import re
from dataclasses import dataclass

from imgbuild.oci.files import Files

MPI_LABEL = "imgbuild.srun-mpi"
SEARCHED_BYTES = 4 << 20  # The names of a library's dependencies come near its start.
UCX_PLUGINS = ("openmpi/mca_pml_ucx.so", "openmpi/lib/openmpi*/mca_pml_ucx.so")


@dataclass(frozen=True)
class Mpi:
    name: str
    launch: str  # The value for srun's --mpi.
    transport: str


def mpi_of(files: Files, path: str) -> Mpi | None:
    if not (match := re.search(r"/libmpi(?:ch)?\.so\.(12|20|40)$", path)) or not files.is_file(path):
        return None
    head = files.read(path, SEARCHED_BYTES)
    directories = {posixpath.dirname(name) for name in (path, files.realpath(path))}
    plugin = any(files.glob(f"{directory}/{name}") for directory in directories for name in UCX_PLUGINS)
    transport = "UCX" if plugin or b"libucp.so" in head else "libfabric" if b"libfabric.so" in head else ""
    if match[1] != "12":
        return Mpi("Open MPI", "pmix", transport)
    return Mpi("Intel MPI" if b"I_MPI_" in head else "MPICH", "pmix" if b"libpmix.so" in head else "pmi2", transport)
