"""enroot, on its own or behind Slurm's pyxis plugin."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from imgbuild.runtimes import Unavailable
from imgbuild.system import process

SLURM_CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
QUEUE_SECONDS = 60


def require() -> None:
    if not shutil.which("enroot"):
        raise Unavailable("enroot is not installed")


@contextlib.contextmanager
def container(sqsh: Path) -> Iterator[str]:
    """Unpack an image, yield the name for `enroot start`, and remove it afterwards."""
    name = f"imgbuild-{os.urandom(4).hex()}"
    try:
        process.run(["enroot", "create", "--name", name, str(sqsh)]).checked("enroot cannot unpack the image")
        yield name
    finally:
        process.run(["enroot", "remove", "--force", name])


def srun_command(options: Sequence[str], timeout: float) -> list[str]:
    """Return an `srun` for one task, after checking that Slurm has pyxis and starts a job."""
    if not shutil.which("srun"):
        raise Unavailable("Slurm is not installed")
    # Without a configuration, srun would look for one in DNS.
    if not (os.environ.get("SLURM_CONF") or any(Path(path).exists() for path in SLURM_CONFIGS)):
        raise Unavailable("there is no slurm.conf; set SLURM_CONF")
    if "--container-image" not in process.run(["srun", "--help"], timeout=timeout).text:
        raise Unavailable("Slurm has no pyxis")
    srun = ["srun", "--ntasks=1", "--quiet", f"--immediate={QUEUE_SECONDS}", *options]
    if (trial := process.run([*srun, "true"], timeout=2 * QUEUE_SECONDS)).status:
        raise Unavailable(f"Slurm runs no job: {trial.last_line}")
    return srun


def gpu_hook_variables() -> process.Variables:
    """Turn enroot's NVIDIA hook off where NVIDIA's tools are missing, since it would refuse a GPU image."""
    return {} if shutil.which("nvidia-container-cli") else {"NVIDIA_VISIBLE_DEVICES": "void"}
