"""The rule mpi-launch: how an image's MPI is started, and which transport it has."""

from collections.abc import Iterator

from imgbuild.doctor.finding import Finding
from imgbuild.doctor.image import ExaminedImage
from imgbuild.runtimes.mpi import mpi_of

TRANSPORTS = {
    "UCX": "It has UCX.",
    "libfabric": "It has libfabric, and no UCX.",
    "": "It has no UCX, so between nodes it may use TCP in place of InfiniBand.",
}


def mpi_launch(image: ExaminedImage) -> Iterator[Finding]:
    seen = set()
    for path in [*image.libraries.get("libmpich", ()), *image.libraries.get("libmpi", ())]:
        if (mpi := mpi_of(image.files, path)) and mpi not in seen:
            seen.add(mpi)
            message = f"{mpi.name} needs `srun --mpi={mpi.launch}`; with another, each rank may run as 0 of 1."
            fix = f"Pass --mpi={mpi.launch}, or let `imgbuild job` write the script."
            if mpi.launch == "pmi2":  # enroot's PMI hook gives all tasks of a node one rank.
                fix += " Under pyxis, your own srun also needs --container-env=PMI_RANK,PMI_FD."
            yield Finding("mpi-launch", "note", f"{message} {TRANSPORTS[mpi.transport]}", fix=fix, evidence=(path,))
