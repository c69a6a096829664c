"""The programs that run containers. Each has a module, which says how it starts a Launch, and one of the `scripts/`."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

if TYPE_CHECKING:
    from imgbuild.launch import Launch, Start
    from imgbuild.launch.image import LaunchImage
    from imgbuild.run.image import RunImage

SCRIPTS = Path(__file__).with_name("scripts")
# Each list is in the order of preference.
LOCAL = ("apptainer", "enroot", "namespace", "docker", "podman")
ON_NODES = ("pyxis", "apptainer")
LOCAL_ALIASES = {"pyxis": "enroot", "singularity": "apptainer"}
# The one that needs no conversion, for an image in this engine or in a file of this kind.
NATIVE = {"docker": "docker", "podman": "podman", "builtin": "namespace", "sqsh": "enroot"}
GPU_PROGRAMS = ("apptainer", "singularity", "nvidia-container-cli")  # Without one of these, none passes a GPU on.


class Unavailable(Exception):
    """A runtime or engine cannot be used on this machine. The message says why."""


class LocalRuntime(Protocol):
    def here(self, source: "RunImage", gpu: str) -> "tuple[LaunchImage, Start]":
        """Put the image into the form that this runtime needs, and find a way to start it. Or raise Unavailable."""


class NodeRuntime(Protocol):
    SCRIPT: Path  # Besides what container.sh lists, it has `has_NAME` and `NAME_takes_top`, for login nodes.
    KINDS: tuple[str, ...]  # The files that it runs. Images are converted to the first.
    IS_PLUGIN: bool  # Whether it is a part of Slurm.

    def on_node(self, launch: "Launch") -> "Start": ...


def local(name: str) -> LocalRuntime:
    return cast(LocalRuntime, importlib.import_module(f"{__name__}.{name}"))


def on_nodes(name: str) -> NodeRuntime:
    return cast(NodeRuntime, importlib.import_module(f"{__name__}.{name}"))
