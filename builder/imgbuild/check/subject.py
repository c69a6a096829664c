"""The image under test, in the form that each runtime needs. Each form is made when first asked for."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from imgbuild import cache, process
from imgbuild.convert.outputs import Outputs, convert_image
from imgbuild.engines.docker import Docker
from imgbuild.engines.protocol import Unusable
from imgbuild.engines.stored import store
from imgbuild.errors import Error
from imgbuild.oci.image import Image, Runtime
from imgbuild.oci.reference import Reference
from imgbuild.progress import Progress

T = TypeVar("T")


class Absent(Exception):
    """Why a route cannot be taken on this machine, or with this source."""


def _once(make: Callable[[Subject], T]) -> Callable[[Subject], T]:
    """Remember a form, or that there is none."""

    @functools.wraps(make)
    def remembered(self: Subject) -> T:
        if make not in self.made:
            try:
                self.made[make] = make(self)
            except Absent as absent:
                self.made[make] = absent
        if isinstance(found := self.made[make], Absent):
            raise found
        return found  # type: ignore[return-value]

    return remembered


class Subject:
    def __init__(self, image: Image | None, files: dict[str, Path], stack: contextlib.ExitStack, progress: Progress):
        self._image = image
        self._files = files
        self._stack = stack
        self._progress = progress
        self._scratch = stack.enter_context(cache.scratch())
        self.made: dict[object, object] = {}

    @property
    def runtime(self) -> Runtime | None:
        """None for a file that is converted already."""
        return self._image.config.runtime if self._image else None

    def file(self, kind: str) -> Path:
        if kind not in self._files:
            if self._image is None:
                raise Absent(f"the source is not a .{kind}")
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
    def docker(self) -> tuple[Docker, str]:
        if self._image is None:
            raise Absent("the source has no layers for Docker")
        try:
            engine = Docker(building=False)
        except Unusable as reason:
            raise Absent(f"Docker: {reason}") from reason
        if engine.config(self._image.config.digest):
            return engine, self._image.config.digest
        name = Reference("localhost", "imgbuild-verify", os.urandom(4).hex())
        self._stack.callback(engine.remove, str(name))
        return engine, store(engine, self._image, name, None, self._progress)

    @_once
    def enroot(self) -> str:
        """The name of a container."""
        if not shutil.which("enroot"):
            raise Absent("enroot is not installed")
        sqsh, name = self.file("sqsh"), f"imgbuild-verify-{os.urandom(4).hex()}"
        self._stack.callback(process.run, ["enroot", "remove", "--force", name])
        with self._progress.task("Unpacking the image for enroot"):
            process.run(["enroot", "create", "--name", name, str(sqsh)]).checked("enroot cannot unpack the image")
        return name

    @_once
    def apptainer(self) -> list[str]:
        """The program, then the options and image with which it runs here."""
        if not (program := shutil.which("apptainer") or shutil.which("singularity")):
            raise Absent("Apptainer is not installed")
        sif, sandbox = str(self.file("sif")), str(self._scratch / "sandbox")

        def attempts() -> Iterator[list[str]]:
            yield [sif]
            yield ["--userns", sif]
            # Where it may not mount, Apptainer would unpack the image again for every command.
            with self._progress.task("Unpacking the image for Apptainer"):
                process.run([program, "build", "--fix-perms", "--sandbox", sandbox, sif])
            yield ["--userns", sandbox]

        for words in attempts():
            trial = process.run([program, "exec", "--cleanenv", *words, "/bin/sh", "-c", ":"])
            if trial.status == 0 and "temporary sandbox" not in trial.output:
                return [program, *words]
        raise Error("Apptainer cannot run the image", details=trial.tail)
