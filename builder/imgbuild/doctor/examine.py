"""Runs all of doctor's rules."""

from imgbuild.doctor import gpu
from imgbuild.doctor.credentials import credentials
from imgbuild.doctor.entrypoint import entrypoint
from imgbuild.doctor.finding import SEVERITIES, Finding
from imgbuild.doctor.hazards import HAZARDS
from imgbuild.doctor.homes import home_files, home_packages
from imgbuild.doctor.image import ExaminedImage
from imgbuild.doctor.mpi import mpi_launch, mpiexec, verbs
from imgbuild.doctor.packaging import packaging
from imgbuild.doctor.startup import bashrc_alias, bashrc_env, path_reset, read_startup
from imgbuild.doctor.values import env_value


def examine(image: ExaminedImage) -> list[Finding]:
    """Return the image's findings, the most severe first."""
    startup = read_startup(image)
    findings = [
        *entrypoint(image),
        *bashrc_env(image, startup),
        *bashrc_alias(image, startup),
        *path_reset(image),
        *env_value(image),
        *home_files(image, startup),
        *(finding for hazard in HAZARDS for finding in hazard.findings(image, startup)),
        *home_packages(image, startup),
        *credentials(image),
        *gpu.cuda_cache(image),
        *gpu.gpu_vars(image),
        *gpu.driver_files(image),
        *gpu.gl_shadow(image),
        *gpu.host_glvnd(image),
        *verbs(image),
        *mpiexec(image),
        *mpi_launch(image),
        *packaging(image),
    ]
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))
