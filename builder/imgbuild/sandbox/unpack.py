"""Writes a layer's members into a directory, as an ordinary user, for a sandbox to run in."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from imgbuild.oci.listing import WHITEOUT
from imgbuild.oci.members import Member
from imgbuild.oci.tar import HARD_LINK, Entry
from imgbuild.system import owners
from imgbuild.system.owners import Mark

CAPABILITY = b"security.capability"
# These steer an overlay or hold our marks, so no image may set them, and no layer gets them.
RESERVED_ATTRIBUTES = (b"user.overlay.", owners.PREFIX.encode())


def unpack(members: Iterable[Member], directory: Path, *, with_owners: bool) -> int:
    """Return the size of the files. A member's parent must come before it, so that no link can lead outside.

    A whiteout becomes an overlay's own. Directories that exist are kept, and get their member's attributes.
    """
    root, directories, size = os.fsencode(directory) + b"/", [], 0
    for entry, content in members:
        size += entry.size
        path, (parent, _, name) = root + entry.path, (root + entry.path).rpartition(b"/")
        if name.startswith(WHITEOUT):
            os.mknod(parent + b"/" + name.removeprefix(WHITEOUT), stat.S_IFCHR, 0)
        elif entry.kind == HARD_LINK:
            os.link(root + entry.target, path, follow_symlinks=False)
        elif entry.kind == stat.S_IFDIR:
            try:
                os.mkdir(path, 0o700)
            except FileExistsError:
                os.chmod(path, 0o700)
            directories.append((path, entry))
        else:
            _make(path, entry, content)
            _set_attributes(path, entry, with_owners=with_owners)
    # Last, since writing into a directory changes its time, and its mode may forbid that.
    for path, entry in reversed(directories):
        _set_attributes(path, entry, with_owners=with_owners)
    return size


def _make(path: bytes, entry: Entry, content: Iterable[bytes]) -> None:
    if entry.kind == stat.S_IFLNK:
        os.symlink(entry.target or b".", path)
    elif entry.kind == stat.S_IFIFO:
        os.mkfifo(path)
    else:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.writelines(content)


def _set_attributes(path: bytes, entry: Entry, *, with_owners: bool) -> None:
    mtime, is_device = max(entry.mtime, 0), entry.kind in (stat.S_IFCHR, stat.S_IFBLK)
    os.utime(path, (mtime, mtime), follow_symlinks=False)  # Python takes a .pyc for stale if its source's time differs.
    if with_owners:
        mark = Mark(entry.uid, entry.gid, entry.kind, *entry.device) if is_device else Mark(entry.uid, entry.gid)
        if entry.kind == stat.S_IFREG and entry.mode & owners.SET_ID:
            mark = mark._replace(set_id=entry.mode & owners.SET_ID)
        if mark != owners.ROOT:
            owners.write(path, stat.S_IFREG if is_device else entry.kind, mark)
        for name, value in entry.xattrs if entry.kind in (stat.S_IFREG, stat.S_IFDIR) else ():
            if name == CAPABILITY:
                os.setxattr(path, owners.CAPABILITY, b"%d %b" % (mtime, value))
            elif name.startswith(b"user.") and not name.startswith(RESERVED_ATTRIBUTES):
                os.setxattr(path, name, value)
    if entry.kind != stat.S_IFLNK:
        os.chmod(path, entry.mode)
