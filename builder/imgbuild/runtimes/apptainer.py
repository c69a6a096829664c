"""Apptainer, or SingularityCE, which takes the same command line."""

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from imgbuild import shell
from imgbuild.launch import Launch, Start, script
from imgbuild.oci.reference import Reference
from imgbuild.progress import SILENT, Progress
from imgbuild.runtimes import SCRIPTS, Unavailable
from imgbuild.system import process

if TYPE_CHECKING:
    from imgbuild.launch.image import LaunchImage
    from imgbuild.run.image import RunImage

SCRIPT = SCRIPTS / "apptainer.sh"
KINDS = ("sif", "sqsh")
IS_PLUGIN = False


def on_node(launch: Launch) -> Start:
    location = launch.image.location
    if isinstance(location, Reference):  # Apptainer refuses a name that has both a tag and a digest.
        location = f"docker://{location.repository}{'@' if location.digest else ':'}{location.version}"
    return Start(SCRIPT, location, top=launch.image.top)


def here(source: "RunImage", gpu: str) -> "tuple[LaunchImage, Start]":
    name = program()
    image = source.converted("sif")
    parts = source.parts("sif")
    arguments = None
    if not source.is_unpacked("sif") and may_mount():
        arguments = _with_top(parts.lower, image) if parts.top else mounted_arguments(parts.lower)
    if arguments:
        return image, Start(SCRIPT, parts.lower, command("exec", *arguments[:-1]), top=parts.top)
    if (trial := try_starting(["--userns", str(tree := source.unpacked("sif"))])).status:
        raise Unavailable(f"{name} cannot start the image: {trial.last_line}")
    return image, Start(SCRIPT, tree, command("exec", "--userns"))


def _with_top(lower: Path, image: "LaunchImage") -> list[str] | None:
    for arguments in ([str(lower)], ["--userns", str(lower)]):
        call = shell.join(["overlay_works", str(image.top), image.id, "".join(image.removed[:1]), *arguments])
        if not process.run(["bash", "-c", script.bundle(SCRIPT) + call], env={"BASH_ENV": None}).status:
            return arguments
    return None


def program() -> str:
    if found := next(filter(shutil.which, ("apptainer", "singularity")), None):
        return found
    raise Unavailable("it is not installed")


def command(action: str, *arguments: str) -> list[str]:
    """Return the command line for `exec`, `run` or `shell`, with none of the host's variables passed in."""
    return [program(), "--silent", "--nocolor", action, "--cleanenv", *arguments]


def may_mount() -> bool:
    """Whether it is worth trying to mount a SIF. Where that fails, Apptainer may unpack it for every command."""
    return os.access("/dev/fuse", os.W_OK) or "SUID_INSTALL=1" in process.run([program(), "buildcfg"]).text


def mounted_arguments(sif: Path) -> list[str] | None:
    """Return the options and the image with which this SIF starts without being unpacked, if it can."""
    for arguments in ([str(sif)], ["--userns", str(sif)]):
        # A message is the only sign that it unpacked the image instead of mounting it.
        if not (trial := try_starting(arguments)).status and "temporary sandbox" not in trial.output:
            return arguments
    return None


def image_arguments(sif: Path, unpack_to: Path | None = None, progress: Progress = SILENT) -> list[str]:
    """Return the options and the image with which this SIF starts on this machine.

    A user who may not mount it gets it unpacked: once into `unpack_to`, or else again for every command.
    """
    if may_mount() and (arguments := mounted_arguments(sif)):
        return arguments
    arguments = ["--unsquash", str(sif)] if unpack_to is None else ["--userns", str(unpack_to)]
    if unpack_to:
        with progress.task("Unpacking the image for Apptainer"):
            process.run([program(), "build", "--fix-perms", "--sandbox", str(unpack_to), str(sif)])
    try_starting(arguments).checked("Apptainer cannot run the image")
    return arguments


def try_starting(arguments: list[str]) -> process.Result:
    return process.run([program(), "exec", "--cleanenv", *arguments, "/bin/sh", "-c", ":"])
