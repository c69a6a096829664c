"""The rule mpi-launch: how an image's MPI is started, and what it talks through."""

from collections.abc import Iterator

from imgbuild.doctor.finding import Finding
from imgbuild.doctor.image import ExaminedImage
from imgbuild.runtimes.mpi import Mpi, mpi_of


def mpi_launch(image: ExaminedImage) -> Iterator[Finding]:
    found: dict[Mpi, list[str]] = {}
    for path in [*image.libraries.get("libmpich", ()), *image.libraries.get("libmpi", ())]:
        if mpi := mpi_of(image.files, path):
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
