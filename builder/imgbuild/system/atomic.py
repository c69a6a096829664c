"""Files that appear whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from imgbuild.errors import Error, bad_input

AT_FDCWD = -100
RENAME_EXCHANGE = 2


def check_writable(path: Path) -> None:
    """Fail early if an output file could not be written."""
    if path.exists() and not path.is_file():
        raise bad_input(f"cannot write {path}: it is {'a directory' if path.is_dir() else 'not a plain file'}")
    nearest = next(directory for directory in path.resolve().parents if directory.exists())
    if not nearest.is_dir():
        raise bad_input(f"cannot write {path}: {nearest} is not a directory")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise bad_input(f"cannot write {path}: you may not write to {nearest}")


@contextlib.contextmanager
def staged(path: Path, *, skip_sync: bool = False) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which replaces it when the block ends without an error.

    On ext4, renaming over a file waits for the disk in case the power fails. `skip_sync` avoids that wait.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".imgbuild-{secrets.token_hex(6)}.partial")
    try:
        yield partial
        if not (skip_sync and path.is_file() and _exchanged(partial, path)):
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def replace(path: Path, mode: int = 0o666, *, skip_sync: bool = False) -> Iterator[BinaryIO]:
    """Yield an open file, which replaces `path` when the block ends without an error."""
    try:
        with staged(path, skip_sync=skip_sync) as partial:
            descriptor, unnamed = _create(partial, mode)
            with os.fdopen(descriptor, "w+b") as file:
                yield file
                file.flush()
                if unnamed:
                    # Any dir_fd makes Python call linkat, which follows the link in /proc; link() would not.
                    os.link(f"/proc/self/fd/{descriptor}", partial, src_dir_fd=descriptor)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error


def _exchanged(one: Path, other: Path) -> bool:
    import ctypes

    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(AT_FDCWD, bytes(one), AT_FDCWD, bytes(other), RENAME_EXCHANGE) == 0


def _create(partial: Path, mode: int) -> tuple[int, bool]:
    """Return a new file's descriptor, and whether the file is unnamed."""
    # An unnamed file leaves nothing behind even after kill -9. NFS and macOS have none.
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
        with contextlib.suppress(OSError):
            return os.open(partial.parent, os.O_TMPFILE | os.O_RDWR, mode), True
    return os.open(partial, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode), False
