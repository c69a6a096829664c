"""The digests of files."""

import functools
import hashlib
from pathlib import Path


def file_digest(path: Path) -> str:
    """Return a file's sha256. One build asks several times, so an unchanged file is read only once."""
    status = path.stat()
    return _digest(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@functools.lru_cache(1 << 18)
def _digest(path: Path, version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()
