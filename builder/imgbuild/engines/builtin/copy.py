"""A copy as a layer's members, with the meaning of a Dockerfile's COPY. It needs no sandbox."""

import hashlib
import os
import posixpath
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

from imgbuild.contents import accounts
from imgbuild.errors import Error, shown
from imgbuild.oci import tarball
from imgbuild.oci.files import Files
from imgbuild.oci.image import Readable
from imgbuild.oci.layer import CHUNK
from imgbuild.oci.listing import WHITEOUT
from imgbuild.oci.members import Member, members_of
from imgbuild.oci.merge import Node, Tree
from imgbuild.oci.tar import HARD_LINK, Entry, exactly
from imgbuild.plan.patterns import IgnoreLines
from imgbuild.render.instructions import Copy, Source, size_and_time
from imgbuild.system.trees import Nested, flattened


class ContextFiles(Files):
    """A source in the build context, at the path `top`. `digests` says what the step's cache key takes it for."""

    def __init__(self, source: Source, digests: dict[str, str], now: int) -> None:
        self.top = f"/{posixpath.basename(source.name)}"
        entries, contents = [], []
        for path, file in sorted(
            source.files, key=lambda pair: (bool(pair[1].status and pair[1].status.target), pair[0])
        ):
            size, changed = (len(file.content), now) if isinstance(file.content, bytes) else size_and_time(file.content)
            mode, mtime, target = file.status or (stat.S_IFREG | (0o755 if file.executable else 0o644), changed, "")
            kind, target = (
                (HARD_LINK, self.top + target) if target and stat.S_ISREG(mode) else (stat.S_IFMT(mode), target)
            )
            name = os.fsencode(self.top + path)
            entries.append(Entry(name, kind, stat.S_IMODE(mode), mtime=mtime, size=size, target=os.fsencode(target)))
            contents.append((file.content, digests[path]))
        super().__init__(_tree(entries, contents, source.name))

    def chunks(self, file: Node[Any]) -> Iterator[bytes]:
        assert file.content
        content, digest = file.content
        if isinstance(content, bytes):
            yield content
            return
        hashed, left = hashlib.sha256(), file.entry.size
        with content.open("rb") as stream:
            while left and (chunk := stream.read(min(left, CHUNK))):
                hashed.update(chunk)
                left -= len(chunk)
                yield chunk
        if left or f"sha256:{hashed.hexdigest()}" != digest:
            raise Error(f"{shown(content)} changed while the build was reading it", advice="Build again.")


class ArchiveFiles(Files):
    """What a tar archive holds. Its contents go to `spool`, since a layer has them in another order."""

    def __init__(self, path: Path, spool: IO[bytes]) -> None:
        self._spool, entries, offsets = spool, [], []
        try:
            for entry, content in tarball.entries(path):
                entries.append(entry)
                offsets.append(spool.tell())
                for at in range(0, entry.size if content else 0, CHUNK):
                    spool.write(exactly(cast(Readable, content), min(CHUNK, entry.size - at)))
        except tarball.DAMAGE as error:
            raise Error(f"cannot unpack {shown(path)}: {error}") from None
        spool.flush()
        super().__init__(_tree(entries, offsets, shown(path)))

    def chunks(self, file: Node[Any]) -> Iterator[bytes]:
        start, size = cast(int, file.content), file.entry.size
        return (os.pread(self._spool.fileno(), min(CHUNK, size - at), start + at) for at in range(0, size, CHUNK))


def _tree(entries: Sequence[Entry], contents: Sequence[object], name: str) -> Node[Any]:
    if odd := next((entry.path for entry in entries if b"/" + WHITEOUT in b"/" + entry.path), None):
        raise Error(
            f"cannot copy {posixpath.basename(os.fsdecode(odd))} from {name}: in an image, .wh. marks a deletion"
        )
    tree: Tree[object] = Tree(lambda warning: None)
    tree.apply(entries, contents)
    return tree.root


class Copying:
    """What one copy adds to the files `target`."""

    def __init__(self, copy: Copy, source: Files, pattern: str, target: Files, now: int) -> None:
        self._copy, self._source, self._target, self._now = copy, source, target, now
        self._owner = accounts.owner(target, copy.owner) if copy.owner else None
        self.placed: dict[str, Node[Any]] = {}
        self._copies: dict[Node[Any], Node[Any]] = {}  # One for all names of a file, so that hard links stay.
        # Docker refuses to copy a directory onto a link. A recipe's plain copy follows the link.
        self._follows_links = not (
            isinstance(copy.source, Source) and any(file.status for _, file in copy.source.files)
        )
        self._ignore = IgnoreLines()
        for line in copy.ignore:
            self._ignore.add(line)
        is_pattern = copy.stage is not None and any(mark in pattern for mark in "*?[")
        for path in source.glob(pattern) if is_pattern else [pattern]:
            if (node := source.find(path)) is None:
                raise Error(f"the stage {copy.stage} has no {path}")
            self._add(path, node)

    def members(self, placed: Mapping[str, Node[Any]]) -> Iterator[Member]:
        return members_of(placed.items(), self._source.chunks)

    def _add(self, path: str, node: Node[Any]) -> None:
        to = self._target.realpath(self._copy.to)
        if node.children is not None:
            self._directory(to)
            self._contents(node, to)
            return
        if self._copy.to.endswith("/") or self._is_directory(to):
            to = posixpath.join(to, posixpath.basename(path))
        self._directory(posixpath.dirname(to))
        self._place(to, node)

    def _contents(self, directory: Node[Any], to: str) -> None:
        places = {"": to}
        for name, node in self._wanted(directory):
            parent, _, last = name.rpartition("/")
            path = posixpath.join(places[parent], last)
            may_follow = self._follows_links and node.children is not None
            if may_follow and (real := self._target.realpath(path)) != path and self._is_directory(real):
                self._directory(real)  # Such as /bin, where it is a link to /usr/bin.
                path = real
            else:
                self._place(path, node)
            if node.children is not None:
                places[name] = path

    def _wanted(self, directory: Node[Any]) -> Iterable[tuple[str, Node[Any]]]:
        """Return what a directory holds and `ignore` leaves, each by its relative path, parents first."""
        if not self._copy.ignore:
            return flattened(self._below(directory, ""))
        found = list(flattened(self._below(directory, "")))
        kept = [PurePosixPath(name) for name, _ in found if not self._ignore.ignores(name, has_children=False)]
        names = {str(path) for name in kept for path in (name, *name.parents)}
        return [pair for pair in found if pair[0] in names]

    def _below(self, directory: Node[Any], prefix: str) -> Nested[tuple[str, Node[Any]]]:
        for name, node in sorted(self._source.children(directory).items()):
            yield (path := prefix + os.fsdecode(name)), node
            if node.children is not None:
                yield self._below(node, f"{path}/")

    def _directory(self, path: str) -> None:
        """Include a directory and its parents: unchanged if they exist, or else new."""
        if path != "/" and path not in self.placed:
            self._directory(posixpath.dirname(path))
            if (node := self._target.at(path)) is None:
                uid, gid = self._owner or (0, 0)
                node = Node(Entry(b"", stat.S_IFDIR, 0o755, uid, gid, self._now))
            elif node.children is None:
                raise Error(f"cannot copy into {path}: it is a file")
            self.placed[path] = Node(node.entry)  # The target's own node changes with the next layer.

    def _place(self, path: str, node: Node[Any]) -> None:
        present = self.placed.get(path) or self._target.at(path)
        if present and (present.children is None) != (node.children is None) and not self._copy.unpack:
            kinds = ("a directory", "a file") if node.children is None else ("a file", "a directory")
            raise Error(f"cannot copy to {path}: it is {kinds[0]}, and what is copied is {kinds[1]}")
        entry = node.entry._replace(mtime=node.entry.mtime or self._now)
        if self._owner and not self._copy.unpack:  # As in Docker 26, an archive keeps its own owners.
            entry = entry._replace(uid=self._owner[0], gid=self._owner[1])
        if self._copy.mode is not None and entry.kind != stat.S_IFLNK:
            entry = entry._replace(mode=self._copy.mode)
        self.placed[path] = node if entry == node.entry else self._copies.setdefault(node, Node(entry, node.content))

    def _is_directory(self, path: str) -> bool:
        return (node := self.placed.get(path) or self._target.at(path)) is not None and node.children is not None
