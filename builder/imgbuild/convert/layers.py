"""The cache of compressed layers. Each is one file, named by the digest of the layer's tar stream:

blocks     squashfs data and fragment blocks, as `Packer` wrote them
index      the runs, the tar entries and their places, marshalled and deflated
trailer    where the index starts, the CRC-32 of all before the trailer, and MAGIC
"""

import contextlib
import errno
import functools
import marshal
import os
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from isal import isal_zlib

from imgbuild.convert.codec import BLOCK, Codec
from imgbuild.convert.pack import UNCOMPRESSED, Packer, Place, Run
from imgbuild.errors import Error
from imgbuild.oci.image import Layer, Readable
from imgbuild.oci.layer import read_layer, read_new_layer
from imgbuild.oci.members import Member, TarStream
from imgbuild.oci.tar import Entry
from imgbuild.progress import Progress
from imgbuild.system import atomic, cache, threads

MAGIC = b"imgbuild layer 2"
TRAILER = struct.Struct("<QI16s")
MARSHAL_VERSION = 4
CHECKSUM_BUFFER = 1 << 18
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

Visit = Callable[[Entry, Readable | None], None]
# Files whose checksum has been right. A build checks its layers, and its conversion need not check them again.
_checked: set[tuple[Path, int, int]] = set()


@dataclass(frozen=True, eq=False)
class Packed:
    """A compressed layer. Its file stays open, so another process may prune the cache at any time."""

    diff_id: str
    codec: Codec
    file: BinaryIO
    runs: list[Run]
    entries: list[Entry]
    places: list[Place | None]  # one for each entry

    def read_block(self, start: int, word: int) -> bytes:
        stored = os.pread(self.file.fileno(), word & ~UNCOMPRESSED, start)
        return bytes(BLOCK) if not word else stored if word & UNCOMPRESSED else self.codec.decompress(stored)

    def chunks(self, place: Place, size: int) -> Iterator[bytes]:
        """Yield a file's content."""
        (start, words, _), offset = self.runs[place[0]], place[1]
        if size < BLOCK:
            yield _fragment(self, start, words[0])[offset : offset + size]
            return
        for word in words:
            yield self.read_block(start, word)[:size]
            start, size = start + (word & ~UNCOMPRESSED), size - BLOCK

    def members(self) -> Iterator[Member]:
        for entry, place in zip(self.entries, self.places, strict=True):
            yield entry, self.chunks(place, entry.size) if place else ()


_fragment = functools.lru_cache(64)(Packed.read_block)


def open_packed(diff_id: str, codec: Codec, stack: contextlib.ExitStack) -> Callable[[], Packed] | None:
    """Open a cached layer, and return a function that reads its index. None if it is missing or damaged."""
    path = _path(diff_id, codec)
    with contextlib.suppress(OSError):
        file = stack.enter_context(path.open("rb"))
        if cache.is_ours(file) and (index := _checked_index(path, file)):
            cache.mark_used(path)
            return functools.partial(_load, diff_id, codec, file, index)
    return None


def pack_layers(
    layers: Sequence[Layer], codec: Codec, fallback: Path, stack: contextlib.ExitStack, progress: Progress
) -> tuple[dict[str, Packed], int]:
    """Return the layers by diff ID, and how many were not cached. `fallback` is used if the cache is full."""
    distinct: dict[str, Layer] = {}
    for layer in layers:
        distinct.setdefault(layer.diff_id, layer)
    with threads.pool() as pool:
        loaders = list(pool.map(lambda diff_id: open_packed(diff_id, codec, stack), distinct))
    packs = {diff_id: load() for diff_id, load in zip(distinct, loaders, strict=True) if load}
    if new := [layer for diff_id, layer in distinct.items() if diff_id not in packs]:
        sizes = [layer.size or 0 for layer in new]
        title = f"Compressing {len(new)} of {len(layers)} layers"
        with progress.task(title, sum(sizes) if all(sizes) else None) as task:
            for layer in new:
                if not (packed := _compress_into_cache(layer, codec, task.advance)):
                    progress.warn(f"the disk of the cache {cache.root()} is full, so a layer is not kept for next time")
                    fallback.mkdir(parents=True, exist_ok=True)
                    with tempfile.TemporaryFile(dir=fallback) as file:
                        packed = _compress(functools.partial(_read, layer, task.advance), codec, file)
                stack.enter_context(packed.file)
                packs[layer.diff_id] = packed
    return packs, len(new)


def pack_new_layer(members: Iterable[Member], codec: Codec) -> Packed:
    """Make a layer, and compress it straight into the cache. The caller closes its file."""
    with cache.scratch() as scratch:
        with open(os.open(scratch / "layer", os.O_CREAT | os.O_RDWR, 0o600), "w+b") as file:  # noqa: PTH123
            packed = _compress(functools.partial(read_new_layer, TarStream(members)), codec, file)
        (scratch / "layer").replace(cache.directory("layers") / _path(packed.diff_id, codec).name)
    return packed


def _path(diff_id: str, codec: Codec) -> Path:
    return cache.root() / "layers" / f"{diff_id.removeprefix('sha256:')}.{codec.name}"


def _checked_index(path: Path, file: BinaryIO) -> bytes | None:
    """Return the index, or None if the file is damaged or of another format."""
    end = file.seek(-TRAILER.size, os.SEEK_END)
    start, checksum, magic = TRAILER.unpack(file.read())
    identity = path, os.fstat(file.fileno()).st_ino, checksum
    if magic != MAGIC or start >= end or not (identity in _checked or _checksum(file, start, end) == checksum):
        return None
    _checked.add(identity)
    return os.pread(file.fileno(), end - start, start)


def _checksum(file: BinaryIO, index_start: int, end: int) -> int:
    checksum = index_start & 0xFFFFFFFF  # So that it covers that field of the trailer too.
    for position in range(0, end, CHECKSUM_BUFFER):
        checksum = isal_zlib.crc32(os.pread(file.fileno(), min(CHECKSUM_BUFFER, end - position), position), checksum)
    return checksum


def _load(diff_id: str, codec: Codec, file: BinaryIO, index: bytes) -> Packed:
    runs, columns, places = marshal.loads(isal_zlib.decompress(index))
    entries = list(map(Entry._make, zip(*columns, strict=True)))
    return Packed(diff_id, codec, file, list(map(Run._make, runs)), entries, places)


def _compress_into_cache(layer: Layer, codec: Codec, advance: Callable[[int], None]) -> Packed | None:
    """Return None if the disk is full. A layer with a wrong digest never enters the cache."""
    try:
        with atomic.replace(cache.directory("layers") / _path(layer.diff_id, codec).name, 0o600) as file:
            return _compress(functools.partial(_read, layer, advance), codec, file)
    except Error as error:
        if getattr(error.__cause__, "errno", None) not in DISK_FULL:
            raise
    return None


def _read(layer: Layer, advance: Callable[[int], None], visit: Visit) -> str:
    read_layer(layer, visit, advance)
    return layer.diff_id


def _compress(read: Callable[[Visit], str], codec: Codec, file: BinaryIO) -> Packed:
    """`read` visits a layer's entries, and returns its diff ID."""
    entries: list[Entry] = []
    places: list[Place | None] = []
    with Packer(file, codec) as packer:

        def add(entry: Entry, content: Readable | None) -> None:
            entries.append(entry)
            places.append(None if content is None else packer.add(content, entry.size))

        diff_id = read(add)
        runs = packer.finish()
    start = file.tell()
    index = [tuple(run) for run in runs], list(zip(*entries, strict=True)), places
    file.write(isal_zlib.compress(marshal.dumps(index, MARSHAL_VERSION)))
    file.flush()
    file.write(TRAILER.pack(start, _checksum(file, start, file.tell()), MAGIC))
    file.flush()
    return Packed(diff_id, codec, os.fdopen(os.dup(file.fileno()), "rb"), runs, entries, places)
