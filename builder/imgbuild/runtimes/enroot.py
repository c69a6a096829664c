"""enroot."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from imgbuild.launch import Start
from imgbuild.runtimes import SCRIPTS, Unavailable
from imgbuild.system import process

if TYPE_CHECKING:
    from imgbuild.launch.image import LaunchImage
    from imgbuild.run.image import RunImage

SKIP_ENTRYPOINT = SCRIPTS / "enroot-rc.sh"


def here(source: "RunImage", gpu: str) -> "tuple[LaunchImage, Start]":
    require()
    image, has_toolkit = source.converted("sqsh"), not gpu_hook_variables()
    env = {"ENROOT_MOUNT_HOME": "n", "NVIDIA_VISIBLE_DEVICES": "all" if gpu == "nvidia" and has_toolkit else "void"}
    words = ["enroot", "start", "--env", "NVIDIA_VISIBLE_DEVICES"]

    def try_starting(root: str) -> process.Result:
        return process.run([*words, "--rc", str(SKIP_ENTRYPOINT), root, "/bin/sh", "-c", ":"], env=env)

    may_mount = os.access("/dev/fuse", os.W_OK) and not image.top and not source.is_unpacked("sqsh")
    root = str(image.location)
    if not may_mount or try_starting(root).status:
        root, env["ENROOT_DATA_PATH"] = source.unpacked("sqsh").name, str(source.unpacked("sqsh").parent)
        if (trial := try_starting(root)).status:
            raise Unavailable(trial.last_line)
    lacks = "nvidia-container-cli" if gpu == "nvidia" and not has_toolkit else ""
    return image, Start(SCRIPTS / "enroot.sh", root, words, env, lacks=lacks)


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
