"""Apptainer: builds definition files straight into SIFs, and keeps no images."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence

from imgbuild import process
from imgbuild.engines.protocol import Job, Unusable
from imgbuild.errors import Error
from imgbuild.oci.platform import native

WAYS_TO_MOUNT: tuple[list[str], ...] = ([], ["--userns"], ["--unsquash"])
"""The last one extracts the image for every command, but needs no /dev/fuse."""


class Apptainer:
    name = "apptainer"

    def __init__(self) -> None:
        # spython knows Apptainer only by the name that its packages also install.
        if not shutil.which("singularity"):
            raise Unusable("it has no `singularity` link" if shutil.which("apptainer") else "it is not installed")
        self._program = "apptainer" if shutil.which("apptainer") else "singularity"
        version = process.run([self._program, "--version"])
        if version.status:
            raise Unusable(version.complaint)
        self.description = version.text.replace(" version", "")
        self._mounting: list[str] | None = None

    def adjust_to(self, base: str) -> str:
        return ""

    def build(self, job: Job, on_line: Callable[[str], None]) -> process.Result:
        # Not through spython, whose build() ignores the exit status.
        options = [
            *["--no-https"] * job.login.unchecked,
            *["--fakeroot"] * (os.getuid() != 0),
            *["--disable-cache"] * job.no_cache,
        ]
        if job.platform != native():
            options += ["--arch", job.platform.architecture]
        if job.secrets:
            options += ["--bind", f"{job.secrets}:/run/secrets"]
        argv = [self._program, "build", *options, str(job.result), "Singularity.def"]
        return process.follow(argv, on_line, log=job.log, env=job.login.variables, cwd=job.folder)

    def run(self, image: str, argv: Sequence[str]) -> process.Result:
        if self._mounting is None:
            failure = process.Result(1)
            for options in WAYS_TO_MOUNT:
                if (failure := _execute(image, ["/bin/sh", "-c", ":"], options)).status == 0:
                    self._mounting = options
                    break
            else:
                raise Error(f"{self._program} cannot run the image that it built", details=failure.tail)
        return _execute(image, argv, self._mounting)


def _execute(image: str, argv: Sequence[str], options: Sequence[str]) -> process.Result:
    from spython.main import Client

    isolated = [*options, "--cleanenv", "--no-home"]
    answer = Client.execute(image, list(argv), options=isolated, singularity_options=["--silent"], return_result=True)
    return process.Result(answer["return_code"], "".join(answer["message"]).encode())
