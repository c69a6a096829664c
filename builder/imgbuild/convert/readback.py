"""Reading single files from a squashfs, alone or inside a SIF. squashfs.py and sif.py describe the layouts."""

from __future__ import annotations

import contextlib
import lzma
import os
import stat
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import zstandard

from imgbuild.convert import sif
from imgbuild.convert import squashfs as sq
from imgbuild.convert.pack import UNCOMPRESSED
from imgbuild.errors import Error

MAX_BLOCK = 1 << 20
MAX_FILE = 16 << 20
DECOMPRESSORS: dict[int, Callable[[bytes], bytes]] = {
    1: lambda data: zlib.decompressobj().decompress(data, MAX_BLOCK),
    4: lambda data: lzma.LZMADecompressor().decompress(data, MAX_BLOCK),
    6: lambda data: zstandard.ZstdDecompressor().stream_reader(data).read(MAX_BLOCK),
}
OTHER_COMPRESSORS = {2: "lzma", 3: "lzo", 5: "lz4"}
DAMAGE = (struct.error, zlib.error, lzma.LZMAError, zstandard.ZstdError, EOFError, OverflowError, ValueError)
FOLDER_TYPE, FILE_TYPE = sq.TYPES[stat.S_IFDIR], sq.TYPES[stat.S_IFREG]


class Unreadable(Error):
    """The file may be sound, but has a compression or encryption that is not read here."""


@contextlib.contextmanager
def open_converted(path: Path) -> Iterator[Squashfs]:
    try:
        with path.open("rb") as file:
            yield Squashfs(file, 0 if file.read(len(sq.MAGIC)) == sq.MAGIC else _partition(file))
    except DAMAGE as error:
        raise Error(f"{path} is truncated or damaged: {error}") from error


def _partition(file: BinaryIO) -> int:
    *_, slots, start, _, _, _ = sif.HEADER.unpack(os.pread(file.fileno(), sif.HEADER.size, 0))
    for slot in range(slots):
        found = sif.DESCRIPTOR.unpack(os.pread(file.fileno(), sif.DESCRIPTOR.size, start + slot * sif.DESCRIPTOR.size))
        kind, used, _, _, _, position, *_, extra = found
        if used and kind == sif.PARTITION and struct.unpack_from("<ii", extra) == (sif.SQUASHFS, sif.PRIMARY_SYSTEM):
            return int(position)
    raise Unreadable("it holds no plain squashfs")


class Squashfs:
    """Symbolic links are not followed."""

    def __init__(self, file: BinaryIO, base: int) -> None:
        self._file, self._base = file, base
        fields = sq.SUPERBLOCK.unpack(self._bytes(0, sq.SUPERBLOCK.size))
        _, _, _, self._block, _, compressor, *_, self._root, used, _, _, self._inodes, self._listings = fields[:-2]
        self._fragments = fields[-2]
        self._bytes(used - 1, 1)
        if not 4096 <= self._block <= MAX_BLOCK:
            raise ValueError("its superblock is not valid")
        if compressor not in DECOMPRESSORS:
            raise Unreadable(f"it is compressed with {OTHER_COMPRESSORS.get(compressor, 'an unknown method')}")
        self._decompress = DECOMPRESSORS[compressor]

    def names(self, path: str) -> list[str]:
        """What a folder holds; nothing if there is no such folder."""
        return [os.fsdecode(name) for name in self._children(self._find(path))]

    def read(self, path: str) -> bytes | None:
        if (reference := self._find(path)) is None:
            return None
        kind, inode = self._inode(reference)
        if kind == FILE_TYPE:
            start, fragment, offset, size = inode.unpack(sq.FILE)
        elif kind == FILE_TYPE + sq.EXTENDED:
            start, size, _, _, fragment, offset, _ = inode.unpack(sq.LONG_FILE)
        else:
            return None
        if size > MAX_FILE:
            raise Error(f"{path} is over the limit of {MAX_FILE >> 20} MiB")
        data = b""
        blocks = size // self._block if fragment != sq.NONE_32 else -(-size // self._block)
        for word in inode.unpack(struct.Struct(f"<{blocks}I")):
            data += self._data(start, word) if word else bytes(self._block)
            start += word & ~UNCOMPRESSED
        if fragment != sq.NONE_32:
            block, place = divmod(fragment * sq.FRAGMENT.size, sq.METADATA_BLOCK)
            [table] = struct.unpack("<Q", self._bytes(self._fragments + 8 * block, 8))
            data += self._data(*_Metadata(self, table, place).unpack(sq.FRAGMENT)[:2])[offset:]
        return data[:size]

    def _find(self, path: str) -> int | None:
        reference: int | None = self._root
        for name in filter(None, os.fsencode(path).split(b"/")):
            reference = self._children(reference).get(name)
        return reference

    def _children(self, reference: int | None) -> dict[bytes, int]:
        if reference is None:
            return {}
        kind, inode = self._inode(reference)
        if kind == FOLDER_TYPE:
            block, _, size, offset, _ = inode.unpack(sq.FOLDER)
        elif kind == FOLDER_TYPE + sq.EXTENDED:
            _, size, block, _, _, offset, _ = inode.unpack(sq.LONG_FOLDER)
        else:
            return {}
        listing, children = _Metadata(self, self._listings + block, offset), {}
        while listing.taken < size - 3:
            more, inodes, _ = listing.unpack(sq.RUN)
            for _ in range(more + 1):
                place, _, _, length = listing.unpack(sq.NAME)
                children[listing.take(length + 1)] = inodes << 16 | place
        return children

    def _inode(self, reference: int) -> tuple[int, _Metadata]:
        inode = _Metadata(self, self._inodes + (reference >> 16), reference & 0xFFFF)
        return inode.unpack(sq.INODE)[0], inode

    def _data(self, start: int, word: int) -> bytes:
        stored = self._bytes(start, word & (UNCOMPRESSED - 1))
        return stored if word & UNCOMPRESSED else self._decompress(stored)

    def metadata_block(self, start: int) -> tuple[bytes, int]:
        """Its content, and where the next one starts."""
        [word] = struct.unpack("<H", self._bytes(start, 2))
        stored = self._bytes(start + 2, word & ~sq.METADATA_UNCOMPRESSED)
        return stored if word & sq.METADATA_UNCOMPRESSED else self._decompress(stored), start + 2 + len(stored)

    def _bytes(self, start: int, size: int) -> bytes:
        if self._base + start < 0 or len(data := os.pread(self._file.fileno(), size, self._base + start)) < size:
            raise EOFError("it ends too early")
        return data


class _Metadata:
    def __init__(self, filesystem: Squashfs, block: int, offset: int) -> None:
        self._filesystem, self._next, self._buffer = filesystem, block, b""
        self.taken = -offset
        self.take(offset)

    def take(self, size: int) -> bytes:
        while len(self._buffer) < size:
            data, self._next = self._filesystem.metadata_block(self._next)
            self._buffer += data
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        self.taken += size
        return data

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size))
