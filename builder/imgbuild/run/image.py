"""The image to run, in the form that each runtime needs. Each form is made when first asked for, and kept."""

import contextlib
import functools
import hashlib
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from imgbuild.convert.kept import held
from imgbuild.convert.readback import Squashfs, open_converted
from imgbuild.engines.choose import stores
from imgbuild.engines.protocol import Store
from imgbuild.errors import Error
from imgbuild.launch.image import LaunchImage, with_file
from imgbuild.oci.image import Config
from imgbuild.oci.members import Member, members_of
from imgbuild.oci.reference import Reference
from imgbuild.progress import Progress, Task
from imgbuild.runtimes import Unavailable
from imgbuild.sandbox.unpack import unpack
from imgbuild.sources import Conversion, Source, engine_name, file_kind
from imgbuild.system import cache, local


class RunImage(contextlib.ExitStack):
    """Until it is closed, none of its files is pruned."""

    def __init__(self, source: Source, conversion: Conversion, progress: Progress, scratch: Path) -> None:
        super().__init__()
        self.scratch = scratch  # It lasts as long as the command.
        self.source, self._conversion, self._progress = source, conversion, progress
        self.engines: Sequence[str] = stored[0] if (stored := engine_name(source.name)) else ()
        self._files: dict[str, Path] = {}

    def file(self, kind: str) -> Path:
        """Return a "sqsh" or a "sif"."""
        if kind not in self._files:
            convert = functools.partial(self._conversion.file, self.source, kind, self._progress)
            self._files[kind] = self.enter_context(held(convert, self._progress))
        return self._files[kind]

    def converted(self, kind: str) -> LaunchImage:
        """Return what a Launch must know about that file."""
        image = with_file(LaunchImage(kind, self.file(kind)), self.file(kind))
        image.require_shell()
        return image

    def in_engine(self, name: str) -> tuple[Store, Config]:
        """Return an engine and the image's config in it. The image is loaded if it is from elsewhere."""
        if file_kind(self.source.name):
            raise Unavailable("it cannot run a .sqsh or a SIF")
        try:
            engine = next(stores([name]))
        except Error as error:
            raise Unavailable(error.summary.removeprefix(f"cannot use {name}: ")) from error
        if name in self.engines and (config := engine.config(self.source.in_engine)):
            return engine, config
        with self._conversion.open(self.source, self._progress) as image:
            # One name for each source, so that the engine's own pruning finds the older versions.
            tag = Reference(
                "localhost", "imgbuild-run", hashlib.sha256(ascii(self.source.key).encode()).hexdigest()[:16]
            )
            config = engine.config(image.config.digest)
            config = config or engine.config(engine.add(image, tag, parent=None, progress=self._progress))
        assert config is not None
        return engine, config

    def _tree(self, kind: str) -> Path:
        status = (file := self.file(kind)).stat()
        version = file.name if cache.holds(file) else (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
        tree = local.root() / local.tree_name(f"run-{hashlib.sha256(ascii(version).encode()).hexdigest()}")
        local.claim(tree, self.scratch)
        return tree

    def is_unpacked(self, kind: str) -> bool:
        return local.is_whole(self._tree(kind))

    def unpacked(self, kind: str) -> Path:
        """Return a directory with the image's files, on this machine's own disk."""
        if not self.is_unpacked(kind):
            with (
                self._progress.task("Unpacking the image") as task,
                open_converted(self.file(kind)) as files,
                local.scratch() as new,
            ):
                size = unpack(_members(files, task), local.start_tree(new / "tree"), with_owners=False)
                local.keep_tree(new / "tree", self._tree(kind), size)
        cache.mark_used(self._tree(kind))
        return self._tree(kind) / "root"


def _members(files: Squashfs, task: Task) -> Iterator[Member]:
    for entry, content in members_of(files.walk(), files.chunks):
        task.advance(entry.size)
        # The runtimes make their mount points in these directories.
        yield entry._replace(mode=entry.mode & 0o1777 | (0o700 if entry.kind == stat.S_IFDIR else 0o400)), content
