"""Slurm, as seen from a login node."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from imgbuild.runtimes import Unavailable
from imgbuild.system import process

CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
QUEUE_SECONDS = 60


def require() -> None:
    if not shutil.which("srun"):
        raise Unavailable("Slurm is not installed")
    # Without a configuration, srun would look for one in DNS.
    if not (os.environ.get("SLURM_CONF") or any(Path(path).exists() for path in CONFIGS)):
        raise Unavailable("there is no slurm.conf; set SLURM_CONF")


def require_pyxis(timeout: float) -> None:
    require()
    if "--container-image" not in process.run(["srun", "--help"], timeout=timeout).text:
        raise Unavailable("Slurm has no pyxis")


def srun_command(options: Sequence[str], *, tasks: int) -> list[str]:
    """Return an `srun`, after checking that it starts a job."""
    srun = ["srun", f"--ntasks={tasks}", "--quiet", f"--immediate={QUEUE_SECONDS}", *options]
    if (trial := process.run([*srun, "true"], timeout=2 * QUEUE_SECONDS)).status:
        raise Unavailable(f"Slurm runs no job: {trial.last_line}")
    return srun
