"""Streams a layer entry by entry, decompressing it and checking its digests."""

import hashlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import IO, Any, cast

import zstandard
from isal import igzip, isal_zlib

from imgbuild.errors import Damaged
from imgbuild.oci import tar
from imgbuild.oci.image import Layer, Readable
from imgbuild.oci.tar import Entry
from imgbuild.system import threads

CHUNK = 1 << 20
CHUNKS_AHEAD = 3
MAX_UNPACKED = 1 << 40
MIN_ALLOWED = 16 << 30
MAX_EXPANSION = 1100  # Just above the most that gzip can do, so only a sparse file or a zstd bomb goes beyond it.
DAMAGE: tuple[Any, ...] = (EOFError, igzip.BadGzipFile, isal_zlib.error, zstandard.ZstdError, ValueError)


class _Reader:
    """A buffered stream that `hasher`, an executor with one thread, hashes in the background."""

    def __init__(self, stream: Readable, hasher: Executor | None, advance: Callable[[int], None] | None = None) -> None:
        self._stream = stream
        self._advance = advance
        self._hasher = hasher
        self._hash = hashlib.sha256()
        self._hashing: deque[Future[None]] = deque()
        self._buffer = b""
        self._used = 0

    def peek(self) -> bytes:
        if self._used == len(self._buffer):
            threads.checkpoint()
            self._buffer, self._used = self._stream.read(CHUNK), 0
            if self._advance:
                self._advance(len(self._buffer))
            if self._hasher:
                self._hashing.append(self._hasher.submit(self._hash.update, self._buffer))
                if len(self._hashing) > CHUNKS_AHEAD:
                    self._hashing.popleft().result()
        return self._buffer

    def read(self, size: int) -> bytes:
        start = self._used
        if start + size <= len(self._buffer):
            self._used += size
            return self._buffer[start : self._used]
        pieces = []
        while size and self.peek():
            piece = self._buffer[self._used : self._used + size]
            self._used += len(piece)
            size -= len(piece)
            pieces.append(piece)
        return b"".join(pieces)

    def readinto(self, buffer: memoryview) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def finish(self) -> str:
        while self.read(CHUNK):
            pass
        return f"sha256:{self._hasher.submit(self._hash.hexdigest).result()}" if self._hasher else ""


def read_layer(layer: Layer, visit: Callable[[Entry, Readable | None], None], advance: Callable[[int], None]) -> None:
    """Call `visit` with each entry and its content. The digests are checked last: trust nothing until this returns."""
    name = layer.digest or layer.diff_id
    allowed = min(MIN_ALLOWED + MAX_EXPANSION * max(layer.size, 0), MAX_UNPACKED) if layer.size else MAX_UNPACKED
    with layer.open() as stream, threads.pool(1) as hasher:
        stored = _Reader(stream, None if layer.digest in (None, layer.diff_id) else hasher, advance)
        try:
            plain = _Reader(_decompressed(stored), hasher)
            for entry, content in tar.entries(plain, allowed):
                visit(entry, content)
            diff_id = plain.finish()
        except tar.OverLimit as limit:
            raise Damaged(f"the layer {name} is over the limit of {limit}") from limit
        except DAMAGE as error:
            raise Damaged(f"the layer {name} is truncated or damaged: {error}") from error
        if (digest := stored.finish()) and digest != layer.digest:
            raise Damaged(f"the layer {name} is damaged: its bytes have the digest {digest}")
    if diff_id != layer.diff_id:
        raise Damaged(f"the layer {name} is damaged: it unpacks to the digest {diff_id}, not {layer.diff_id}")


def read_new_layer(stream: Readable, visit: Callable[[Entry, Readable | None], None]) -> str:
    """Like `read_layer`, for a tar stream that we make ourselves. Return its digest."""
    with threads.pool(1) as hasher:
        plain = _Reader(stream, hasher)
        for entry, content in tar.entries(plain, MAX_UNPACKED):
            visit(entry, content)
        return plain.finish()


def diff_id_of(stream: Readable) -> str:
    """Return the digest of a layer's uncompressed bytes."""
    with threads.pool(1) as hasher:
        return _Reader(decompressed(stream), hasher).finish()


def decompressed(stream: Readable) -> Readable:
    return _decompressed(_Reader(stream, None))


def _decompressed(stored: _Reader) -> Readable:
    magic = stored.peek()[:4]
    if magic.startswith(b"\x1f\x8b\x08"):
        return cast(Readable, igzip.IGzipFile(fileobj=stored, mode="rb"))  # type: ignore[no-untyped-call]
    if magic == b"\x28\xb5\x2f\xfd" or magic[1:] == b"\x2a\x4d\x18":  # A frame, or a skippable frame.
        return zstandard.ZstdDecompressor().stream_reader(cast(IO[bytes], stored), read_across_frames=True)
    return stored
