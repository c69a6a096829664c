"""A copy as a layer's members, with the meaning of a Dockerfile's COPY. It needs no sandbox."""

import hashlib
import os
import posixpath
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from imgbuild.engines.builtin import users
from imgbuild.errors import Error, shown
from imgbuild.oci.files import Files
from imgbuild.oci.layer import CHUNK
from imgbuild.oci.members import Member, members_of
from imgbuild.oci.merge import Node, Tree
from imgbuild.oci.tar import Entry
from imgbuild.render.instructions import Copy, Source


class ContextFiles(Files):
    """A source in the build context, at the path `top`. `digests` says what the step's cache key takes it for."""

    def __init__(self, source: Source, digests: dict[str, str], now: int) -> None:
        self.top = f"/{posixpath.basename(source.name)}"
        entries, contents = [], []
        for path, file in sorted(source.files, key=lambda pair: pair[0]):
            size = len(file.content) if isinstance(file.content, bytes) else file.content.stat().st_size
            mode = 0o755 if file.executable else 0o644
            entries.append(Entry(os.fsencode(self.top + path), stat.S_IFREG, mode, mtime=now, size=size))
            contents.append((file.content, digests[path]))
        tree: Tree[tuple[bytes | Path, str]] = Tree(print)
        tree.apply(entries, contents)
        super().__init__(tree.root)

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


class Copying:
    """What one copy adds to the files `target`."""

    def __init__(self, copy: Copy, source: Files, pattern: str, target: Files, now: int) -> None:
        self._copy, self._source, self._target, self._now = copy, source, target, now
        self._owner = users.owner(target, copy.owner) if copy.owner else None
        self._placed: dict[str, Node[Any]] = {}
        self._copies: dict[Node[Any], Node[Any]] = {}  # One for all names of a file, so that hard links stay.
        is_pattern = copy.stage is not None and any(mark in pattern for mark in "*?[")
        for path in source.glob(pattern) if is_pattern else [pattern]:
            if (node := source.find(path)) is None:
                raise Error(f"the stage {copy.stage} has no {path}")
            self._add(path, node)

    def members(self) -> Iterator[Member]:
        return members_of(self._placed.items(), self._source.chunks)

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
        for name, node in sorted(self._source.children(directory).items()):
            path = posixpath.join(to, os.fsdecode(name))
            if node.children is None:
                self._place(path, node)
            elif (real := self._target.realpath(path)) != path and self._is_directory(real):
                self._directory(real)  # Such as /bin, where it is a link to /usr/bin.
                self._contents(node, real)
            else:
                self._place(path, node)
                self._contents(node, path)

    def _directory(self, path: str) -> None:
        """Include a directory and its parents: unchanged if they exist, or else new."""
        if path != "/" and path not in self._placed:
            self._directory(posixpath.dirname(path))
            if (node := self._target.at(path)) is None:
                uid, gid = self._owner or (0, 0)
                node = Node(Entry(b"", stat.S_IFDIR, 0o755, uid, gid, self._now))
            elif node.children is None:
                raise Error(f"cannot copy into {path}: it is a file")
            self._placed[path] = node

    def _place(self, path: str, node: Node[Any]) -> None:
        present = self._placed.get(path) or self._target.at(path)
        if present and (present.children is None) != (node.children is None):
            kinds = ("a directory", "a file") if node.children is None else ("a file", "a directory")
            raise Error(f"cannot copy to {path}: it is {kinds[0]}, and what is copied is {kinds[1]}")
        entry = node.entry._replace(mtime=node.entry.mtime or self._now)
        if self._owner:
            entry = entry._replace(uid=self._owner[0], gid=self._owner[1])
        if self._copy.mode is not None and entry.kind != stat.S_IFLNK:
            entry = entry._replace(mode=self._copy.mode)
        self._placed[path] = self._copies.setdefault(node, Node(entry, node.content))

    def _is_directory(self, path: str) -> bool:
        return (node := self._placed.get(path) or self._target.at(path)) is not None and node.children is not None
