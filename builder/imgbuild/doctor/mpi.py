"""The rules mpi-launch, mpiexec and verbs: how an image's MPI is started, and which networks it can use."""

import re
from collections.abc import Iterator

from imgbuild.contents.mpi import mpis_in
from imgbuild.doctor.finding import ADAPT, EVERY_RUNTIME, Finding
from imgbuild.doctor.image import ExaminedImage
from imgbuild.environment import HOME

USES_VERBS = re.compile(r"lib([nr]ccl|ucp|fabric|torch_cuda)(-\w+)?")


def mpi_launch(image: ExaminedImage) -> Iterator[Finding]:
    seen = set()
    for path, mpi in mpis_in(image.files):
        if mpi not in seen:
            seen.add(mpi)
            message = f"{mpi.name} needs `srun --mpi={mpi.launch}`; with another, each rank may run as 0 of 1."
            fix = f"Pass --mpi={mpi.launch}, or let `imgbuild job` write the script."
            if mpi.launch == "pmi2":  # enroot's PMI hook gives all tasks of a node one rank.
                fix += " Under pyxis, your own srun also needs --container-env=PMI_RANK,PMI_FD."
            has = mpi.transport or "no UCX and no libfabric, so between nodes it may use TCP in place of a fabric"
            yield Finding("mpi-launch", "note", f"{message} It has {has}.", fix=fix, evidence=(path,))


def verbs(image: ExaminedImage) -> Iterator[Finding]:
    users = [paths[0] for name, paths in sorted(image.libraries.items()) if USES_VERBS.fullmatch(name)]
    if users and not any("-rdmav" in name for name in image.libraries):
        lacks = "libibverbs has no providers" if "libibverbs" in image.libraries else "it has no libibverbs"
        message = f"On InfiniBand the image would use TCP, at a fraction of the bandwidth: {lacks}."
        fix = f"{ADAPT} installs them, and so does a build from a recipe."
        yield Finding("verbs", "warning", message, fix=fix, evidence=tuple(users[:3]), runtimes=EVERY_RUNTIME)


def mpiexec(image: ExaminedImage) -> Iterator[Finding]:
    """MPICH's and Intel MPI's launcher, Hydra, calls srun wherever it sees Slurm's variables."""
    hydra = image.program("mpiexec.hydra") or image.program("hydra_pmi_proxy")
    chosen = {"HYDRA_LAUNCHER", "HYDRA_BOOTSTRAP", "I_MPI_HYDRA_BOOTSTRAP"} & set(image.env)
    if hydra and not (chosen or image.program("srun") or image.files.is_file(f"{HOME}/mpiexec.sh")):
        message = "Inside a Slurm job the image's mpiexec starts its ranks with srun, which the image does not have."
        fix = f"{ADAPT} and `imgbuild job` make it start them itself, as HYDRA_LAUNCHER=fork does."
        yield Finding("mpiexec", "warning", message, fix=fix, evidence=(hydra,))
