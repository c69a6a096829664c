"""The owners of unpacked files. On disk they all belong to whoever runs imgbuild, so each carries a mark instead.

A file or a directory has it in an extended attribute. Linux allows a user none on symbolic links and FIFOs, so their
mark is a modification time before 1970. Both follow a file through a rename, a hard link and an overlay's copy-up.
"""

import errno
import os
import stat
from typing import NamedTuple

PREFIX = "user.imgbuild."
ATTRIBUTE = f"{PREFIX}owner"
# A user cannot set security.capability, so it is kept here, after the file's modification time and a space.
CAPABILITY = f"{PREFIX}capability"
BILLION = 1_000_000_000
SET_ID = stat.S_ISUID | stat.S_ISGID


class Mark(NamedTuple):
    uid: int = 0
    gid: int = 0
    # A user cannot make a device, so an empty file stands for it. These are its `stat.S_IF*` and its numbers.
    device_kind: int = 0
    major: int = 0
    minor: int = 0
    # A file's setuid and setgid bits. In a user namespace, writing to the file clears the real ones even for root.
    set_id: int = 0


ROOT = Mark()


def is_marked_by_time(status: os.stat_result) -> bool:
    return status.st_mtime_ns < 0 and stat.S_IFMT(status.st_mode) in (stat.S_IFLNK, stat.S_IFIFO)


def can_be_marked(path: bytes, status: os.stat_result) -> bool:
    """If not, nobody knows whose it is: a socket, a real device, a file without a name, or one in /proc."""
    if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR):
        try:
            os.getxattr(path, ATTRIBUTE)
        except OSError as error:
            return error.errno != errno.ENOTSUP and status.st_nlink > 0
        return True
    return stat.S_ISLNK(status.st_mode) or (stat.S_ISFIFO(status.st_mode) and status.st_dev != _pipes())


def _pipes() -> int:
    """Return the device of pipes that have no name."""
    ends = os.pipe()
    device = os.fstat(ends[0]).st_dev
    for end in ends:
        os.close(end)
    return device


def read(path: bytes, status: os.stat_result) -> Mark:
    """Return the mark of the file that has this `status`."""
    if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
        return Mark(*divmod(-status.st_mtime_ns - 1, BILLION)) if is_marked_by_time(status) else ROOT
    try:
        return Mark(*map(int, os.getxattr(path, ATTRIBUTE).split()))
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP):
            raise
    return ROOT


def write(path: bytes, kind: int, mark: Mark, *, follow: bool = False) -> None:
    """Mark a file of this `stat.S_IF*`. Sockets and real devices never enter a layer, and get no mark."""
    if kind in (stat.S_IFREG, stat.S_IFDIR):
        os.setxattr(path, ATTRIBUTE, b"%d %d %d %d %d %d" % mark)
    elif kind in (stat.S_IFLNK, stat.S_IFIFO):
        if mark.gid >= BILLION or mark.uid >= (1 << 31) - 1:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        os.utime(path, ns=(0, -(mark.uid * BILLION + mark.gid) - 1), follow_symlinks=follow)
