"""The cache of compressed layers. Each is one file, named by the digest of the layer's tar stream:

blocks     squashfs data and fragment blocks, as `Packer` wrote them
index      the runs, the tar entries and their places, marshalled and deflated
trailer    where the index starts, the CRC-32 of all before the trailer, and MAGIC
"""

import contextlib
import errno
import marshal
import os
import struct
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from isal import isal_zlib

from imgbuild.convert.codec import BLOCK, Codec
from imgbuild.convert.pack import UNCOMPRESSED, Packer, Place, Run
from imgbuild.errors import Error
from imgbuild.oci.image import Layer, Readable
from imgbuild.oci.layer import read_layer
from imgbuild.oci.tar import Entry
from imgbuild.progress import Progress
from imgbuild.system import atomic, cache
from imgbuild.system.process import workers

MAGIC = b"imgbuild layer 2"
TRAILER = struct.Struct("<QI16s")
MARSHAL_VERSION = 4
CHECKSUM_BUFFER = 1 << 18
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


@dataclass(frozen=True, eq=False)
class Packed:
    """A compressed layer. Its file stays open, so another process may prune the cache at any time."""

    file: BinaryIO
    runs: list[Run]
    entries: list[Entry]
    places: list[Place | None]  # one for each entry

    def read_block(self, start: int, word: int, codec: Codec) -> bytes:
        stored = os.pread(self.file.fileno(), word & ~UNCOMPRESSED, start)
        return bytes(BLOCK) if not word else stored if word & UNCOMPRESSED else codec.decompress(stored)


def pack_layers(
    layers: Sequence[Layer], codec: Codec, fallback: Path, stack: contextlib.ExitStack, progress: Progress
) -> tuple[dict[str, Packed], int]:
    """Return the layers by diff ID, and how many were not cached. `fallback` is used if the cache is full."""
    distinct: dict[str, Layer] = {}
    for layer in layers:
        distinct.setdefault(layer.diff_id, layer)
    files = {diff_id: file for diff_id in distinct if (file := _open(_path(diff_id, codec), stack))}
    with ThreadPoolExecutor(workers()) as pool:
        indexes = dict(zip(files, pool.map(_checked_index, files.values()), strict=True))
    packs = {diff_id: _load(files[diff_id], index) for diff_id, index in indexes.items() if index}
    if new := [layer for diff_id, layer in distinct.items() if diff_id not in packs]:
        sizes = [layer.size or 0 for layer in new]
        title = f"Compressing {len(new)} of {len(layers)} layers"
        with progress.task(title, sum(sizes) if all(sizes) else None) as task:
            for layer in new:
                if not (packed := _compress_into_cache(layer, codec, task.advance)):
                    progress.warn(f"the disk of the cache {cache.root()} is full, so a layer is not kept for next time")
                    fallback.mkdir(parents=True, exist_ok=True)
                    with tempfile.TemporaryFile(dir=fallback) as file:
                        packed = _compress(layer, codec, file, task.advance)
                stack.enter_context(packed.file)
                packs[layer.diff_id] = packed
    return packs, len(new)


def _path(diff_id: str, codec: Codec) -> Path:
    return cache.root() / "layers" / f"{diff_id.removeprefix('sha256:')}.{codec.name}"


def _open(path: Path, stack: contextlib.ExitStack) -> BinaryIO | None:
    try:
        file = stack.enter_context(path.open("rb"))
    except OSError:
        return None
    if not cache.is_ours(file):
        return None
    cache.mark_used(path)
    return file


def _checked_index(file: BinaryIO) -> bytes | None:
    """Return the index, or None if the file is damaged or of another format."""
    with contextlib.suppress(OSError):
        end = file.seek(-TRAILER.size, os.SEEK_END)
        start, checksum, magic = TRAILER.unpack(file.read())
        if magic == MAGIC and start < end and _checksum(file, start, end) == checksum:
            return os.pread(file.fileno(), end - start, start)
    return None


def _checksum(file: BinaryIO, index_start: int, end: int) -> int:
    checksum = index_start & 0xFFFFFFFF  # So that it covers that field of the trailer too.
    for position in range(0, end, CHECKSUM_BUFFER):
        checksum = isal_zlib.crc32(os.pread(file.fileno(), min(CHECKSUM_BUFFER, end - position), position), checksum)
    return checksum


def _load(file: BinaryIO, index: bytes) -> Packed:
    runs, columns, places = marshal.loads(isal_zlib.decompress(index))
    return Packed(file, list(map(Run._make, runs)), list(map(Entry._make, zip(*columns, strict=True))), places)


def _compress_into_cache(layer: Layer, codec: Codec, advance: Callable[[int], None]) -> Packed | None:
    """Return None if the disk is full. A layer with a wrong digest never enters the cache."""
    try:
        with atomic.replace(cache.directory("layers") / _path(layer.diff_id, codec).name, 0o600) as file:
            return _compress(layer, codec, file, advance)
    except Error as error:
        if getattr(error.__cause__, "errno", None) not in DISK_FULL:
            raise
    return None


def _compress(layer: Layer, codec: Codec, file: BinaryIO, advance: Callable[[int], None]) -> Packed:
    entries: list[Entry] = []
    places: list[Place | None] = []
    with Packer(file, codec) as packer:

        def add(entry: Entry, content: Readable | None) -> None:
            entries.append(entry)
            places.append(None if content is None else packer.add(content, entry.size))

        read_layer(layer, add, advance)
        runs = packer.finish()
    start = file.tell()
    index = [tuple(run) for run in runs], list(zip(*entries, strict=True)), places
    file.write(isal_zlib.compress(marshal.dumps(index, MARSHAL_VERSION)))
    file.flush()
    file.write(TRAILER.pack(start, _checksum(file, start, file.tell()), MAGIC))
    file.flush()
    return Packed(os.fdopen(os.dup(file.fileno()), "rb"), runs, entries, places)
