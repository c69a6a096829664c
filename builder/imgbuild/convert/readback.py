"""Reads a squashfs, alone or inside a SIF. squashfs.py and sif.py describe the layouts."""

from __future__ import annotations

import contextlib
import functools
import lzma
import os
import stat
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import lz4.block
import lzallright
import zstandard

from imgbuild.convert import sif
from imgbuild.convert import squashfs as sq
from imgbuild.convert.pack import UNCOMPRESSED
from imgbuild.errors import Error
from imgbuild.oci.files import Files
from imgbuild.oci.merge import Node
from imgbuild.oci.tar import Entry

MAX_BLOCK = 1 << 20
MAX_OBJECT = 16 << 20
MAX_TARGET = 4096
MAX_XATTRS = 1000
XATTR_ELSEWHERE = 0x100  # The value is a reference to one that several files share.
WORD = struct.Struct("<I")
COMPRESSORS: dict[int, tuple[str, Callable[[bytes], bytes]]] = {
    1: ("gzip", lambda data: zlib.decompressobj().decompress(data, MAX_BLOCK)),
    2: ("lzma", lambda data: lzma.LZMADecompressor().decompress(data, MAX_BLOCK)),
    3: ("lzo", lambda data: bytes(lzallright.LZOCompressor.decompress(data))),
    4: ("xz", lambda data: lzma.LZMADecompressor().decompress(data, MAX_BLOCK)),
    5: ("lz4", lambda data: lz4.block.decompress(data, MAX_BLOCK)),
    6: ("zstd", lambda data: zstandard.ZstdDecompressor().stream_reader(data).read(MAX_BLOCK)),
}
DAMAGE = (
    *(struct.error, zlib.error, lzma.LZMAError, zstandard.ZstdError, lz4.block.LZ4BlockError, lzallright.LZOError),
    *(EOFError, OverflowError, ValueError),
)
KINDS = {number: kind for kind, number in sq.TYPES.items()}


class Unreadable(Error):
    """The file may be intact, but is encrypted or holds another filesystem."""


@contextlib.contextmanager
def open_converted(path: Path) -> Iterator[Squashfs]:
    try:
        with path.open("rb") as file:
            yield Squashfs(file)
    except DAMAGE as error:
        raise Error(f"{path} is truncated or damaged: {error}") from error


def _sif_objects(file: BinaryIO) -> Iterator[tuple[int, str, int, int, bytes]]:
    """Yield each SIF object's kind, name, start, size and extra bytes."""
    *_, slots, start, _, _, _ = sif.HEADER.unpack(os.pread(file.fileno(), sif.HEADER.size, 0))
    for slot in range(slots):
        found = sif.DESCRIPTOR.unpack(os.pread(file.fileno(), sif.DESCRIPTOR.size, start + slot * sif.DESCRIPTOR.size))
        kind, used, _, _, _, position, size, *_, name, extra = found
        if used:
            yield kind, os.fsdecode(name.rstrip(b"\0")), position, size, extra


class Squashfs(Files):
    """A node's content is the reference to its inode. Directories are listed when they are first entered."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.offset = file, 0
        self.is_sif = os.pread(file.fileno(), len(sq.MAGIC), 0) != sq.MAGIC
        if self.is_sif:
            system = struct.pack("<ii", sif.SQUASHFS, sif.PRIMARY_SYSTEM)
            objects = _sif_objects(file)
            starts = [at for kind, _, at, _, extra in objects if kind == sif.PARTITION and extra.startswith(system)]
            if not starts:
                raise Unreadable(f"{file.name} holds no plain squashfs")
            self.offset = starts[0]
        fields = sq.SUPERBLOCK.unpack(self._read_at(0, sq.SUPERBLOCK.size))
        self.created, self._block_size, compressor = fields[2], fields[3], fields[5]
        *_, root, used, self._ids_at, self._xattrs_at, self._inodes_at, self._listings_at, self._fragments_at, _ = (
            fields
        )
        self._read_at(used - 1, 1)  # Fails if the file is truncated.
        if not 4096 <= self._block_size <= MAX_BLOCK or compressor not in COMPRESSORS:
            raise ValueError("its superblock is not valid")
        self.compression, self._decompress = COMPRESSORS[compressor]
        self.metadata_block = functools.lru_cache(256)(self._metadata_block)
        self._fragment = functools.lru_cache(32)(self._data)
        self._listed: set[int] = set()
        self._id = functools.cache(self._read_id)
        self._linked: dict[int, Node[int]] = {}
        super().__init__(self._node(root))

    def sif_object(self, name: str) -> bytes | None:
        for _, found, start, size, _ in _sif_objects(self._file) if self.is_sif else ():
            if found == name:
                return os.pread(self._file.fileno(), min(size, MAX_OBJECT), start)
        return None

    def _node(self, reference: int) -> Node[int]:
        if reference in self._linked:
            return self._linked[reference]
        (kind, mode, uid, gid, mtime, _), inode = self._inode(reference)
        plain, is_long = KINDS.get(kind, KINDS.get(kind - sq.EXTENDED, stat.S_IFSOCK)), kind > sq.EXTENDED
        size, target, device, links, xattrs = 0, b"", 0, 1, sq.NONE_32
        if plain == stat.S_IFREG and is_long:
            _, size, _, links, _, _, xattrs = inode.unpack(sq.LONG_FILE)
        elif plain == stat.S_IFREG:
            size = inode.unpack(sq.FILE)[3]
        elif plain == stat.S_IFDIR and is_long:
            xattrs = inode.unpack(sq.LONG_DIRECTORY)[-1]
        elif plain == stat.S_IFLNK:
            target = inode.take(min(inode.unpack(struct.Struct("<II"))[1], MAX_TARGET))
        elif plain in (stat.S_IFCHR, stat.S_IFBLK):
            device = inode.unpack(struct.Struct("<II"))[1]
        owner, numbers = (self._id(uid), self._id(gid)), (device >> 8 & 0xFFF, device & 0xFF | device >> 12 & 0xFFF00)
        node = Node(
            Entry(b"", plain, mode & 0o7777, *owner, mtime, size, target, numbers, self._xattrs(xattrs)), reference
        )
        return self._linked.setdefault(reference, node) if links > 1 else node

    def children(self, directory: Node[Any]) -> dict[bytes, Node[Any]]:
        if directory.children is None or directory.content is None:
            return directory.children or {}
        if directory.content in self._listed:
            raise ValueError("a directory lies in itself")
        self._listed.add(directory.content)
        (kind, *_), inode = self._inode(directory.content)
        if kind == sq.TYPES[stat.S_IFDIR]:
            block, _, size, offset, _ = inode.unpack(sq.DIRECTORY)
        else:
            _, size, block, _, _, offset, _ = inode.unpack(sq.LONG_DIRECTORY)
        listing = _Cursor(self, self._listings_at + block, offset)
        while listing.taken < size - sq.DOTS_SIZE:
            more, inodes, _ = listing.unpack(sq.LISTING_HEADER)
            for _ in range(more + 1):
                place, _, _, length = listing.unpack(sq.LISTING_ENTRY)
                directory.children[listing.take(length + 1)] = self._node(inodes << 16 | place)
        directory.content = None
        return directory.children

    def chunks(self, file: Node[Any]) -> Iterator[bytes]:
        assert file.content is not None
        (kind, *_), inode = self._inode(file.content)
        start, fragment, offset, size = self._file_layout(kind, inode)
        for _ in range(size // self._block_size if fragment != sq.NONE_32 else -(-size // self._block_size)):
            [word] = inode.unpack(struct.Struct("<I"))
            yield (self._data(start, word) if word else bytes(self._block_size))[:size]
            start, size = start + (word & ~UNCOMPRESSED), size - self._block_size
        if fragment != sq.NONE_32:
            yield self._fragment(*self._row(self._fragments_at, fragment, sq.FRAGMENT)[:2])[offset : offset + size]

    def _row(self, table_at: int, number: int, layout: struct.Struct) -> tuple[Any, ...]:
        """Read from a table, which starts with the positions of its metadata blocks."""
        block, place = divmod(number * layout.size, sq.METADATA_BLOCK)
        [start] = struct.unpack("<Q", self._read_at(table_at + 8 * block, 8))
        return _Cursor(self, start, place).unpack(layout)

    def _read_id(self, number: int) -> int:
        return int(self._row(self._ids_at, number, WORD)[0])

    def _xattrs(self, number: int) -> tuple[tuple[bytes, bytes], ...]:
        if number == sq.NONE_32 or self._xattrs_at == sq.NONE_64:
            return ()
        [start] = struct.unpack("<Q", self._read_at(self._xattrs_at, 8))
        reference, count, _ = self._row(self._xattrs_at + 16, number, sq.XATTR_SET)

        def value(cursor: _Cursor) -> bytes:
            return cursor.take(min(cursor.unpack(WORD)[0], MAX_BLOCK))

        pairs, cursor = [], _Cursor(self, start + (reference >> 16), reference & 0xFFFF)
        for _ in range(min(count, MAX_XATTRS)):
            kind, length = cursor.unpack(struct.Struct("<HH"))
            name, data = sq.XATTR_PREFIXES[(kind & 0xFF) % 3] + cursor.take(length), value(cursor)
            if kind & XATTR_ELSEWHERE:
                [reference] = struct.unpack("<Q", data)
                data = value(_Cursor(self, start + (reference >> 16), reference & 0xFFFF))
            pairs.append((name, data))
        return tuple(pairs)

    def _file_layout(self, kind: int, inode: _Cursor) -> tuple[int, ...]:
        """Return a file's start, fragment number, offset in the fragment, and size."""
        if kind == sq.TYPES[stat.S_IFREG]:
            return inode.unpack(sq.FILE)
        start, size, _, _, fragment, offset, _ = inode.unpack(sq.LONG_FILE)
        return start, fragment, offset, size

    def _inode(self, reference: int) -> tuple[tuple[int, ...], _Cursor]:
        """Return an inode's header, and a cursor for the rest of it."""
        inode = _Cursor(self, self._inodes_at + (reference >> 16), reference & 0xFFFF)
        return inode.unpack(sq.INODE), inode

    def _data(self, start: int, word: int) -> bytes:
        stored = self._read_at(start, word & (UNCOMPRESSED - 1))
        return stored if word & UNCOMPRESSED else self._decompress(stored)

    def _metadata_block(self, start: int) -> tuple[bytes, int]:
        """Return the block's content, and where the next one starts."""
        [word] = struct.unpack("<H", self._read_at(start, 2))
        stored = self._read_at(start + 2, word & ~sq.METADATA_UNCOMPRESSED)
        return stored if word & sq.METADATA_UNCOMPRESSED else self._decompress(stored), start + 2 + len(stored)

    def _read_at(self, start: int, size: int) -> bytes:
        if self.offset + start < 0 or len(data := os.pread(self._file.fileno(), size, self.offset + start)) < size:
            raise EOFError("it ends too early")
        return data


class _Cursor:
    """Reads on from a position in a metadata table."""

    def __init__(self, filesystem: Squashfs, block: int, offset: int) -> None:
        self._filesystem, self._next, self._buffer, self._used = filesystem, block, b"", offset
        self.taken = 0

    def take(self, size: int) -> bytes:
        while len(self._buffer) < self._used + size:
            data, self._next = self._filesystem.metadata_block(self._next)
            done = min(self._used, len(self._buffer))
            self._buffer, self._used = self._buffer[done:] + data, self._used - done
        self._used += size
        self.taken += size
        return self._buffer[self._used - size : self._used]

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size))
