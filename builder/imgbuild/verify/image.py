"""The image under test, in the form that each runtime needs. Each form is made when first asked for."""

import contextlib
import functools
import os
from pathlib import Path

from imgbuild.convert.outputs import Outputs, convert_image
from imgbuild.engines.docker import Docker
from imgbuild.oci.archive import converted_kind
from imgbuild.oci.image import Image
from imgbuild.oci.reference import Reference
from imgbuild.progress import Progress
from imgbuild.runtimes import Unavailable, apptainer, enroot
from imgbuild.runtimes.docker import Daemon
from imgbuild.system import cache, local
from imgbuild.verify.hostile import Planted, plant


class TestedImage:
    def __init__(self, source: Image | Path, stack: contextlib.ExitStack, progress: Progress) -> None:
        """A `source` that is a path is a .sqsh or SIF. Closing `stack` removes all that was made."""
        self._image = source if isinstance(source, Image) else None
        self.files = {str(converted_kind(source)): source} if isinstance(source, Path) else {}
        self._stack = stack
        self._progress = progress
        self._scratch = stack.enter_context(cache.scratch())
        self._docker_failure: Unavailable | None = None

    def file(self, kind: str) -> Path:
        """Return the image as a "sqsh" or a "sif"."""
        if kind not in self.files:
            if self._image is None:
                raise Unavailable(f"the source is not a .{kind}")
            path = self._scratch / f"image.{kind}"
            with self._progress.task(f"Converting the image to a .{kind}"):
                convert_image(self._image, Outputs(sif=path) if kind == "sif" else Outputs(sqsh=path))
            self.files[kind] = path
        return self.files[kind].absolute()

    @functools.cached_property
    def planted(self) -> Planted:
        """On this machine's own disk, where a Docker daemon can read it."""
        return plant(self._stack.enter_context(local.scratch()) / "planted")

    @functools.cached_property
    def docker(self) -> tuple[Daemon, str]:
        """The daemon, and the image's ID in it."""
        if self._image is None:
            raise Unavailable("the source has no layers for Docker")
        if self._docker_failure:  # Asking again could cost a timeout on every route.
            raise self._docker_failure
        try:
            engine = Docker(building=False)
        except Unavailable as reason:
            self._docker_failure = Unavailable(f"Docker: {reason}")
            raise self._docker_failure from reason
        if engine.config(self._image.config.digest):
            return engine.daemon, self._image.config.digest
        name = Reference("localhost", "imgbuild-verify", os.urandom(4).hex())
        self._stack.callback(engine.remove, str(name))
        return engine.daemon, engine.add(self._image, name, parent=None, progress=self._progress)

    @functools.cached_property
    def enroot(self) -> str:
        enroot.require()
        sqsh = self.file("sqsh")
        with self._progress.task("Unpacking the image for enroot"):
            return self._stack.enter_context(enroot.container(sqsh))

    def require_apptainer(self) -> None:
        try:
            apptainer.program()
        except Unavailable:
            raise Unavailable("Apptainer is not installed") from None

    @functools.cached_property
    def apptainer(self) -> list[str]:
        """The options and the image with which Apptainer runs it."""
        self.require_apptainer()
        return apptainer.image_arguments(self.file("sif"), self._scratch / "sandbox", self._progress)
