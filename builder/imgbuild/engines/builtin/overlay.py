"""A stage's files as an overlay: the base in one directory, each of our layers in another, and the step's on top."""

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from imgbuild.engines.builtin.snapshot import Snapshot
from imgbuild.errors import Error
from imgbuild.oci.members import Member, members_of
from imgbuild.sandbox.unpack import unpack
from imgbuild.system import cache, local
from imgbuild.system.once import Once

MAX_LOWER = 400  # Linux takes 500.

_unpacked: Once[None] = Once()


class Overlay:
    signatures = None

    def __init__(self, snapshot: Snapshot, scratch: Path, *, with_owners: bool) -> None:
        self._snapshot, self._scratch, self._with_owners = snapshot, scratch, with_owners
        self._lower = list(self._lower_trees())
        self._stamps = self._find_stamps()
        self.writable = local.start_tree(scratch / "upper")
        self.root = scratch / "root"
        for path in (self.root, scratch / "work"):
            path.mkdir()
        self.overlay = list(map(str, [self.writable, scratch / "work", *(t / "root" for t in reversed(self._lower))]))

    def _lower_trees(self) -> Iterator[Path]:
        snapshot = self._snapshot
        merged = max(snapshot.base_count, len(snapshot.layers) // MAX_LOWER * MAX_LOWER)
        yield self._tree(self._path("merged", merged), functools.partial(_merged, snapshot, merged))
        for count in range(merged + 1, len(snapshot.layers) + 1):
            yield self._tree(self._path("layer", count), snapshot.packed(count - 1, count)[0].members)

    def _path(self, kind: str, count: int) -> Path:
        # A layer's directory is right only on the layers that it was made on, which may make a directory opaque.
        name = f"{kind}-{'owners' if self._with_owners else 'bare'}-{self._snapshot.key(count)}"
        return self._scratch.parent / local.tree_name(name)

    def _tree(self, path: Path, members: Callable[[], Iterable[Member]]) -> Path:
        local.claim(path, self._scratch)
        if not local.is_whole(path):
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

    def finish(self, *, new_layer: bool) -> None:
        """The upper directory is the new layer already, so it need not be unpacked for the next step."""
        if new_layer:
            count = len(self._snapshot.layers)
            size = sum(entry.size for entry in self._snapshot.packed(count - 1)[0].listing)
            local.keep_tree(self.writable.parent, self._path("layer", count), size)


def _merged(snapshot: Snapshot, count: int) -> Iterator[Member]:
    files = snapshot.first(count).files()
    return members_of(files.walk(), files.chunks)
