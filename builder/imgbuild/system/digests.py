"""The digests of files. Those that take long to compute are kept in the cache."""

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from imgbuild.errors import Error
from imgbuild.system import cache

WORTH_KEEPING = 4 << 20
# Within one tick of a filesystem's clock, a file can change again and keep its times.
SETTLED_SECONDS = 2

Version = tuple[int, int, int, int, int]


def version_of(status: os.stat_result) -> Version:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_digest(path: Path) -> str:
    """Return a file's sha256. One build asks several times, so an unchanged file is read only once."""
    return _digest(path, version_of(path.stat()))


@functools.lru_cache(1 << 18)
def _digest(path: Path, version: Version) -> str:
    def read() -> str:
        with path.open("rb") as file:
            return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()

    return remembered(ascii(path.absolute()), [version], read) if version[2] >= WORTH_KEEPING else read()


def remembered(name: str, versions: Iterable[Version], compute: Callable[[], str]) -> str:
    """Return what `compute` gave when the files were last in these versions, or else call it."""
    versions, started = list(versions), time.time()
    state = hashlib.sha256(repr([os.uname().nodename, versions]).encode()).hexdigest()
    match cache.read_record("digests", name):
        case [str(then), str(digest)] if then == state:
            return digest
    digest = compute()
    if max(version[-1] for version in versions) / 1e9 < started - SETTLED_SECONDS:
        with contextlib.suppress(Error):
            cache.write_record("digests", name, [state, digest])
    return digest
