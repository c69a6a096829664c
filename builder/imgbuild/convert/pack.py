"""Compresses files into squashfs blocks on all cores, keeping their order.

A file of a block or more becomes a run of data blocks. Smaller files share fragment blocks.
"""

import hashlib
from collections import deque
from concurrent.futures import Executor, Future
from typing import BinaryIO, NamedTuple

from imgbuild.convert.codec import BLOCK, Codec
from imgbuild.oci.image import Readable
from imgbuild.oci.tar import exactly
from imgbuild.system import limits

UNCOMPRESSED = 1 << 24  # Set in a block's size word when compression gained nothing. A word of 0 is a block of zeros.
BLOCKS_PER_BATCH = 8
DIGEST_SIZE = 31  # One byte more would take Python 16 more for each file.
_ZEROS = bytes(BLOCK)

Place = int  # a run's number times BLOCK, plus the offset in it if it is a fragment block


class Run(NamedTuple):
    """Consecutive blocks: those of one large file, or one fragment block."""

    start: int
    words: tuple[int, ...]  # each block's size word
    size: int  # before compression


class Packer:
    """Writes blocks to a file. Identical small files are stored once."""

    def __init__(self, file: BinaryIO, codec: Codec, pool: Executor, *, sharing: int = 1) -> None:
        """`sharing` is how many packers use the pool at once."""
        self._pool = pool
        self._max_pending = max((limits.workers() + 6) // sharing, 2)
        self._file = file
        self._codec = codec
        self._position = 0
        self._pending: deque[Future[tuple[list[tuple[int, int]], bytes]]] = deque()
        self._batch: list[tuple[int, bytes, bool]] = []
        self._starts: dict[int, int] = {}
        self._words: list[list[int]] = []
        self._sizes: list[int] = []
        self._fragment = bytearray()
        self._fragment_run = -1
        self._place_by_digest: dict[bytes, Place] = {}

    def add(self, content: Readable, size: int) -> Place:
        if size < BLOCK:
            return self.add_small(exactly(content, size))
        run = self._new_run(size)
        for done in range(0, size, BLOCK):
            self._submit(run, exactly(content, min(BLOCK, size - done)), sparse=True)
        return run * BLOCK

    def add_small(self, data: bytes) -> Place:
        digest = hashlib.sha256(data).digest()[:DIGEST_SIZE]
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
        self._place_by_digest.clear()
        while self._pending:
            self._write_next()
        return [Run(self._starts[run], tuple(words), self._sizes[run]) for run, words in enumerate(self._words)]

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

    def _compress(self, batch: list[tuple[int, bytes, bool]]) -> tuple[list[tuple[int, int]], bytes]:
        """Return each block's run and size word, and the concatenated blocks."""
        words, blocks = [], []
        for run, data, sparse in batch:
            packed = b"" if sparse and data == _ZEROS else self._codec.compress(data)
            words.append((run, len(packed) if len(packed) < len(data) else len(data) | UNCOMPRESSED))
            blocks.append(min(data, packed, key=len))
        return words, b"".join(blocks)

    def _write_next(self) -> None:
        words, blocks = self._pending.popleft().result()
        self._file.write(blocks)
        for run, word in words:
            self._starts.setdefault(run, self._position)
            self._words[run].append(word)
            self._position += word & ~UNCOMPRESSED
