"""A stage's files as an overlay: the base in one directory, each of our layers in another, and the step's on top."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath

from imgbuild.engines.builtin.changes import OPAQUE
from imgbuild.engines.builtin.snapshot import Snapshot
from imgbuild.errors import Error
from imgbuild.oci.files import Files
from imgbuild.oci.members import Member, members_of
from imgbuild.sandbox.unpack import unpack
from imgbuild.system import cache, local, trees
from imgbuild.system.once import Once

MAX_LOWER = 400  # Linux takes 500.

_unpacked: Once[None] = Once()


class Overlay:
    signatures = None

    def __init__(self, snapshot: Snapshot, scratch: Path, *, with_owners: bool) -> None:
        self._snapshot, self._scratch, self._with_owners = snapshot, scratch, with_owners
        self._lower = list(dict.fromkeys(reversed(list(self._lower_trees()))))  # The topmost first.
        self._stamps = self._find_stamps()
        self.writable = local.start_tree(scratch / "upper")
        self.root = scratch / "root"
        for path in (self.root, scratch / "work"):
            path.mkdir()
        self.overlay = list(map(str, [self.writable, scratch / "work", *(t / "root" for t in self._lower)]))

    def _lower_trees(self) -> Iterator[Path]:
        snapshot = self._snapshot
        merged = max(snapshot.base_count, len(snapshot.layers) // MAX_LOWER * MAX_LOWER)
        yield self._tree(self._path("merged", merged), functools.partial(_merged, snapshot, merged))
        for count in range(merged + 1, len(snapshot.layers) + 1):
            yield self._tree(self._path("layer", count), snapshot.packed(count - 1, count)[0].members)

    def _path(self, kind: str, count: int) -> Path:
        key = self._snapshot.key(count)
        # The directory of a layer that deletes is right only on the layers that it was made on.
        if kind == "layer" and not (packed := self._snapshot.packed(count - 1, count)[0]).listing.has_whiteouts:
            key = packed.diff_id.removeprefix("sha256:")
        name = f"{kind}-{'owners' if self._with_owners else 'bare'}-{key}"
        return self._scratch.parent / local.tree_name(name)

    def _tree(self, path: Path, members: Callable[[], Iterable[Member]]) -> Path:
        local.claim(path, self._scratch)
        if not local.is_whole(path, within_seconds=1):
            # Stages that start together wait for one of them to unpack their base.
            _unpacked.get(path, self._unpack, path, members)
            _unpacked.forget(path)
        cache.mark_used(path)
        return path

    def _unpack(self, path: Path, members: Callable[[], Iterable[Member]]) -> None:
        with local.scratch() as scratch:
            size = unpack(members(), local.start_tree(scratch / "tree"), with_owners=self._with_owners)
            local.keep_tree(scratch / "tree", path, size)

    def _find_stamps(self) -> list[int | None]:
        return [stamp.stat().st_ctime_ns if (stamp := tree / "stamp").exists() else None for tree in self._lower]

    def check(self) -> None:
        """Fail if the step may have missed some of the image's files."""
        if None in self._stamps or self._stamps != self._find_stamps() or not all(map(local.is_whole, self._lower)):
            raise Error(f"files in {self._scratch.parent} were removed while a step used them", advice="Build again.")

    def split_off(self, paths: Iterable[str], before: Files) -> Path | None:
        """Move what the step has written in these directories to another upper directory, and return that."""
        other = local.start_tree(self._scratch / "outputs")
        moved = False
        for path in paths:
            parents = [(str(one), before.at(str(one))) for one in reversed(PurePosixPath(path).parents[:-1])]
            known = [(name, node) for name, node in parents if node and node.children is not None]
            source = self.writable / path[1:]
            if known == parents and source.is_dir() and source.resolve() == self.writable.resolve() / path[1:]:
                with contextlib.suppress(OSError):
                    if not any(OPAQUE in os.listxattr(self.writable / name[1:]) for name, _ in known):
                        unpack(members_of(known, lambda node: ()), other, with_owners=self._with_owners)
                        source.rename(other / path[1:])
                        moved = True
        return other if moved else None

    def keep(self, upper: Path) -> None:
        """An upper directory is the snapshot's last layer already, so that need not be unpacked for the next step."""
        count = len(self._snapshot.layers)
        [packed] = self._snapshot.packed(count - 1)
        # The kernel marks a new directory as opaque, which on other layers would hide their files.
        with contextlib.suppress(PermissionError):
            for directory, _ in () if packed.listing.has_whiteouts else trees.directories(str(upper)):
                if OPAQUE in os.listxattr(directory):
                    os.removexattr(directory, OPAQUE)
            local.keep_tree(upper.parent, self._path("layer", count), sum(entry.size for entry in packed.listing))

    def finish(self) -> None:
        """Its directories go with the scratch directory."""


def _merged(snapshot: Snapshot, count: int) -> Iterator[Member]:
    files = snapshot.first(count).files()
    return members_of(files.walk(), files.chunks)
