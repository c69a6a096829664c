"""Copies byte ranges between files, inside the kernel where the filesystems allow it."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

from imgbuild.system import atomic, threads

COPY_CHUNK = 16 << 20
BUFFER = 1 << 20


class Extent(NamedTuple):
    file: BinaryIO
    start: int
    length: int


class Target(NamedTuple):
    """The file and position to copy to."""

    file: BinaryIO
    start: int


def same_bytes(one: Extent, other: Extent) -> bool:
    def piece(extent: Extent, offset: int) -> bytes:
        return os.pread(extent.file.fileno(), min(BUFFER, extent.length - offset), extent.start + offset)

    return all(piece(one, offset) == piece(other, offset) for offset in range(0, one.length, BUFFER))


@contextlib.contextmanager
def copying(extents: Sequence[Extent], targets: Sequence[Target], advance: Callable[[int], None]) -> Iterator[None]:
    """Copy the extents, back to back, to every target, in the background of the `with` block."""

    def fill(target: Target) -> None:
        start = end = target.start
        for done in _copy(extents, target):
            threads.checkpoint()
            advance(done)
            if (end := end + done) - start >= COPY_CHUNK:
                atomic.start_writeback(target.file, start, end - start)
                start = end

    with threads.pool(len(targets)) as pool:
        copies = [pool.submit(fill, target) for target in targets]
        yield
        for copy in copies:
            copy.result()


def _copy(extents: Sequence[Extent], target: Target) -> Iterator[int]:
    out, position = target.file.fileno(), target.start
    in_kernel = hasattr(os, "copy_file_range")
    for file, start, length in extents:
        end = start + length
        while start < end:
            done = 0
            if in_kernel:
                try:
                    done = os.copy_file_range(file.fileno(), out, min(end - start, COPY_CHUNK), start, position)
                except OSError as error:
                    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                        raise
                in_kernel = done > 0
            if not done:
                done = os.pwrite(out, os.pread(file.fileno(), min(end - start, BUFFER), start), position)
            if not done:
                raise OSError(errno.EIO, "a file in the cache is shorter than its index says")
            start, position = start + done, position + done
            yield done
