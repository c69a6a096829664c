"""Files that appear whole or not at all, also after a power cut."""

import contextlib
import errno
import functools
import os
import re
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from imgbuild.errors import bad_input
from imgbuild.system import abandoned, places

AT_FDCWD = -100
RENAME_EXCHANGE = 2
SYNC_FILE_RANGE_WRITE = 2
ACL = "system.posix_acl_access"
PARTIAL = re.compile(rf"\.imgbuild-(?:{abandoned.OWNER}-)?[0-9a-f]+\.partial")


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
def staged(path: Path) -> Iterator[Path]:
    """Yield a path for another program to write to. That file replaces `path` when the block ends without an error."""
    with _beside(path.resolve()) as partial:
        yield partial
        with partial.open("rb") as file:
            install(file, partial, path)


def install(file: BinaryIO, partial: Path, path: Path) -> None:
    """Move the finished file at `partial` to `path`."""
    _inherit(file, path)
    os.fsync(file.fileno())
    partial.replace(path.resolve())
    _sync_directory(path.resolve().parent)


@contextlib.contextmanager
def replace(path: Path, mode: int = 0o666, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield an open file, which replaces `path` when the block ends without an error.

    `mode` is for a new file. One that is not `durable` does not wait for the disk, so its reader must check it.
    """
    real = path.resolve()
    try:
        with _beside(real, remove_leftovers=durable) as partial:
            descriptor, unnamed = _create(partial, mode)
            with os.fdopen(descriptor, "w+b") as file:
                if durable:
                    _inherit(file, real)
                yield file
                file.flush()
                if durable:
                    os.fsync(descriptor)
                if unnamed:
                    # Any dir_fd makes Python call linkat, which follows the link in /proc; link() would not.
                    os.link(f"/proc/self/fd/{descriptor}", partial, src_dir_fd=descriptor)
            # ext4 makes a rename over a file wait for the disk, but not an exchange.
            if durable or not (real.is_file() and _exchanged(partial, real)):
                partial.replace(real)
            if durable:
                _sync_directory(real.parent)
    except OSError as error:
        raise places.cannot_write(path, error) from error


def start_writeback(file: BinaryIO, start: int, length: int) -> None:
    """Have the kernel begin to write this range to the disk, so that little is left to wait for at the end."""
    if call := _libc("sync_file_range"):
        import ctypes

        call(file.fileno(), ctypes.c_int64(start), ctypes.c_int64(length), SYNC_FILE_RANGE_WRITE)


def remove_abandoned(directory: Path) -> None:
    """Remove the partial files that killed processes have left in a directory."""
    with contextlib.suppress(OSError):
        for name in filter(None, map(PARTIAL.fullmatch, os.listdir(directory))):  # noqa: PTH208
            with contextlib.suppress(OSError):
                status = (directory / name.string).lstat()
                if abandoned.is_abandoned(name, status) if name["pid"] else abandoned.is_old(status):
                    (directory / name.string).unlink()


@contextlib.contextmanager
def _beside(path: Path, *, remove_leftovers: bool = True) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    if remove_leftovers:
        remove_abandoned(path.parent)
    partial = path.with_name(f".imgbuild-{abandoned.owner()}-{secrets.token_hex(6)}.partial")
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def _create(partial: Path, mode: int) -> tuple[int, bool]:
    """Return a new file's descriptor, and whether the file is unnamed."""
    # An unnamed file leaves nothing behind even after kill -9. NFS and macOS have none.
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
        with contextlib.suppress(OSError):
            return os.open(partial.parent, os.O_TMPFILE | os.O_RDWR, mode), True
    return os.open(partial, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode), False


def _inherit(file: BinaryIO, path: Path) -> None:
    """Give a new file the group, the mode and the access list of the one that it replaces. Root keeps the owner too."""
    if not path.is_file():
        return
    old, descriptor = path.stat(), file.fileno()
    with contextlib.suppress(OSError):
        os.fchown(descriptor, -1 if os.geteuid() else old.st_uid, old.st_gid)
    with contextlib.suppress(OSError, AttributeError):  # macOS has no such calls.
        os.setxattr(descriptor, ACL, os.getxattr(path, ACL))
    mode = stat.S_IMODE(old.st_mode) & 0o777
    if os.fstat(descriptor).st_gid != old.st_gid:  # We are not in that group, and ours must gain nothing.
        mode = mode & ~0o070 | (mode & 0o007) << 3
    with contextlib.suppress(OSError):  # Some filesystems have no modes.
        os.fchmod(descriptor, mode)


def _sync_directory(directory: Path) -> None:
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise


def _exchanged(one: Path, other: Path) -> bool:
    rename = _libc("renameat2")
    return rename is not None and rename(AT_FDCWD, bytes(one), AT_FDCWD, bytes(other), RENAME_EXCHANGE) == 0


@functools.cache
def _libc(name: str) -> Any:
    import ctypes

    return getattr(ctypes.CDLL(None), name, None)
