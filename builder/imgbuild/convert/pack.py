"""Files compressed into squashfs data and fragment blocks, on all cores, in the order that they come.

A file of a block or more becomes a run of data blocks. Smaller files share fragment blocks.
"""

from __future__ import annotations

import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO, NamedTuple, Self

from imgbuild.convert.codec import BLOCK, Codec
from imgbuild.oci.image import Readable

UNCOMPRESSED = 1 << 24
"""Set in a block's size word when compression gained nothing. A word of 0 is a block of zeros."""
MAX_WORKERS = 32
_ZEROS = bytes(BLOCK)


class Run(NamedTuple):
    """Blocks that follow each other in a pack."""

    start: int
    words: tuple[int, ...]
    size: int
    """Before compression."""

    @property
    def stored(self) -> int:
        return sum(word & ~UNCOMPRESSED for word in self.words)


class Packer:
    """Writes blocks to a file. A file's place is the number of a run, and its offset if that is a fragment."""

    def __init__(self, file: BinaryIO, codec: Codec) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._workers = min(cores, MAX_WORKERS)
        self._pool = ThreadPoolExecutor(self._workers)
        self._file = file
        self._codec = codec
        self._position = 0
        self._pending: deque[tuple[int, Future[tuple[int, bytes]]]] = deque()
        self._starts: dict[int, int] = {}
        self._words: list[list[int]] = []
        self._sizes: list[int] = []
        self._fragment = bytearray()
        self._fragment_run = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def add(self, content: Readable, size: int) -> tuple[int, int]:
        if size < BLOCK:
            return self.add_small(_exactly(content, size))
        run = self._new_run(size)
        for done in range(0, size, BLOCK):
            self._submit(run, _exactly(content, min(BLOCK, size - done)), sparse=True)
        return run, 0

    def add_small(self, data: bytes) -> tuple[int, int]:
        if len(self._fragment) + len(data) > BLOCK:
            self._flush_fragment()
        if not self._fragment:
            self._fragment_run = self._new_run(0)
        offset = len(self._fragment)
        self._fragment += data
        return self._fragment_run, offset

    def finish(self) -> list[Run]:
        self._flush_fragment()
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
        self._pending.append((run, self._pool.submit(self._compress, data, sparse)))
        if len(self._pending) > 16 * self._workers:
            self._write_next()

    def _compress(self, data: bytes, sparse: bool) -> tuple[int, bytes]:
        if sparse and data == _ZEROS:
            return 0, b""
        packed = self._codec.compress(data)
        return (len(packed), packed) if len(packed) < len(data) else (len(data) | UNCOMPRESSED, data)

    def _write_next(self) -> None:
        run, future = self._pending.popleft()
        word, block = future.result()
        self._starts.setdefault(run, self._position)
        self._words[run].append(word)
        self._position += self._file.write(block)


def _exactly(content: Readable, size: int) -> bytes:
    data = content.read(size)
    if len(data) != size:
        raise EOFError("it ends in the middle of a file")
    return data
