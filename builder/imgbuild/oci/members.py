"""A new layer as a sequence of members, and its tar stream."""

import os
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from imgbuild.oci.merge import Node
from imgbuild.oci.tar import HARD_LINK, KINDS, RECORD, XATTR, Entry

# An entry, whose path is relative to the root, and its content. A directory comes before what it holds.
Member = tuple[Entry, Iterable[bytes]]
TAR_TYPES = {kind: flag for flag, kind in KINDS.items()} | {stat.S_IFREG: tarfile.REGTYPE}


def members_of(
    nodes: Iterable[tuple[str, Node[Any]]], chunks: Callable[[Node[Any]], Iterable[bytes]], *, hard_links: bool = True
) -> Iterator[Member]:
    """Yield these nodes of an image, each under the given absolute path. `chunks` reads a file."""
    first_names: dict[Node[Any], bytes] = {}
    for path, node in nodes:
        entry = node.entry._replace(path=os.fsencode(path[1:]))
        if entry.kind != stat.S_IFREG:
            yield entry, ()
        elif hard_links and (first := first_names.setdefault(node, entry.path)) != entry.path:
            yield entry._replace(kind=HARD_LINK, target=first, size=0), ()
        else:
            yield entry, chunks(node)


class TarStream:
    """The same members always give the same bytes, so a cached layer need not keep its tar file."""

    def __init__(self, members: Iterable[Member]) -> None:
        self._chunks = _chunks(members)
        self._rest = memoryview(b"")

    def read(self, size: int, /) -> bytes:
        pieces = []
        while size:
            if not self._rest:
                if (chunk := next(self._chunks, None)) is None:
                    break
                self._rest = memoryview(chunk)
            pieces.append(piece := self._rest[:size])
            self._rest, size = self._rest[size:], size - len(piece)
        return b"".join(pieces)


def _chunks(members: Iterable[Member]) -> Iterator[bytes]:
    for entry, content in members:
        info = tarfile.TarInfo(_text(entry.path))
        info.type, info.mode, info.size, info.mtime = TAR_TYPES[entry.kind], entry.mode, entry.size, entry.mtime
        info.uid, info.gid, info.linkname = entry.uid, entry.gid, _text(entry.target)
        info.devmajor, info.devminor = entry.device
        info.pax_headers = {_text(XATTR + name): _text(value) for name, value in entry.xattrs}
        yield info.tobuf(tarfile.PAX_FORMAT, "utf-8")
        yield from content
        yield bytes(-entry.size % RECORD)
    yield bytes(2 * RECORD)


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")
