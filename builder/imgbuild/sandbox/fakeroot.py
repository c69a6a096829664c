"""Several users in a namespace that has one uid.

A seccomp filter sends us the calls that set or read a file's owner or a process's user. We keep owners as marks on
the files, and answer as the kernel would if the ids were real. Unlike fakeroot(1), this works for static programs.
Permissions are checked only when a file is made, opened for writing, or given a new owner or mode.
"""

import ctypes
import errno
import os
import signal
import stat
import struct
from collections.abc import Callable, Sequence

from imgbuild.sandbox import seccomp, tracee
from imgbuild.sandbox.seccomp import ERRNO, IF_ANY_BIT, IF_EQUAL, NOTIFY, Condition, Rule
from imgbuild.sandbox.tracee import AT_FDCWD, Identity, signed
from imgbuild.system import owners
from imgbuild.system.owners import Mark

NO_FOLLOW, EMPTY_PATH = 0x100, 0x1000
UNCHANGED = 0xFFFFFFFF  # (uid_t) -1
NOT_NULL = 0xFFFFFFFF
WRITING = os.O_CREAT | os.O_WRONLY | os.O_RDWR
SA_RESTART = 0x10000000
STAT_TIMES = (88, 104)  # The offsets of st_mtim and st_ctim.
STATX_LAYOUT, STATX_TIMES = (256, 28, 20), (112, 96)
SETTING_IDS = ("setuid", "setgid", "setreuid", "setregid", "setresuid", "setresgid", "setgroups")
# What a step writes is copied into a layer as soon as it ends, so it need not wait for the disk.
NO_WAITING: list[Rule] = [(name, ERRNO, ()) for name in ("fsync", "fdatasync", "sync", "syncfs", "sync_file_range")]
# Without a supervisor, programs can at least be told that these calls have worked.
IGNORING: list[Rule] = [
    *((name, ERRNO, ()) for name in ("chown", "fchown", "lchown", "fchownat", "capset", *SETTING_IDS)),
    *NO_WAITING,
]
ONLY_WHEN: dict[str, list[Condition]] = {
    "open": [(1, IF_ANY_BIT, WRITING)],
    "openat": [(2, IF_ANY_BIT, WRITING)],
    "access": [(1, IF_ANY_BIT, os.W_OK)],
    "faccessat": [(2, IF_ANY_BIT, os.W_OK)],
    "faccessat2": [(2, IF_ANY_BIT, os.W_OK)],
    "utimensat": [(3, IF_ANY_BIT, NO_FOLLOW)],
    "rt_sigaction": [(0, IF_EQUAL, signal.SIGCHLD), (1, IF_ANY_BIT, NOT_NULL)],
}
WITHOUT_SUPERVISOR: list[Rule] = [
    # These would get past us. Programs fall back on the older calls, as they do under Docker.
    *((name, ERRNO | errno.ENOSYS, ()) for name in ("openat2", "io_uring_setup")),
    # PAM resets every limit, and with this one the process's identity.
    ("setrlimit", ERRNO, [(0, IF_EQUAL, tracee.RLIMIT_LOCKS)]),
    ("prlimit64", ERRNO, [(1, IF_EQUAL, tracee.RLIMIT_LOCKS), (2, IF_ANY_BIT, NOT_NULL)]),
    *NO_WAITING,
]

Result = int | None  # As for `seccomp.serve`.


class Supervisor:
    def __init__(self, first: Identity) -> None:
        self._identities = tracee.Identities(first)
        # Files that the kernel is about to make: by the thread, the directory's descriptor, the name and the mark.
        self._expected: dict[int, tuple[int, bytes, Mark]] = {}
        self._handlers = {name: handler for name, handler in self._table().items() if name in seccomp.NUMBERS}
        self._by_number = {seccomp.NUMBERS[name]: handler for name, handler in self._handlers.items()}

    def _table(self) -> dict[str, Callable[[int, Sequence[int]], Result]]:
        """Each call's handler takes the thread and the arguments. Older calls become their *at forms."""
        who = self._identities
        return {
            "stat": lambda pid, a: self._stat(pid, AT_FDCWD, a[0], 0, a[1]),
            "lstat": lambda pid, a: self._stat(pid, AT_FDCWD, a[0], NO_FOLLOW, a[1]),
            "fstat": lambda pid, a: self._stat(pid, a[0], 0, EMPTY_PATH, a[1]),
            "newfstatat": lambda pid, a: self._stat(pid, a[0], a[1], a[3], a[2]),
            "statx": lambda pid, a: self._stat(pid, a[0], a[1], a[2], a[4], statx_mask=a[3]),
            "chown": lambda pid, a: self._chown(pid, AT_FDCWD, a[0], a[1], a[2], 0),
            "lchown": lambda pid, a: self._chown(pid, AT_FDCWD, a[0], a[1], a[2], NO_FOLLOW),
            "fchown": lambda pid, a: self._chown(pid, a[0], 0, a[1], a[2], EMPTY_PATH),
            "fchownat": lambda pid, a: self._chown(pid, *a[:5]),
            "chmod": lambda pid, a: self._chmod(pid, AT_FDCWD, a[0], a[1], 0),
            "fchmod": lambda pid, a: self._chmod(pid, a[0], 0, a[1], EMPTY_PATH),
            "fchmodat": lambda pid, a: self._chmod(pid, a[0], a[1], a[2], 0),
            "fchmodat2": lambda pid, a: self._chmod(pid, *a[:4]),
            "open": lambda pid, a: self._open(pid, AT_FDCWD, a[0], a[1]),
            "creat": lambda pid, a: self._open(pid, AT_FDCWD, a[0], os.O_CREAT),
            "openat": lambda pid, a: self._open(pid, *a[:3]),
            "mkdir": lambda pid, a: self._create(pid, AT_FDCWD, a[0]),
            "mkdirat": lambda pid, a: self._create(pid, a[0], a[1]),
            "symlink": lambda pid, a: self._create(pid, AT_FDCWD, a[1]),
            "symlinkat": lambda pid, a: self._create(pid, a[1], a[2]),
            "mknod": lambda pid, a: self._mknod(pid, AT_FDCWD, *a[:3]),
            "mknodat": lambda pid, a: self._mknod(pid, *a[:4]),
            "access": lambda pid, a: self._check_writable(pid, AT_FDCWD, a[0]),
            **dict.fromkeys(("faccessat", "faccessat2"), lambda pid, a: self._check_writable(pid, a[0], a[1])),
            # They need only wait until a new file has its mark, which it gets by its first name.
            **dict.fromkeys(("rename", "renameat", "renameat2", "link", "linkat"), lambda pid, a: None),
            **dict.fromkeys(("setxattr", "lsetxattr", "fsetxattr"), lambda pid, a: _keep_marks(pid, a[1])),
            "utimensat": lambda pid, a: _keep_time_mark(pid, a[0], a[1]),
            "rt_sigaction": lambda pid, a: _restart_after_signal(pid, a[1]),
            "execve": lambda pid, a: self._execute(pid, a[0]),
            "getuid": lambda pid, a: who[pid].uids[0],
            "geteuid": lambda pid, a: who[pid].uid,
            "getgid": lambda pid, a: who[pid].gids[0],
            "getegid": lambda pid, a: who[pid].gid,
            "setfsuid": lambda pid, a: who[pid].uid,
            "setfsgid": lambda pid, a: who[pid].gid,
            "getresuid": lambda pid, a: _give_ids(pid, a, who[pid].uids),
            "getresgid": lambda pid, a: _give_ids(pid, a, who[pid].gids),
            "getgroups": lambda pid, a: _give_groups(pid, signed(a[0]), a[1], who[pid].groups),
            "setgroups": lambda pid, a: self._set_groups(pid, signed(a[0]), a[1]),
            "setuid": lambda pid, a: self._set_uids(pid, a[:1]),
            "setreuid": lambda pid, a: self._set_uids(pid, a[:2]),
            "setresuid": lambda pid, a: self._set_uids(pid, a[:3]),
            "setgid": lambda pid, a: self._set_gids(pid, a[:1]),
            "setregid": lambda pid, a: self._set_gids(pid, a[:2]),
            "setresgid": lambda pid, a: self._set_gids(pid, a[:3]),
        }

    def rules(self) -> list[Rule]:
        return [*((name, NOTIFY, ONLY_WHEN.get(name, ())) for name in self._handlers), *WITHOUT_SUPERVISOR]

    def handle(self, pid: int, number: int, arguments: Sequence[int]) -> Result:
        if self._expected:
            self.mark_new_files(finished=pid)
        try:
            return self._by_number[number](pid, arguments)
        except (OSError, OverflowError, struct.error):
            return None  # The kernel finds the same fault, and reports it.

    def mark_new_files(self, finished: int = 0) -> None:
        """Mark the expected files that exist by now. The thread `finished` has made its file, or has failed to."""
        for pid, (directory, name, mark) in list(self._expected.items()):
            path = b"self/fd/%d/%b" % (directory, name)
            try:
                owners.write(path, stat.S_IFMT(os.lstat(path).st_mode), mark)
            except OSError:
                if pid != finished and os.path.exists(b"%d" % pid):
                    continue
            os.close(self._expected.pop(pid)[0])

    def _stat(self, pid: int, directory: int, address: int, flags: int, to: int, statx_mask: int = -1) -> Result:
        path, follow, status = _find(pid, directory, address, flags)
        mark, by_time = owners.read(path, status), owners.is_marked_by_time(status)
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
        kind = mark.device_kind or stat.S_IFMT(status.st_mode)
        struct.pack_into("H", data, mode_at, kind | stat.S_IMODE(status.st_mode) | mark.set_id)
        if by_time:
            modified, changed = STAT_TIMES if statx_mask < 0 else STATX_TIMES
            data[modified : modified + 16] = data[changed : changed + 16]
        tracee.write(pid, to, bytes(data))
        return 0

    def _chown(self, pid: int, directory: int, address: int, uid: int, gid: int, flags: int) -> Result:
        path, follow, status = _find(pid, directory, address, flags)
        me, old = self._identities[pid], owners.read(path, status)
        uid, gid = _changed((old.uid, old.gid), (uid, gid))
        if me.uid and not (me.uid == old.uid == uid and gid in (old.gid, me.gid, *me.groups)):
            return -errno.EPERM
        if old == owners.ROOT and (uid, gid) == (0, 0):
            return None
        os.chown(path, 0, 0, follow_symlinks=follow)  # As any chown, it clears setuid bits and capabilities.
        if stat.S_ISREG(status.st_mode) and owners.CAPABILITY in os.listxattr(path):
            os.removexattr(path, owners.CAPABILITY)
        owners.write(path, stat.S_IFMT(status.st_mode), old._replace(uid=uid, gid=gid, set_id=0), follow=follow)
        return 0

    def _chmod(self, pid: int, directory: int, address: int, mode: int, flags: int) -> Result:
        path, _, status = _find(pid, directory, address, flags)
        me, mark = self._identities[pid], owners.read(path, status)
        if me.uid not in (0, mark.uid) and stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR):
            return -errno.EPERM
        if stat.S_ISREG(status.st_mode) and mark.set_id != mode & owners.SET_ID:
            owners.write(path, stat.S_IFREG, mark._replace(set_id=mode & owners.SET_ID))
        return None

    def _open(self, pid: int, directory: int, address: int, flags: int) -> Result:
        if self._identities[pid].uid:
            if flags & os.O_TMPFILE == os.O_TMPFILE:
                return -errno.EOPNOTSUPP  # We could not find a file without a name.
            try:
                if not flags & os.O_EXCL and (refusal := self._check_writable(pid, directory, address)):
                    return refusal
            except FileNotFoundError:
                pass
        return self._create(pid, directory, address) if flags & os.O_CREAT else None

    def _check_writable(self, pid: int, directory: int, address: int) -> Result:
        if (me := self._identities[pid]).uid:
            name = tracee.text(pid, address)
            if not name.startswith((b"/dev/", b"/proc/")) and not _may_write(me, tracee.locate(pid, directory, name)):
                return -errno.EACCES
        return None

    def _create(self, pid: int, directory: int, address: int) -> Result:
        path = tracee.locate(pid, directory, tracee.text(pid, address).rstrip(b"/"))
        (parent, _, name), me = path.rpartition(b"/"), self._identities[pid]
        status = os.stat(parent)
        mark = Mark(me.uid, owners.read(parent, status).gid if status.st_mode & stat.S_ISGID else me.gid)
        if mark != owners.ROOT and not os.path.lexists(path):
            if not _may_write(me, parent):
                return -errno.EACCES
            self._expected[pid] = os.open(parent, os.O_PATH), name, mark
        return None

    def _mknod(self, pid: int, directory: int, address: int, mode: int, device: int) -> Result:
        me, kind = self._identities[pid], stat.S_IFMT(mode & 0xFFFF)
        if me.uid or kind not in (stat.S_IFCHR, stat.S_IFBLK):
            return self._create(pid, directory, address)
        path, device = tracee.locate(pid, directory, tracee.text(pid, address)), device & 0xFFFFFFFF
        os.mknod(path, stat.S_IFREG | stat.S_IMODE(mode & 0xFFFF))
        owners.write(path, stat.S_IFREG, Mark(0, me.gid, kind, os.major(device), os.minor(device)))
        return 0

    def _execute(self, pid: int, address: int) -> Result:
        path, _, status = _find(pid, AT_FDCWD, address, 0)
        me, mark = self._identities[pid], owners.read(path, status)
        uid = mark.uid if mark.set_id & stat.S_ISUID else me.uid
        gid = mark.gid if mark.set_id & stat.S_ISGID else me.gid
        if stat.S_ISREG(status.st_mode):
            self._identities[pid] = Identity((me.uids[0], uid, uid), (me.gids[0], gid, gid), me.groups)
        return None

    def _set_uids(self, pid: int, given: Sequence[int]) -> Result:
        me = self._identities[pid]
        uids = _after_setting(me.uids, given, privileged=not me.uid)
        if me.uid and not set(uids) <= set(me.uids):
            return -errno.EPERM
        self._identities[pid] = me._replace(uids=uids)
        return 0

    def _set_gids(self, pid: int, given: Sequence[int]) -> Result:
        # Never refused: setpriv changes its groups after its user, with capabilities that it has kept.
        me = self._identities[pid]
        self._identities[pid] = me._replace(gids=_after_setting(me.gids, given, privileged=not me.uid))
        return 0

    def _set_groups(self, pid: int, count: int, address: int) -> Result:
        groups = struct.unpack(f"{count}I", tracee.read(pid, address, 4 * count)) if count else ()
        self._identities[pid] = self._identities[pid]._replace(groups=tuple(sorted(groups)))
        return 0


def _find(pid: int, directory: int, address: int, flags: int) -> tuple[bytes, bool, os.stat_result]:
    """Return our path for a call's file, whether to follow a link at its end, and its status."""
    if not (name := tracee.text(pid, address)) and not flags & EMPTY_PATH:
        raise FileNotFoundError
    path, follow = tracee.locate(pid, directory, name), not (name and flags & NO_FOLLOW)
    return path, follow, os.stat(path, follow_symlinks=follow)


def _may_write(me: Identity, path: bytes) -> bool:
    status = os.stat(path)
    mark = owners.read(path, status)
    bit = stat.S_IWUSR if mark.uid == me.uid else stat.S_IWGRP if mark.gid in (me.gid, *me.groups) else stat.S_IWOTH
    return not me.uid or bool(status.st_mode & bit)


def _changed(old: Sequence[int], given: Sequence[int]) -> tuple[int, ...]:
    pairs = zip(old, (value & UNCHANGED for value in given), strict=True)
    return tuple(before if after == UNCHANGED else after for before, after in pairs)


def _after_setting(old: tuple[int, ...], given: Sequence[int], *, privileged: bool) -> tuple[int, ...]:
    """Return the real, effective and saved ids after a call with one, two or three of them; see credentials(7)."""
    if len(given) == 1:
        return _changed(old, [given[0]] * 3 if privileged else [UNCHANGED, given[0], UNCHANGED])
    if len(given) == 3:
        return _changed(old, given)
    real, effective = _changed(old[:2], given)
    keeps_saved = given[0] & UNCHANGED == UNCHANGED and given[1] & UNCHANGED in (UNCHANGED, old[0])
    return real, effective, old[2] if keeps_saved else effective


def _give_ids(pid: int, addresses: Sequence[int], ids: Sequence[int]) -> Result:
    for address, value in zip(addresses, ids, strict=False):
        tracee.write(pid, address, struct.pack("I", value))
    return 0


def _give_groups(pid: int, room: int, address: int, groups: Sequence[int]) -> Result:
    if room and room < len(groups):
        return -errno.EINVAL
    if room and groups:
        tracee.write(pid, address, struct.pack(f"{len(groups)}I", *groups))
    return len(groups)


def _keep_marks(pid: int, address: int) -> Result:
    """A program that copies a file's extended attributes must not copy its owner with them."""
    return 0 if tracee.text(pid, address) == owners.ATTRIBUTE.encode() else None


def _keep_time_mark(pid: int, directory: int, address: int) -> Result:
    return 0 if owners.is_marked_by_time(_find(pid, directory, address, NO_FOLLOW | EMPTY_PATH)[2]) else None


def _restart_after_signal(pid: int, address: int) -> Result:
    """Add SA_RESTART to a handler of SIGCHLD.

    A signal can interrupt a call that waits for us. Shells do not expect EINTR from stat(), and would take a program
    for missing whenever a child ends at the wrong moment. The calls in which they do wait for a child never restart.
    """
    (flags,) = struct.unpack("Q", tracee.read(pid, address + 8, 8))
    tracee.write(pid, address + 8, struct.pack("Q", flags | SA_RESTART))
    return None
