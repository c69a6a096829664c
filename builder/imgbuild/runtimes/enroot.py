"""enroot."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from imgbuild.runtimes import Unavailable
from imgbuild.system import process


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


def gpu_hook_variables() -> process.Variables:
    """Turn enroot's NVIDIA hook off where NVIDIA's tools are missing, since it would refuse a GPU image."""
    return {} if shutil.which("nvidia-container-cli") else {"NVIDIA_VISIBLE_DEVICES": "void"}
