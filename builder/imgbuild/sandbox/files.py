"""The calls that make, find, change or remove a file, for pretended users.

Each method takes the thread, and a file as the *at calls name it. It returns the call's result, or None to let the
kernel make the call.
"""

import ctypes
import errno
import os
import stat
import struct
from typing import NamedTuple

from imgbuild.sandbox import acl, permissions, seccomp, tracee
from imgbuild.sandbox.identity import UNCHANGED, Identities, Identity, changed
from imgbuild.sandbox.permissions import File, look, parent_of, require, require_changing, require_owner
from imgbuild.sandbox.seccomp import Refused
from imgbuild.sandbox.tracee import AT_FDCWD
from imgbuild.system import owners
from imgbuild.system.owners import Mark

NO_FOLLOW, EFFECTIVE_IDS, FOLLOW, EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000
NO_REPLACE = 1
UTIME_NOW = (1 << 30) - 1
STAT_TIMES = (88, 104)  # The offsets of st_mtim and st_ctim.
STATX_LAYOUT, STATX_TIMES = (256, 28, 20), (112, 96)
# A program that copies a file's extended attributes must not copy these with them.
OWN_ATTRIBUTES = (owners.ATTRIBUTE.encode(), *acl.KEPT_AS.values())

At = tuple[int, int, int]  # a directory's descriptor, the address of a name, and AT_* flags


class _Expected(NamedTuple):
    """A file that the kernel is about to make."""

    directory: int
    name: bytes
    mark: Mark
    mode: int
    default_list: acl.Entries


class FileCalls:
    def __init__(self, identities: Identities) -> None:
        self._who = identities
        self.expected: dict[int, _Expected] = {}  # By thread.

    def mark_new_files(self, finished: int = 0) -> None:
        """Mark the expected files that exist by now. The thread `finished` has made its file, or has failed to."""
        for pid, new in list(self.expected.items()):
            path = b"self/fd/%d/%b" % (new.directory, new.name)
            try:
                owners.write(path, stat.S_IFMT(os.lstat(path).st_mode), new.mark)
                if new.default_list:
                    acl.inherit(path, new.default_list, new.mode)
            except OSError:
                if pid != finished and os.path.exists(b"%d" % pid):
                    continue
            os.close(self.expected.pop(pid).directory)

    def stat(self, pid: int, at: At, to: int, statx_mask: int = -1) -> int | None:
        path, status, follow = file = _find(pid, self._who[pid], at)
        mark, by_time = file.mark, owners.is_marked_by_time(status)
        if mark == owners.ROOT and not by_time:
            return None
        size, mode_at, uid_at = seccomp.NATIVE.stat_layout if statx_mask < 0 else STATX_LAYOUT
        found, flags = ctypes.create_string_buffer(size), 0 if follow else NO_FOLLOW
        if statx_mask < 0:
            seccomp.system_call("newfstatat", AT_FDCWD, path, found, flags)
        else:
            seccomp.system_call("statx", AT_FDCWD, path, flags, statx_mask, found)
        data = bytearray(found.raw)
        struct.pack_into("II", data, uid_at, mark.uid, mark.gid)
        struct.pack_into(
            "H", data, mode_at, (mark.device_kind or file.kind) | stat.S_IMODE(status.st_mode) | mark.set_id
        )
        if by_time:
            modified, last_change = STAT_TIMES if statx_mask < 0 else STATX_TIMES
            data[modified : modified + 16] = data[last_change : last_change + 16]
        tracee.write(pid, to, bytes(data))
        return 0

    def chown(self, pid: int, at: At, uid: int, gid: int) -> int | None:
        file = _find(pid, me := self._who[pid], at)
        old, is_given = file.mark, uid & gid & UNCHANGED != UNCHANGED
        uid, gid = changed((old.uid, old.gid), (uid, gid))
        if me.uid and (is_given or old.set_id):
            require_owner(me, file)
            if uid not in (old.uid, me.uid) or not (gid == old.gid or me.is_in(gid)):
                raise Refused(errno.EPERM)
        if old == owners.ROOT and (uid, gid) == (0, 0):
            return None
        os.chown(file.path, 0, 0, follow_symlinks=file.follow)  # As any chown, it clears setuid bits and capabilities.
        if file.kind == stat.S_IFREG and owners.CAPABILITY in os.listxattr(file.path):
            os.removexattr(file.path, owners.CAPABILITY)
        owners.write(file.path, file.kind, old._replace(uid=uid, gid=gid, set_id=0), follow=file.follow)
        return 0

    def chmod(self, pid: int, at: At, mode: int) -> int | None:
        file = _find(pid, me := self._who[pid], at)
        if file.kind == stat.S_IFLNK:
            return None
        require_owner(me, file)
        mark, allowed = file.mark, mode if not me.uid or me.is_in(file.mark.gid) else mode & ~stat.S_ISGID
        if file.kind == stat.S_IFREG and mark.set_id != allowed & owners.SET_ID:
            owners.write(file.path, stat.S_IFREG, mark._replace(set_id=allowed & owners.SET_ID))
        if allowed == mode:
            return None
        os.chmod(file.path, stat.S_IMODE(allowed & 0xFFFF))
        return 0

    def access(self, pid: int, at: At, wanted: int, *, real: bool = False, kind: int = 0) -> None:
        """Check a call that needs to reach a file, and these permissions. The kernel refuses another `kind` itself."""
        me = self._who[pid].as_real() if real else self._who[pid]
        if me.uid and kind in (0, (file := _find(pid, me, at)).kind):
            require(me, file, wanted & 7)

    def open(self, pid: int, directory: int, address: int, flags: int, mode: int) -> None:
        me, is_new = self._who[pid], flags & os.O_CREAT and flags & os.O_EXCL
        if not me.uid and not flags & os.O_CREAT:
            return
        if me.uid and flags & os.O_TMPFILE == os.O_TMPFILE:
            raise Refused(errno.EOPNOTSUPP)  # We could not find a file without a name.
        path, follow = _path(pid, me, (directory, address, NO_FOLLOW if is_new or flags & os.O_NOFOLLOW else 0))
        if flags & os.O_CREAT and follow and os.path.islink(path) and not os.path.exists(path):
            parent, _, name = path.rpartition(b"/")  # The new file is where this dangling link leads.
            path = permissions.search(me, b"%d/root" % pid, parent, name, follow=True)
        if flags & os.O_CREAT and not os.path.lexists(path):
            self._expect(pid, path, mode)
        elif me.uid and not is_new and not flags & os.O_PATH:
            wanted = (os.R_OK, os.W_OK, os.R_OK | os.W_OK)[min(flags & 3, 2)] | (os.W_OK if flags & os.O_TRUNC else 0)
            file = look(path, follow=follow)
            if not (wanted & os.W_OK if file.kind == stat.S_IFDIR else flags & os.O_DIRECTORY):
                require(me, file, wanted)

    def create(self, pid: int, directory: int, address: int, mode: int) -> None:
        path = _path(pid, self._who[pid], (directory, address, NO_FOLLOW), is_name=True)[0]
        if not os.path.lexists(path):
            self._expect(pid, path, mode)

    def _expect(self, pid: int, path: bytes, mode: int) -> None:
        me, parent = self._who[pid], parent_of(path)
        require(me, parent, permissions.CHANGE_NAMES)
        mark = Mark(me.uid, parent.mark.gid if parent.status.st_mode & stat.S_ISGID else me.gid)
        if (default := acl.read(parent.path, acl.DEFAULT, 0)) or mark != owners.ROOT:
            self.expected[pid] = _Expected(
                os.open(parent.path, os.O_PATH), path.rpartition(b"/")[2], mark, mode, default
            )

    def mknod(self, pid: int, directory: int, address: int, mode: int, device: int) -> int | None:
        me, kind = self._who[pid], stat.S_IFMT(mode & 0xFFFF)
        self.create(pid, directory, address, mode)
        if me.uid or kind not in (stat.S_IFCHR, stat.S_IFBLK):
            return None
        path, device = _path(pid, me, (directory, address, NO_FOLLOW))[0], device & 0xFFFFFFFF
        os.mknod(path, stat.S_IFREG | stat.S_IMODE(mode & 0xFFFF & ~tracee.umask(pid)))
        self.mark_new_files(finished=pid)
        mark = look(path).mark._replace(device_kind=kind, major=os.major(device), minor=os.minor(device))
        owners.write(path, stat.S_IFREG, mark)
        return 0

    def remove(self, pid: int, directory: int, address: int) -> None:
        if (me := self._who[pid]).uid:
            require_changing(me, _find(pid, me, (directory, address, NO_FOLLOW)).path)

    def rename(self, pid: int, old_at: At, new_at: At, flags: int) -> None:
        if (me := self._who[pid]).uid:
            old, new = (_path(pid, me, at, is_name=True)[0] for at in (old_at, new_at))
            source, moves = look(old, follow=False), not os.path.samestat(parent_of(old).status, parent_of(new).status)
            if os.path.lexists(new) and (flags & NO_REPLACE or os.path.samestat(source.status, os.lstat(new))):
                return
            require_changing(me, old)
            require_changing(me, new)
            is_onto_a_file = os.path.lexists(new) and look(new, follow=False).kind != stat.S_IFDIR
            if moves and source.kind == stat.S_IFDIR and not is_onto_a_file:  # Its ".." changes.
                require(me, source, os.W_OK)

    def link(self, pid: int, old_at: At, new_at: At) -> None:
        if (me := self._who[pid]).uid:
            source, new = _find(pid, me, old_at), _path(pid, me, new_at, is_name=True)[0]
            if parent_of(new) and not os.path.lexists(new):
                permissions.require_linking(me, source)
                require_changing(me, new)

    def execute(self, pid: int, at: At) -> None:
        file = _find(pid, me := self._who[pid], at)
        require(me, file, os.X_OK)
        if file.kind == stat.S_IFREG:
            mark = file.mark
            uid = mark.uid if mark.set_id & stat.S_ISUID else me.uids[1]
            gid = mark.gid if mark.set_id & stat.S_ISGID else me.gids[1]
            self._who[pid] = Identity((me.uids[0], uid, uid, uid), (me.gids[0], gid, gid, gid), me.groups)

    def set_times(self, pid: int, at: At, times: int) -> int | None:
        file = _find(pid, me := self._who[pid], at)
        if not permissions.owns(me, file):
            if times and struct.unpack("4q", tracee.read(pid, times, 32))[1::2] != (UTIME_NOW, UTIME_NOW):
                raise Refused(errno.EPERM)
            require(me, file, os.W_OK)
        return 0 if owners.is_marked_by_time(file.status) else None

    def get_attribute(self, pid: int, at: At, name_at: int, to: int, room: int) -> int | None:
        me, name = self._who[pid], tracee.text(pid, name_at)
        file = _find(pid, me, at)
        if name.startswith(b"user.") and file.kind in (stat.S_IFREG, stat.S_IFDIR):
            require(me, file, os.R_OK)
        if name not in acl.KEPT_AS or file.kind == stat.S_IFLNK:
            return None
        if not (entries := acl.read(file.path, name, file.status.st_mode)):
            return None
        if len(data := acl.packed(entries)) > room > 0:
            raise Refused(errno.ERANGE)
        tracee.write(pid, to, data[:room])
        return len(data)

    def set_attribute(self, pid: int, at: At, name_at: int, value_at: int = 0, size: int = 0) -> int | None:
        """Without a value, the attribute is removed."""
        me, name = self._who[pid], tracee.text(pid, name_at)
        if name in OWN_ATTRIBUTES:
            return 0
        file = _find(pid, me, at)
        if me.uid and name.startswith((b"security.", b"trusted.")):
            raise Refused(errno.EPERM)
        if file.kind not in (stat.S_IFREG, stat.S_IFDIR):
            return -errno.ENOTSUP if name in acl.KEPT_AS and file.kind == stat.S_IFLNK else None
        if name not in acl.KEPT_AS:
            if file.kind == stat.S_IFDIR and file.status.st_mode & stat.S_ISVTX:
                require_owner(me, file)
            require(me, file, os.W_OK)
            return None
        if name == acl.DEFAULT and file.kind != stat.S_IFDIR:
            return -errno.EACCES if size else 0
        require_owner(me, file)
        acl.write(file.path, name, entries := acl.parse(tracee.read(pid, value_at, size) if size else b""))
        if entries and name == acl.ACCESS:
            kept = 0o7000 if not me.uid or me.is_in(file.mark.gid) else 0o5000
            os.chmod(file.path, file.status.st_mode & kept | acl.mode_of(entries))
        return 0


def _path(pid: int, me: Identity, at: At, *, is_name: bool = False) -> tuple[bytes, bool]:
    """Return our path for a call's file, and whether to follow a link at its end.

    If it `is_name`, the call is about the entry in a directory, and a closing "/" does not count.
    """
    directory, address, flags = at
    if not (name := tracee.text(pid, address)) and not flags & EMPTY_PATH:
        raise FileNotFoundError
    name = name.rstrip(b"/") or name if is_name else name
    follow = not (name and flags & NO_FOLLOW) or name.endswith(b"/")
    if not me.uid or not name or name.startswith(tuple(tracee.OWN_FILES)):
        return tracee.locate(pid, directory, name), follow
    return permissions.search(me, b"%d/root" % pid, tracee.locate(pid, directory, b""), name, follow=follow), follow


def _find(pid: int, me: Identity, at: At) -> File:
    path, follow = _path(pid, me, at)
    return look(path, follow=follow)
