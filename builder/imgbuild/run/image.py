"""The image to run, in the form that each runtime needs. Each form is made when first asked for, and kept."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from imgbuild.convert.parts import Parts
from imgbuild.convert.stacked import Stacked, open_parts
from imgbuild.engines.choose import stores
from imgbuild.engines.protocol import Store
from imgbuild.errors import Error
from imgbuild.launch.image import LaunchImage, with_file
from imgbuild.oci.image import Config
from imgbuild.oci.members import Member, members_of
from imgbuild.oci.reference import Reference
from imgbuild.oci.tar import HARD_LINK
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
        self._parts: dict[str, Parts] = {}

    def parts(self, kind: str) -> Parts:
        """Return the image's files. `kind` is that of the lower part: "sqsh" or "sif"."""
        if kind not in self._parts:
            self._parts[kind] = self.enter_context(self._conversion.parts(self.source, kind, self._progress))
        return self._parts[kind]

    def converted(self, kind: str, *, thorough: bool = False) -> LaunchImage:
        """Return what a Launch must know about those files."""
        parts = self.parts(kind)
        image = with_file(LaunchImage(kind, parts.lower, parts.top), parts.lower, thorough=thorough)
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

    def _tree(self, parts: Parts) -> Path:
        """A top's tree is named after its lower part's."""
        status = (file := parts.lower).stat()
        version = file.name if cache.holds(file) else (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
        name = f"run-{hashlib.sha256(ascii(version).encode()).hexdigest()}{f'-{parts.top.stem}' if parts.top else ''}"
        local.claim(tree := local.root() / local.tree_name(name), self.scratch)
        return tree

    def is_unpacked(self, kind: str) -> bool:
        return local.is_whole(self._tree(Parts(self.parts(kind).lower)))

    def unpacked(self, kind: str) -> Path:
        """Return a directory with the image's files, on this machine's own disk. It must be mounted read-only."""
        parts = self.parts(kind)
        lower = self._unpack(Parts(parts.lower), None)
        if not parts.top:
            return lower / "root"
        tree = self._unpack(parts, lower)
        local.remove_unclaimed(lower.parent.glob(f"{lower.name}-*"))
        return tree / "root"

    def _unpack(self, parts: Parts, lower: Path | None) -> Path:
        if not local.is_whole(tree := self._tree(parts)):
            with (
                self._progress.task("Applying the changes" if lower else "Unpacking the image") as task,
                open_parts(parts.lower, parts.top) as files,
                local.scratch() as new,
            ):
                root = local.start_tree(new / "tree")
                members = _members(files, task, os.fsencode(os.path.relpath(lower / "root", root)) if lower else None)
                local.keep_tree(new / "tree", tree, unpack(members, root, with_owners=False))
        cache.mark_used(tree)
        return tree


def _members(files: Stacked, task: Task, lower: bytes | None) -> Iterator[Member]:
    """What the unpacked `lower` part has becomes a hard link, except in /etc, where runtimes write."""
    nodes = list(files.walk())
    for (path, node), (entry, content) in zip(nodes, members_of(nodes, files.chunks), strict=True):
        if lower and entry.kind == stat.S_IFREG and files.is_in_lower(node) and not path.startswith("/etc/"):
            yield entry._replace(kind=HARD_LINK, target=b"/".join([lower, entry.path]), size=0), ()
            continue
        task.advance(entry.size)
        # The runtimes make their mount points in these directories.
        yield entry._replace(mode=entry.mode & 0o1777 | (0o700 if entry.kind == stat.S_IFDIR else 0o400)), content
