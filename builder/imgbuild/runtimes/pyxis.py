"""enroot, through Slurm's plugin pyxis."""

from imgbuild.launch import Launch, Start
from imgbuild.oci.reference import DOCKER_HUB, Reference
from imgbuild.runtimes import SCRIPTS, Unavailable
from imgbuild.system import process

SCRIPT = SCRIPTS / "pyxis.sh"
KINDS = ("sqsh",)
IS_PLUGIN = True


def on_node(launch: Launch) -> Start:
    image, location = launch.image, launch.image.location
    if isinstance(location, Reference):
        name = f"{location.path}:{location.version}"
        location = name if location.host == DOCKER_HUB else f"{location.host}#{name}"
    # pyxis can make its own copy of the image writable, which saves a second start. Caches must outlast that copy.
    words = ["--container-writable"] if image.writable else []
    return Start(SCRIPT, location, words, is_plugin=True, is_writable=not launch.keep_caches)


def require(timeout: float) -> None:
    if "--container-image" not in process.run(["srun", "--help"], timeout=timeout).text:
        raise Unavailable("Slurm has no pyxis")
