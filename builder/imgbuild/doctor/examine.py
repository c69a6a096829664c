"""Every rule, in turn."""

from __future__ import annotations

from imgbuild.doctor import gpu
from imgbuild.doctor.entrypoint import entrypoint, read_entrypoint
from imgbuild.doctor.finding import SEVERITIES, Finding
from imgbuild.doctor.homes import home_files
from imgbuild.doctor.mpi import mpi_launch
from imgbuild.doctor.packaging import packaging
from imgbuild.doctor.patient import Patient
from imgbuild.doctor.startup import bashrc_alias, bashrc_env, path_reset, read_startup
from imgbuild.doctor.values import env_value


def examine(patient: Patient) -> list[Finding]:
    """The worst come first."""
    startup = read_startup(patient)
    findings = [
        *entrypoint(patient, read_entrypoint(patient)),
        *bashrc_env(patient, startup),
        *bashrc_alias(patient, startup),
        *path_reset(patient),
        *env_value(patient),
        *home_files(patient, startup),
        *gpu.cuda_cache(patient),
        *gpu.gpu_vars(patient),
        *gpu.egl_vendor(patient),
        *gpu.gl_shadow(patient),
        *mpi_launch(patient),
        *packaging(patient),
    ]
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))
