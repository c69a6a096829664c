"""What a pretended user may do to a file, by the rules of path_resolution(7). Each check raises Refused."""

import errno
import os
import stat
from typing import NamedTuple

from imgbuild.sandbox import acl
from imgbuild.sandbox.identity import Identity
from imgbuild.sandbox.seccomp import Refused
from imgbuild.system import owners

MAX_LINKS = 40
CHANGE_NAMES = os.W_OK | os.X_OK  # One entry of a directory's access list must grant both.


class File(NamedTuple):
    path: bytes
    status: os.stat_result
    follow: bool  # Whether `path` may end in a link that leads to it.

    @property
    def mark(self) -> owners.Mark:
        return owners.read(self.path, self.status)

    @property
    def kind(self) -> int:
        return stat.S_IFMT(self.status.st_mode)


def look(path: bytes, *, follow: bool = True) -> File:
    return File(path, os.stat(path, follow_symlinks=follow), follow)


def parent_of(path: bytes) -> File:
    return look(path.rpartition(b"/")[0])


def search(me: Identity, root: bytes, start: bytes, name: bytes, *, follow: bool) -> bytes:
    """Walk to `name`, which need not exist, through directories that `me` may enter. Return its path."""
    here, pending, links = root if name.startswith(b"/") else start, name.split(b"/")[::-1], 0
    while pending:
        if not (part := pending.pop()):
            continue
        if (directory := look(here)).kind != stat.S_IFDIR:
            raise NotADirectoryError
        require(me, directory, os.X_OK)
        if (follow or any(pending)) and os.path.islink(here + b"/" + part):
            if (links := links + 1) > MAX_LINKS:
                raise Refused(errno.ELOOP)
            target = os.readlink(here + b"/" + part)
            here = root if target.startswith(b"/") else here
            pending += target.split(b"/")[::-1]
        else:
            here += b"/" + part
    return here


def allows(me: Identity, file: File, wanted: int) -> bool:
    if not me.uid:
        return True
    mode = file.status.st_mode
    entries = acl.read(file.path, acl.ACCESS, mode) if mode & stat.S_IRWXG and file.kind != stat.S_IFLNK else []
    if not entries and mode & wanted * 0o111 == wanted * 0o111:
        return True
    if (mark := file.mark).uid == me.uid:
        granted = [mode >> 6]
    else:
        entries = entries or [(acl.OWNING_GROUP, 7, 0)]
        by_name = [bits for tag, bits, who in entries if (tag, who) == (acl.USER, me.uid)]
        groups = [(bits, who) for tag, bits, who in entries if tag == acl.GROUP]
        groups += [(bits, mark.gid) for tag, bits, _ in entries if tag == acl.OWNING_GROUP]
        matching = by_name or [bits for bits, gid in groups if me.is_in(gid)]
        granted = [bits & mode >> 3 for bits in matching] or [mode]
    return any(bits & wanted == wanted for bits in granted) or not owners.can_be_marked(file.path, file.status)


def owns(me: Identity, file: File) -> bool:
    return not me.uid or me.uid == file.mark.uid or not owners.can_be_marked(file.path, file.status)


def require(me: Identity, file: File, wanted: int) -> None:
    if not allows(me, file, wanted):
        raise Refused(errno.EACCES)


def require_owner(me: Identity, *any_of: File) -> None:
    if not any(owns(me, file) for file in any_of):
        raise Refused(errno.EPERM)


def require_changing(me: Identity, path: bytes) -> None:
    """Check that `me` may add this name to its directory or, if it exists, take it away."""
    require(me, parent := parent_of(path), CHANGE_NAMES)
    if parent.status.st_mode & stat.S_ISVTX and os.path.lexists(path):
        require_owner(me, parent, look(path, follow=False))


def require_linking(me: Identity, file: File) -> None:
    """The rule of the sysctl fs.protected_hardlinks, which every distribution turns on."""
    is_harmless = file.kind == stat.S_IFREG and not file.mark.set_id & stat.S_ISUID
    if not (is_harmless and allows(me, file, os.R_OK | os.W_OK)):
        require_owner(me, file)
