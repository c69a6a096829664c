"""Apptainer, or SingularityCE, which takes the same command line."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from imgbuild.errors import Error
from imgbuild.progress import SILENT, Progress
from imgbuild.runtimes import Unavailable
from imgbuild.system import process


def program() -> str:
    if found := next(filter(shutil.which, ("apptainer", "singularity")), None):
        return found
    raise Unavailable("it is not installed")


def command(action: str, *arguments: str) -> list[str]:
    """Return the command line for `exec`, `run` or `shell`, with none of the host's variables passed in."""
    return [program(), "--silent", "--nocolor", action, "--cleanenv", *arguments]


def image_arguments(sif: Path, unpack_to: Path | None = None, progress: Progress = SILENT) -> list[str]:
    """Return the options and the image with which this SIF starts on this machine.

    A user who may not mount it gets it unpacked: once into `unpack_to`, or else again for every command.
    """

    def attempts() -> Iterator[list[str]]:
        yield [str(sif)]
        yield ["--userns", str(sif)]
        if unpack_to is None:
            yield ["--unsquash", str(sif)]
            return
        with progress.task("Unpacking the image for Apptainer"):
            process.run([program(), "build", "--fix-perms", "--sandbox", str(unpack_to), str(sif)])
        yield ["--userns", str(unpack_to)]

    for arguments in attempts():
        # No --silent: a message is the only sign that it unpacked the image instead of mounting it.
        trial = process.run([program(), "exec", "--cleanenv", *arguments, "/bin/sh", "-c", ":"])
        if trial.status == 0 and not (unpack_to and "temporary sandbox" in trial.output):
            return arguments
    raise Error("Apptainer cannot run the image", details=trial.tail)
