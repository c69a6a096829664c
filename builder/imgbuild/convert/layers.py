"""The cache of compressed layers. Each is one file, named by the digest of the layer's tar stream:

blocks     squashfs data and fragment blocks, as `Packer` wrote them
index      the runs, the listing, and its files' places and digests, marshalled and deflated
trailer    where the index starts, the CRC-32 of the blocks and that of the index, and MAGIC
"""

import contextlib
import functools
import marshal
import os
import struct
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from isal import isal_zlib

from imgbuild.convert.codec import BLOCK, DAMAGE, Codec
from imgbuild.convert.pack import UNCOMPRESSED, Digests, Packer, Place, Run, chained, digest_of
from imgbuild.errors import Error, afresh_if_stale
from imgbuild.oci.image import Layer, Readable
from imgbuild.oci.layer import read_layer, read_new_layer
from imgbuild.oci.listing import Listing, Span
from imgbuild.oci.members import Member, TarStream
from imgbuild.oci.tar import Entry
from imgbuild.progress import Progress
from imgbuild.system import atomic, cache, limits, places, threads

MAGIC = b"imgbuild layer 5"
TRAILER = struct.Struct("<QII16s")
MARSHAL_VERSION = 4
CHECKSUM_BUFFER = 1 << 18
ALWAYS_CHECKED = 32 << 20  # A larger layer's blocks are read only where they are needed.
NO_PLACE = -1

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
    listing: Listing
    places: Sequence[Place]  # one for each entry
    digests: Digests
    is_checked: bool = True  # Otherwise each file is checked as it is read.

    def digest(self, place: Place) -> bytes:
        return self.digests.at(place)

    def content(self, row: int) -> "tuple[Packed, Place] | None":
        return None if (place := self.places[row]) == NO_PLACE else (self, place)

    def read_block(self, start: int, word: int) -> bytes:
        return self._decompressed(os.pread(self.file.fileno(), word & ~UNCOMPRESSED, start), word)

    def _decompressed(self, stored: bytes, word: int) -> bytes:
        try:
            return bytes(BLOCK) if not word else stored if word & UNCOMPRESSED else self.codec.decompress(stored)
        except DAMAGE:
            raise self._damaged() from None

    def _damaged(self) -> Error:
        _path(self.diff_id, self.codec).unlink(missing_ok=True)
        return Error(f"a layer in the cache {cache.root()} was damaged, and has been removed", advice="Try again.")

    def chunks(self, place: Place, size: int) -> Iterator[bytes]:
        """Yield a file's content."""
        (start, words, _), offset, digest = self.runs[place // BLOCK], place % BLOCK, b""
        if size < BLOCK:
            data = _fragment(self, start, words[0])[offset : offset + size] if size else b""
            if size and not self.is_checked and digest_of(data) != self.digest(place):
                raise self._damaged()
            yield data
            return
        for number, word in enumerate(words, 1):
            stored = os.pread(self.file.fileno(), word & ~UNCOMPRESSED, start)
            if not self.is_checked:
                digest = chained(digest, word, digest_of(stored))
                if number == len(words) and digest != self.digest(place):
                    raise self._damaged()
            yield self._decompressed(stored, word)[:size]
            start, size = start + len(stored), size - BLOCK

    def members(self) -> Iterator[Member]:
        for entry, place in zip(self.listing, self.places, strict=True):
            yield entry, () if place == NO_PLACE else self.chunks(place, entry.size)


_fragment = functools.lru_cache(64)(Packed.read_block)


def open_packed(
    diff_id: str, codec: Codec, stack: contextlib.ExitStack, *, thorough: bool = True
) -> Callable[[], Packed] | None:
    """Open a cached layer, and return a function that reads its index. None if it is missing or damaged.

    Unless `thorough`, damage to a large layer's blocks is found only by `chunks`.
    """
    path = _path(diff_id, codec)
    with contextlib.suppress(OSError):
        file = stack.enter_context(path.open("rb"))
        thorough = thorough or os.fstat(file.fileno()).st_size < ALWAYS_CHECKED
        if cache.is_ours(file) and (index := _checked_index(path, file, thorough=thorough)):
            cache.mark_used(path)
            return functools.partial(_load, diff_id, codec, file, index, is_checked=thorough)
    return None


def pack_layers(
    layers: Sequence[Layer],
    codec: Codec,
    fallback: Path,
    stack: contextlib.ExitStack,
    progress: Progress,
    *,
    thorough: bool = True,
) -> tuple[dict[str, Packed], int]:
    """Return the layers by diff ID, and how many were not cached. `fallback` is used if the cache is full."""
    distinct: dict[str, Layer] = {}
    for layer in layers:
        distinct.setdefault(layer.diff_id, layer)
    with threads.pool() as pool:
        loaders = list(pool.map(lambda diff_id: open_packed(diff_id, codec, stack, thorough=thorough), distinct))
    packs = {diff_id: load() for diff_id, load in zip(distinct, loaders, strict=True) if load}
    if new := [layer for diff_id, layer in distinct.items() if diff_id not in packs]:
        sizes = [layer.size or 0 for layer in new]
        title = f"Compressing {len(new)} of {len(layers)} layers"
        with progress.task(title, sum(sizes) if all(sizes) else None) as task, threads.pool() as pool:
            at_once = _layers_at_once(new)
            packing = _Packing(codec, pool, sharing=at_once)

            def pack(layer: Layer) -> Packed:
                read = functools.partial(_read, layer, task.advance)
                if not (packed := afresh_if_stale(lambda: packing.into_cache(layer.diff_id, read))):
                    advice = "so a layer is not kept for next time. IMGBUILD_CACHE moves the cache."
                    progress.warn(f"the disk of the cache {cache.root()} is full, {advice}")
                    packed = packing.into_temporary_file(fallback, read)
                stack.enter_context(packed.file)
                return packed

            ordered = sorted(new, key=lambda layer: -(layer.size or 0)) if at_once > 1 else new
            packs |= {packed.diff_id: packed for packed in threads.each(pack, ordered, at_once=at_once)}
    return packs, len(new)


def _layers_at_once(layers: Sequence[Layer]) -> int:
    """Local layers take turns: an engine exports one together with those above it, and an archive has one stream."""
    return min(limits.connections(), len(layers)) if any(layer.home for layer in layers) else 1


def pack_new_layer(members: Iterable[Member], codec: Codec) -> Packed:
    """Make a layer, and compress it straight into the cache. The caller closes its file."""
    with cache.scratch() as scratch, threads.pool() as pool:
        with open(os.open(scratch / "layer", os.O_CREAT | os.O_RDWR, 0o600), "w+b") as file:  # noqa: PTH123
            packed = _Packing(codec, pool).compress(functools.partial(read_new_layer, TarStream(members)), file)
        (scratch / "layer").replace(cache.directory("layers") / _path(packed.diff_id, codec).name)
    return packed


def _path(diff_id: str, codec: Codec) -> Path:
    return cache.root() / "layers" / f"{diff_id.removeprefix('sha256:')}.{codec.name}"


def _checked_index(path: Path, file: BinaryIO, *, thorough: bool) -> bytes | None:
    """Return the index, or None if the file is damaged or of another format."""
    end = file.seek(-TRAILER.size, os.SEEK_END)
    start, of_blocks, of_index, magic = TRAILER.unpack(file.read())
    if magic != MAGIC or start >= end or _checksum(file, start, end) != of_index:
        return None
    if thorough and (identity := (path, os.fstat(file.fileno()).st_ino, of_blocks)) not in _checked:
        if _checksum(file, 0, start) != of_blocks:
            return None
        _checked.add(identity)
    return os.pread(file.fileno(), end - start, start)


def _checksum(file: BinaryIO, start: int, end: int) -> int:
    checksum = 0
    for position in range(start, end, CHECKSUM_BUFFER):
        checksum = isal_zlib.crc32(os.pread(file.fileno(), min(CHECKSUM_BUFFER, end - position), position), checksum)
    return checksum


def _load(diff_id: str, codec: Codec, file: BinaryIO, index: bytes, *, is_checked: bool) -> Packed:
    runs, rows, paths, unusual, spans, starts, digested, digests = marshal.loads(isal_zlib.decompress(index))
    listing = Listing(rows, paths, {row: Entry._make(fields) for row, fields in unusual})
    listing.spans = {span[0] - 1: Span._make(span) for span in spans}
    known = Digests(array("q", digested), digests)
    return Packed(diff_id, codec, file, list(map(Run._make, runs)), listing, array("q", starts), known, is_checked)


def _read(layer: Layer, advance: Callable[[int], None], visit: Visit) -> str:
    read_layer(layer, visit, advance)
    return layer.diff_id


@dataclass(frozen=True)
class _Packing:
    """In its methods, `read` visits a layer's entries, and returns its diff ID."""

    codec: Codec
    pool: Executor
    sharing: int = 1

    def into_cache(self, diff_id: str, read: Callable[[Visit], str]) -> Packed | None:
        """Return None if the disk is full. A layer with a wrong digest never enters the cache."""
        try:
            with atomic.replace(
                cache.directory("layers") / _path(diff_id, self.codec).name, 0o600, durable=False
            ) as file:
                return self.compress(read, file)
        except Error as error:
            if getattr(error.__cause__, "errno", None) not in places.DISK_FULL:
                raise
        return None

    def into_temporary_file(self, directory: Path, read: Callable[[Visit], str]) -> Packed:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=directory) as file:
                return self.compress(read, file)
        except OSError as error:
            advice = "Set IMGBUILD_CACHE to a directory with more room."
            raise Error(
                f"cannot write a layer to the cache, or to {directory}: {error.strerror}", advice=advice
            ) from error

    def compress(self, read: Callable[[Visit], str], file: BinaryIO) -> Packed:
        listing, starts = Listing(), array("q")
        packer = Packer(file, self.codec, self.pool, sharing=self.sharing)

        def add(entry: Entry, content: Readable | None) -> None:
            listing.append(entry)
            starts.append(NO_PLACE if content is None else packer.add(content, entry.size))

        diff_id = read(add)
        runs, digests = packer.finish(), packer.digests()
        start = file.tell()
        listing.finish()
        unusual = [(row, tuple(entry)) for row, entry in listing.unusual.items()]
        spans = list(map(tuple, listing.spans.values()))
        index = list(map(tuple, runs)), listing.rows, listing.paths, unusual, spans, starts, *digests
        file.write(stored := isal_zlib.compress(marshal.dumps(index, MARSHAL_VERSION)))
        file.write(TRAILER.pack(start, packer.checksum, isal_zlib.crc32(stored), MAGIC))
        file.flush()
        return Packed(diff_id, self.codec, os.fdopen(os.dup(file.fileno()), "rb"), runs, listing, starts, digests)
