"""The rule mpi-launch: how an image's MPI is started, and what it talks through."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from imgbuild.doctor.finding import Finding
from imgbuild.doctor.patient import Patient
from imgbuild.oci.files import Files

MPI_LABEL = "imgbuild.srun-mpi"
NAMES_END = 4 << 20
"""The names of what a library links come near its start."""
UCX_PLUGINS = ("openmpi/mca_pml_ucx.so", "openmpi/lib/openmpi*/mca_pml_ucx.so")


@dataclass(frozen=True)
class Mpi:
    name: str
    launch: str
    """The value for srun's --mpi."""
    transport: str


def mpi_of(files: Files, path: str) -> Mpi | None:
    """The MPI that a library is, if it is one."""
    if not (match := re.search(r"/libmpi(?:ch)?\.so\.(12|20|40)$", path)) or not files.is_file(path):
        return None
    head, folders = files.read(path, NAMES_END), {posixpath.dirname(name) for name in (path, files.real(path))}
    plugin = any(files.glob(f"{folder}/{name}") for folder in folders for name in UCX_PLUGINS)
    transport = "UCX" if plugin or b"libucp.so" in head else "libfabric" if b"libfabric.so" in head else ""
    if match[1] != "12":
        return Mpi("Open MPI", "pmix", transport)
    return Mpi("Intel MPI" if b"I_MPI_" in head else "MPICH", "pmix" if b"libpmix.so" in head else "pmi2", transport)


def mpi_launch(patient: Patient) -> Iterator[Finding]:
    found: dict[Mpi, list[str]] = {}
    for path in [*patient.libraries.get("libmpich", ()), *patient.libraries.get("libmpi", ())]:
        if mpi := mpi_of(patient.files, path):
            found.setdefault(mpi, []).append(path)
    for mpi, paths in found.items():
        transport = {
            "UCX": "It has UCX",
            "libfabric": "It has libfabric, and no UCX",
            "": "It has no UCX, so between nodes it may use TCP in place of InfiniBand",
        }[mpi.transport]
        yield Finding(
            "mpi-launch",
            "note",
            f"{mpi.name} needs `srun --mpi={mpi.launch}`; with another, each rank may run as 0 of 1. {transport}.",
            f"Pass --mpi={mpi.launch}, or let `imgbuild job` write the script.",
            tuple(paths[:1]),
        )
