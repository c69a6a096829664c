"""Compresses files into squashfs blocks on all cores, keeping their order.

A file of a block or more becomes a run of data blocks. Smaller files share fragment blocks.
"""

import bisect
import hashlib
import heapq
from array import array
from collections import deque
from concurrent.futures import Executor, Future
from typing import BinaryIO, NamedTuple

from isal import isal_zlib

from imgbuild.convert.codec import BLOCK, Codec
from imgbuild.oci.image import Readable
from imgbuild.oci.tar import exactly
from imgbuild.system import limits

UNCOMPRESSED = 1 << 24  # Set in a block's size word when compression gained nothing. A word of 0 is a block of zeros.
BLOCKS_PER_BATCH = 8
DIGEST_SIZE = 15  # One byte more would take Python 16 more for each file.
_ZEROS = bytes(BLOCK)

Place = int  # a run's number times BLOCK, plus the offset in it if it is a fragment block


class Run(NamedTuple):
    """Consecutive blocks: those of one large file, or one fragment block."""

    start: int
    words: tuple[int, ...]  # each block's size word
    size: int  # before compression


def digest_of(*parts: bytes) -> bytes:
    """A small file's digest is that of its bytes. A large file's is `chained` over its blocks as they are stored."""
    return hashlib.sha256(b"".join(parts)).digest()[:DIGEST_SIZE]


def chained(so_far: bytes, word: int, block_digest: bytes) -> bytes:
    return digest_of(so_far, word.to_bytes(4), block_digest)


class Digests(NamedTuple):
    """Of the files that are not empty, in the order of their places."""

    places: "array[Place]"
    data: bytes

    def at(self, place: Place) -> bytes:
        start = bisect.bisect_left(self.places, place) * DIGEST_SIZE
        return self.data[start : start + DIGEST_SIZE]


class Packer:
    """Writes blocks to a file. Identical small files are stored once."""

    def __init__(self, file: BinaryIO, codec: Codec, pool: Executor, *, sharing: int = 1) -> None:
        """`sharing` is how many packers use the pool at once."""
        self._pool = pool
        self._max_pending = max((limits.workers() + 6) // sharing, 2)
        self._file = file
        self._codec = codec
        self._position = 0
        self.checksum = 0  # The CRC-32 of all that it has written.
        self._pending: deque[Future[tuple[list[tuple[int, int, bytes]], bytes]]] = deque()
        self._batch: list[tuple[int, bytes, bool]] = []
        self._starts: dict[int, int] = {}
        self._words: list[list[int]] = []
        self._sizes: list[int] = []
        self._fragment = bytearray()
        self._fragment_run = -1
        self._place_by_digest: dict[bytes, Place] = {}
        self._large: dict[int, bytes] = {}  # The digests of runs of data blocks.

    def add(self, content: Readable, size: int) -> Place:
        if size < BLOCK:
            return self.add_small(exactly(content, size))
        run = self._new_run(size)
        for done in range(0, size, BLOCK):
            self._submit(run, exactly(content, min(BLOCK, size - done)), sparse=True)
        return run * BLOCK

    def add_small(self, data: bytes) -> Place:
        digest = digest_of(data)
        if (known := self._place_by_digest.get(digest)) is not None:
            return known
        if len(self._fragment) + len(data) > BLOCK:
            self._flush_fragment()
        if not self._fragment:
            self._fragment_run = self._new_run(0)
        place = self._place_by_digest[digest] = self._fragment_run * BLOCK + len(self._fragment)
        self._fragment += data
        return place

    def finish(self) -> list[Run]:
        self._flush_fragment()
        self._start_batch()
        while self._pending:
            self._write_next()
        return [Run(self._starts[run], tuple(words), self._sizes[run]) for run, words in enumerate(self._words)]

    def digests(self) -> Digests:
        """After `finish`."""
        self._place_by_digest.pop(digest_of(), None)
        small = ((place, digest) for digest, place in self._place_by_digest.items())
        places, data = array("q"), bytearray()
        for place, digest in heapq.merge(small, ((run * BLOCK, digest) for run, digest in self._large.items())):
            places.append(place)
            data += digest
        self._place_by_digest.clear()
        return Digests(places, bytes(data))

    def _new_run(self, size: int) -> int:
        self._words.append([])
        self._sizes.append(size)
        return len(self._words) - 1

    def _flush_fragment(self) -> None:
        if self._fragment:
            self._sizes[self._fragment_run] = len(self._fragment)
            self._submit(self._fragment_run, bytes(self._fragment), sparse=False)
            self._fragment.clear()

    def _submit(self, run: int, data: bytes, sparse: bool) -> None:
        self._batch.append((run, data, sparse))
        if len(self._batch) == BLOCKS_PER_BATCH:
            self._start_batch()
            if len(self._pending) > self._max_pending:
                self._write_next()

    def _start_batch(self) -> None:
        self._pending.append(self._pool.submit(self._compress, self._batch))
        self._batch = []

    def _compress(self, batch: list[tuple[int, bytes, bool]]) -> tuple[list[tuple[int, int, bytes]], bytes]:
        """Return each block's run, size word and digest, and the concatenated blocks. A fragment has no digest."""
        words, blocks = [], []
        for run, data, sparse in batch:
            packed = b"" if sparse and data == _ZEROS else self._codec.compress(data)
            blocks.append(min(data, packed, key=len))
            word = len(packed) if len(packed) < len(data) else len(data) | UNCOMPRESSED
            words.append((run, word, digest_of(blocks[-1]) if sparse else b""))
        return words, b"".join(blocks)

    def _write_next(self) -> None:
        words, blocks = self._pending.popleft().result()
        self._file.write(blocks)
        self.checksum = isal_zlib.crc32(blocks, self.checksum)
        for run, word, digest in words:
            self._starts.setdefault(run, self._position)
            self._words[run].append(word)
            self._position += word & ~UNCOMPRESSED
            if digest:
                self._large[run] = chained(self._large.get(run, b""), word, digest)
