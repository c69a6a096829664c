"""Several users in a namespace that has one uid.

A seccomp filter sends us the calls that depend on a file's owner or a process's user. We keep owners as marks on the
files, and answer as the kernel would if the ids were real. Unlike fakeroot(1), this works for static programs.
"""

import errno
import os
import signal
import stat
import struct
from collections.abc import Callable, Sequence

from imgbuild.sandbox import seccomp, tracee
from imgbuild.sandbox.files import EFFECTIVE_IDS, EMPTY_PATH, FOLLOW, NO_FOLLOW, At, FileCalls
from imgbuild.sandbox.identity import RLIMIT_LOCKS, Identities, Identity, give_ids
from imgbuild.sandbox.seccomp import ERRNO, IF_ANY_BIT, IF_EQUAL, NOTIFY, Condition, Refused, Rule
from imgbuild.sandbox.tracee import AT_FDCWD, signed

NOT_NULL = 0xFFFFFFFF
SA_RESTART = 0x10000000
SET_KEEP_CAPABILITIES = 8
# What a step writes is copied into a layer as soon as it ends, so it need not wait for the disk.
NO_WAITING: list[Rule] = [(name, ERRNO, ()) for name in ("fsync", "fdatasync", "sync", "syncfs", "sync_file_range")]
ONLY_WHEN: dict[str, list[Condition]] = {
    "rt_sigaction": [(0, IF_EQUAL, signal.SIGCHLD), (1, IF_ANY_BIT, NOT_NULL)],
    "prctl": [(0, IF_EQUAL, SET_KEEP_CAPABILITIES), (1, IF_EQUAL, 1)],
}
# Where only root is at work, these need no check. Opening files is a tenth of a quick rebuild's time.
ROOT_NEEDS_NONE = (
    "access",
    "faccessat",
    "faccessat2",
    "chdir",
    "truncate",
    "readlink",
    "readlinkat",
    "unlink",
    "unlinkat",
)
ROOT_ONLY_WHEN: dict[str, list[Condition]] = {
    "open": [(1, IF_ANY_BIT, os.O_CREAT)],
    "openat": [(2, IF_ANY_BIT, os.O_CREAT)],
    "utimensat": [(3, IF_ANY_BIT, NO_FOLLOW)],
}
WITHOUT_SUPERVISOR: list[Rule] = [
    # These would get past us. Programs fall back on the older calls, as they do under Docker.
    *((name, ERRNO | errno.ENOSYS, ()) for name in ("openat2", "io_uring_setup")),
    # PAM resets every limit, and with this one the process's identity.
    ("setrlimit", ERRNO, [(0, IF_EQUAL, RLIMIT_LOCKS)]),
    ("prlimit64", ERRNO, [(1, IF_EQUAL, RLIMIT_LOCKS), (2, IF_ANY_BIT, NOT_NULL)]),
    *NO_WAITING,
]

Handlers = dict[str, Callable[[int, Sequence[int]], int | None]]  # Each takes the thread and the call's arguments.


class Supervisor:
    def __init__(self, first: Identity, *, only_root: bool = False) -> None:
        self._only_root = only_root
        who = Identities(first)
        self._files = FileCalls(who)
        self.handlers = _file_calls(self._files) | _attribute_calls(self._files) | _identity_calls(who)
        self._by_number = {seccomp.NUMBERS.get(name): handler for name, handler in self.handlers.items()}

    def rules(self) -> list[Rule]:
        names = (name for name in self.handlers if not (self._only_root and name in ROOT_NEEDS_NONE))
        conditions = ONLY_WHEN | (ROOT_ONLY_WHEN if self._only_root else {})
        return [*((name, NOTIFY, conditions.get(name, ())) for name in names), *WITHOUT_SUPERVISOR]

    def handle(self, pid: int, number: int, arguments: Sequence[int]) -> int | None:
        if self._files.expected:
            self._files.mark_new_files(finished=pid)
        try:
            return self._by_number[number](pid, arguments)
        except Refused as refusal:
            return -refusal.errno
        except (OSError, OverflowError, struct.error):
            return None  # The kernel finds the same fault, and reports it.

    def finish(self) -> None:
        self._files.mark_new_files()


def by_name(address: int) -> At:
    return AT_FDCWD, address, 0


def link_itself(address: int) -> At:
    return AT_FDCWD, address, NO_FOLLOW


def by_descriptor(descriptor: int) -> At:
    return descriptor, 0, EMPTY_PATH


def _file_calls(files: FileCalls) -> Handlers:
    return {
        "stat": lambda pid, a: files.stat(pid, by_name(a[0]), a[1]),
        "lstat": lambda pid, a: files.stat(pid, link_itself(a[0]), a[1]),
        "fstat": lambda pid, a: files.stat(pid, by_descriptor(a[0]), a[1]),
        "newfstatat": lambda pid, a: files.stat(pid, (a[0], a[1], a[3]), a[2]),
        "statx": lambda pid, a: files.stat(pid, (a[0], a[1], a[2]), a[4], statx_mask=a[3]),
        "chown": lambda pid, a: files.chown(pid, by_name(a[0]), a[1], a[2]),
        "lchown": lambda pid, a: files.chown(pid, link_itself(a[0]), a[1], a[2]),
        "fchown": lambda pid, a: files.chown(pid, by_descriptor(a[0]), a[1], a[2]),
        "fchownat": lambda pid, a: files.chown(pid, (a[0], a[1], a[4]), a[2], a[3]),
        "chmod": lambda pid, a: files.chmod(pid, by_name(a[0]), a[1]),
        "fchmod": lambda pid, a: files.chmod(pid, by_descriptor(a[0]), a[1]),
        "fchmodat": lambda pid, a: files.chmod(pid, (a[0], a[1], 0), a[2]),
        "fchmodat2": lambda pid, a: files.chmod(pid, (a[0], a[1], a[3]), a[2]),
        "open": lambda pid, a: files.open(pid, AT_FDCWD, *a[:3]),
        "creat": lambda pid, a: files.open(pid, AT_FDCWD, a[0], os.O_CREAT | os.O_WRONLY, a[1]),
        "openat": lambda pid, a: files.open(pid, *a[:4]),
        "mkdir": lambda pid, a: files.create(pid, AT_FDCWD, *a[:2]),
        "mkdirat": lambda pid, a: files.create(pid, *a[:3]),
        "symlink": lambda pid, a: files.create(pid, AT_FDCWD, a[1], 0),
        "symlinkat": lambda pid, a: files.create(pid, a[1], a[2], 0),
        "mknod": lambda pid, a: files.mknod(pid, AT_FDCWD, *a[:3]),
        "mknodat": lambda pid, a: files.mknod(pid, *a[:4]),
        "access": lambda pid, a: files.access(pid, by_name(a[0]), a[1], real=True),
        "faccessat": lambda pid, a: files.access(pid, (a[0], a[1], 0), a[2], real=True),
        "faccessat2": lambda pid, a: files.access(pid, (a[0], a[1], a[3]), a[2], real=not a[3] & EFFECTIVE_IDS),
        "chdir": lambda pid, a: files.access(pid, by_name(a[0]), os.X_OK, kind=stat.S_IFDIR),
        "truncate": lambda pid, a: files.access(pid, by_name(a[0]), os.W_OK, kind=stat.S_IFREG),
        "readlink": lambda pid, a: files.access(pid, link_itself(a[0]), 0),
        "readlinkat": lambda pid, a: files.access(pid, (a[0], a[1], NO_FOLLOW), 0),
        "unlink": lambda pid, a: files.remove(pid, AT_FDCWD, a[0]),
        "rmdir": lambda pid, a: files.remove(pid, AT_FDCWD, a[0]),
        "unlinkat": lambda pid, a: files.remove(pid, a[0], a[1]),
        "rename": lambda pid, a: files.rename(pid, link_itself(a[0]), link_itself(a[1]), 0),
        "renameat": lambda pid, a: files.rename(pid, (a[0], a[1], NO_FOLLOW), (a[2], a[3], NO_FOLLOW), 0),
        "renameat2": lambda pid, a: files.rename(pid, (a[0], a[1], NO_FOLLOW), (a[2], a[3], NO_FOLLOW), a[4]),
        "link": lambda pid, a: files.link(pid, link_itself(a[0]), link_itself(a[1])),
        "linkat": lambda pid, a: files.link(
            pid, (a[0], a[1], a[4] if a[4] & FOLLOW else a[4] | NO_FOLLOW), (a[2], a[3], NO_FOLLOW)
        ),
        "utimensat": lambda pid, a: files.set_times(pid, (a[0], a[1], a[3] if a[1] else EMPTY_PATH), a[2]),
        "execve": lambda pid, a: files.execute(pid, by_name(a[0])),
        "execveat": lambda pid, a: files.execute(pid, (a[0], a[1], a[4])),
    }


def _attribute_calls(files: FileCalls) -> Handlers:
    def forms(prefix: str, at: Callable[[int], At]) -> Handlers:
        return {
            f"{prefix}getxattr": lambda pid, a: files.get_attribute(pid, at(a[0]), *a[1:4]),
            f"{prefix}setxattr": lambda pid, a: files.set_attribute(pid, at(a[0]), *a[1:4]),
            f"{prefix}removexattr": lambda pid, a: files.set_attribute(pid, at(a[0]), a[1]),
        }

    return forms("", by_name) | forms("l", link_itself) | forms("f", by_descriptor)


def _identity_calls(who: Identities) -> Handlers:
    return {
        "getuid": lambda pid, a: who[pid].uids[0],
        "geteuid": lambda pid, a: who[pid].uids[1],
        "getgid": lambda pid, a: who[pid].gids[0],
        "getegid": lambda pid, a: who[pid].gids[1],
        "getresuid": lambda pid, a: give_ids(pid, a, who[pid].uids),
        "getresgid": lambda pid, a: give_ids(pid, a, who[pid].gids),
        "getgroups": lambda pid, a: who.give_groups(pid, signed(a[0]), a[1]),
        "setgroups": lambda pid, a: who.set_groups(pid, signed(a[0]), a[1]),
        "setuid": lambda pid, a: who.set_ids(pid, "uids", a[:1]),
        "setreuid": lambda pid, a: who.set_ids(pid, "uids", a[:2]),
        "setresuid": lambda pid, a: who.set_ids(pid, "uids", a[:3]),
        "setfsuid": lambda pid, a: who.set_file_id(pid, "uids", a[0]),
        "setgid": lambda pid, a: who.set_ids(pid, "gids", a[:1]),
        "setregid": lambda pid, a: who.set_ids(pid, "gids", a[:2]),
        "setresgid": lambda pid, a: who.set_ids(pid, "gids", a[:3]),
        "setfsgid": lambda pid, a: who.set_file_id(pid, "gids", a[0]),
        "prctl": lambda pid, a: who.keep_capabilities(pid),
        "rt_sigaction": lambda pid, a: _restart_after_signal(pid, a[1]),
    }


def _restart_after_signal(pid: int, address: int) -> None:
    """Add SA_RESTART to a handler of SIGCHLD.

    A signal can interrupt a call that waits for us. Shells do not expect EINTR from stat(), and would take a program
    for missing whenever a child ends at the wrong moment. The calls in which they do wait for a child never restart.
    """
    (flags,) = struct.unpack("Q", tracee.read(pid, address + 8, 8))
    tracee.write(pid, address + 8, struct.pack("Q", flags | SA_RESTART))
