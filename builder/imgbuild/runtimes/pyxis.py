"""enroot, through Slurm's plugin pyxis."""

from imgbuild.launch import Launch, Start
from imgbuild.oci.reference import DOCKER_HUB, Reference
from imgbuild.runtimes import SCRIPTS, Unavailable
from imgbuild.system import process

SCRIPT = SCRIPTS / "pyxis.sh"
KINDS = ("sqsh",)
IS_PLUGIN = True


def on_node(launch: Launch) -> Start:
    location = launch.image.location
    if isinstance(location, Reference):
        name = f"{location.path}:{location.version}"
        location = name if location.host == DOCKER_HUB else f"{location.host}#{name}"
    return Start(SCRIPT, location, is_plugin=True, top=launch.image.top)


def require(timeout: float) -> None:
    if "--container-image" not in process.run(["srun", "--help"], timeout=timeout).text:
        raise Unavailable("Slurm has no pyxis")
