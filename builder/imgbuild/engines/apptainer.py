"""Apptainer as an engine: it builds definition files straight into SIFs, and keeps no images."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from imgbuild.engines.external import BuildRequest, ExternalEngine
from imgbuild.engines.protocol import Traits
from imgbuild.oci.platform import native
from imgbuild.render.stage import Copying
from imgbuild.runtimes import Unavailable, apptainer, sandbox
from imgbuild.system import process


class Apptainer(ExternalEngine):
    name = "apptainer"
    traits = Traits(Copying(), shares_files=False)
    store = None

    def __init__(self, *, strict: bool = False) -> None:
        """With `strict`, first try whether it can start a container as root."""
        if (version := process.run([apptainer.program(), "--version"])).status:
            raise Unavailable(version.last_line)
        if strict:
            sandbox.most_capable("apptainer")
        self.description = version.text.replace(" version", "")
        self._mount_options: list[str] | None = None

    def adjust_to(self, base: str) -> str:
        return ""

    def build_context(self, request: BuildRequest, on_line: Callable[[str], None]) -> process.Result:
        argv = [apptainer.program(), "build"]
        if request.auth.insecure:
            argv.append("--no-https")
        if os.getuid() != 0:
            argv.append("--fakeroot")
        if request.no_cache:
            argv.append("--disable-cache")
        if request.platform != native():
            argv += ["--arch", request.platform.architecture]
        if request.secrets:
            argv += ["--bind", f"{request.secrets}:/run/secrets"]
        argv += [str(request.result), "Singularity.def"]
        return process.follow(argv, on_line, log=request.log, env=request.auth.variables, cwd=request.directory)

    def run(self, image: str, argv: Sequence[str]) -> process.Result:
        if self._mount_options is None:
            self._mount_options = apptainer.image_arguments(Path(image))[:-1]
        return process.run(apptainer.command("exec", "--no-home", *self._mount_options, image, *argv))
