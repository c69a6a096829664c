"""An image's files by path, as a process inside it would see them."""

import fnmatch
import os
import posixpath
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from imgbuild.oci.merge import MAX_LINKS, Node

MAX_TEXT = 1 << 20


def resolve(path: str, link_at: Callable[[str], str | None]) -> str | None:
    """Resolve symbolic links without leaving the root. Return None for a loop."""
    done, pending, links = "/", path.split("/")[::-1], 0
    while pending:
        here = posixpath.normpath(posixpath.join(done, pending.pop()))
        if here == done or (target := link_at(here)) is None:
            done = here
        elif (links := links + 1) > MAX_LINKS:
            return None
        else:
            done = "/" if target.startswith("/") else done
            pending += target.split("/")[::-1]
    return done


class Files(ABC):
    def __init__(self, root: Node[Any]) -> None:
        self.root = root

    @abstractmethod
    def chunks(self, file: Node[Any]) -> Iterator[bytes]: ...

    def children(self, directory: Node[Any]) -> dict[bytes, Node[Any]]:
        return directory.children or {}

    def at(self, path: str) -> Node[Any] | None:
        """Look up a path without following symbolic links."""
        node: Node[Any] | None = self.root
        for name in filter(None, os.fsencode(path).split(b"/")):
            node = node and self.children(node).get(name)
        return node

    def realpath(self, path: str) -> str:
        def link_at(path: str) -> str | None:
            node = self.at(path)
            return os.fsdecode(node.entry.target) if node and node.entry.kind == stat.S_IFLNK else None

        return resolve(path, link_at) or path

    def find(self, path: str) -> Node[Any] | None:
        """Look up a path, following symbolic links."""
        return self.at(self.realpath(path)) if path else None

    def is_file(self, path: str) -> bool:
        return (node := self.find(path)) is not None and node.entry.kind == stat.S_IFREG

    def names(self, path: str) -> list[str]:
        """List a directory, which is empty if it does not exist."""
        return sorted(map(os.fsdecode, self.children(node))) if (node := self.find(path)) else []

    def read(self, path: str, limit: int = MAX_TEXT) -> bytes:
        """Return up to `limit` bytes of a file, which is empty if it does not exist."""
        data = bytearray()
        if (node := self.find(path)) and node.entry.kind == stat.S_IFREG:
            for chunk in self.chunks(node):
                data += chunk
                if len(data) >= limit:
                    break
        return bytes(data[:limit])

    def text(self, path: str) -> str:
        return self.read(path).decode(errors="replace")

    def glob(self, pattern: str) -> list[str]:
        found = ["/"]
        for part in filter(None, pattern.split("/")):
            wild = any(mark in part for mark in "*?[")
            names = {directory: fnmatch.filter(self.names(directory), part) if wild else [part] for directory in found}
            found = [posixpath.join(directory, name) for directory in found for name in names[directory]]
        return [path for path in found if self.find(path)]

    def walk(self, path: str = "/") -> Iterator[tuple[str, Node[Any]]]:
        """Yield everything below a directory, parents first, without following symbolic links."""
        pending = [(path.rstrip("/"), node)] if (node := self.find(path)) else []
        while pending:
            directory, node = pending.pop()
            for name, child in self.children(node).items():
                yield (below := f"{directory}/{os.fsdecode(name)}"), child
                if child.children is not None:
                    pending.append((below, child))
