"""The image under test, in the form that each runtime needs. Each form is made when first asked for."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from imgbuild.convert.outputs import Outputs, convert_image
from imgbuild.engines.docker import Docker
from imgbuild.engines.stored import store
from imgbuild.oci.image import Image, RuntimeConfig
from imgbuild.oci.reference import Reference
from imgbuild.progress import Progress
from imgbuild.runtimes import Unavailable, apptainer, enroot
from imgbuild.runtimes.docker import Daemon
from imgbuild.system import cache

T = TypeVar("T")


def _once(make: Callable[[TestedImage], T]) -> Callable[[TestedImage], T]:
    """Remember a form, or that there is none."""

    @functools.wraps(make)
    def remembered(self: TestedImage) -> T:
        if make not in self.made:
            try:
                self.made[make] = make(self)
            except Unavailable as absent:
                self.made[make] = absent
        if isinstance(found := self.made[make], Unavailable):
            raise found
        return found  # type: ignore[return-value]

    return remembered


class TestedImage:
    def __init__(self, image: Image | None, files: dict[str, Path], stack: contextlib.ExitStack, progress: Progress):
        self._image = image
        self._files = files
        self._stack = stack
        self._progress = progress
        self._scratch = stack.enter_context(cache.scratch())
        self.made: dict[object, object] = {}

    @property
    def runtime(self) -> RuntimeConfig | None:
        """None for a file that is converted already."""
        return self._image.config.runtime if self._image else None

    def file(self, kind: str) -> Path:
        if kind not in self._files:
            if self._image is None:
                raise Unavailable(f"the source is not a .{kind}")
            path = self._scratch / f"image.{kind}"
            with self._progress.task(f"Converting the image to a .{kind}"):
                convert_image(self._image, Outputs(sif=path) if kind == "sif" else Outputs(sqsh=path))
            self._files[kind] = path
        return self._files[kind].absolute()

    def plain_rc(self) -> Path:
        """In place of /etc/rc, this makes enroot skip the entrypoint."""
        path = self._scratch / "rc"
        path.write_text('exec "$@"\n')
        return path

    @_once
    def docker(self) -> tuple[Daemon, str]:
        if self._image is None:
            raise Unavailable("the source has no layers for Docker")
        try:
            engine = Docker(building=False)
        except Unavailable as reason:
            raise Unavailable(f"Docker: {reason}") from reason
        if engine.config(self._image.config.digest):
            return engine.daemon, self._image.config.digest
        name = Reference("localhost", "imgbuild-verify", os.urandom(4).hex())
        self._stack.callback(engine.remove, str(name))
        return engine.daemon, store(engine, self._image, name, None, self._progress)

    @_once
    def enroot(self) -> str:
        """Return the name of an enroot container."""
        enroot.require()
        sqsh = self.file("sqsh")
        with self._progress.task("Unpacking the image for enroot"):
            return self._stack.enter_context(enroot.container(sqsh))

    @_once
    def apptainer(self) -> list[str]:
        """Return the options and the image with which Apptainer runs it."""
        try:
            apptainer.program()
        except Unavailable:
            raise Unavailable("Apptainer is not installed") from None
        return apptainer.image_arguments(self.file("sif"), self._scratch / "sandbox", self._progress)
