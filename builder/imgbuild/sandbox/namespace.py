"""Runs a command in Linux namespaces, where it sees one directory tree and no other process.

This is a program of its own, which `runtimes/sandbox.py` starts for every step. So it imports little, to start quickly.
"""

import errno
import fcntl
import marshal
import os
import signal
import socket
import stat
import struct
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from imgbuild.sandbox import fakeroot, ownerless, seccomp
from imgbuild.sandbox.identity import Identity
from imgbuild.sandbox.seccomp import libc
from imgbuild.system import owners

NEW_USER, NEW_NETWORK, NEW_MOUNTS = 0x10000000, 0x40000000, 0x00020000
NEW_OTHERS = NEW_MOUNTS | 0x04000000 | 0x08000000 | 0x20000000  # UTS, IPC, PID
READ_ONLY, REMOUNT, BIND, RECURSIVE, PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
NO_SUID_DEVICES_OR_PROGRAMS = 0x2 | 0x4 | 0x8
DETACH = 2
SET_PARENT_DEATH_SIGNAL, DROP_CAPABILITY, READ_CAPABILITY = 1, 24, 23
DOCKERS_CAPABILITIES = (0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, 29, 31)  # Without CAP_MKNOD.
SET_INTERFACE_FLAGS, UP_LOOPBACK_RUNNING = 0x8914, 0x49
DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
LINKS = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx"}
LINKS |= {name: f"/proc/self/fd/{number}" for number, name in enumerate(("stdin", "stdout", "stderr"))}
HOSTNAME = "imgbuild-sandbox"  # Baking skips every value that contains it, so it must not be a common word.
CANNOT_START = 127
CANNOT_FORK = "imgbuild: the sandbox cannot fork"


class Request(NamedTuple):
    root: str  # It has the directories dev, proc and sys.
    argv: Sequence[str]  # With none, the sandbox only tries out what the request asks for.
    env: Mapping[str, str] = {}
    workdir: str = "/"
    user: tuple[int, int, tuple[int, ...]] = (0, 0, ())  # uid, gid, further groups
    network: bool = False
    # The host's files, each with where it appears and whether it may be changed. Those places must exist.
    mounts: Sequence[tuple[str, str, bool]] = ()
    # If given, `root` becomes an overlay: of an upper directory, a work directory, and lower ones from the top down.
    overlay: Sequence[str] = ()
    keeps_owners: bool = False
    may_change_user: bool = True  # If not, and `user` is root, the supervisor has less to check.
    owners_log: str = ""  # If it keeps none: a file for `ownerless.Watcher`.
    # If not, the command is an ordinary process of `user`, with a read-only root. Missing mount points are made.
    isolated: bool = True


def main() -> NoReturn:
    """The arguments are [--user] FILE [MOUNTS COMMAND...].

    Without --user, the caller is root in a user namespace already. MOUNTS is SOURCE:TARGET:MODE,... and adds to FILE's.
    """
    needs_namespace = sys.argv[1] == "--user"
    name, *more = sys.argv[1 + needs_namespace :]
    with open(name, "rb") as file:
        request = Request(*marshal.load(file))
    if more:
        mounts = [(source, target, mode == "rw") for source, target, mode in (m.split(":") for m in more[0].split(","))]
        request = request._replace(mounts=[*request.mounts, *mounts], argv=more[1:])
    sys.path.clear()  # Soon these paths lead into the image.
    try:
        if needs_namespace:
            _become_root()
        if not request.isolated:
            _only_change_root(request)
        libc("prctl", SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        libc("unshare", NEW_OTHERS | (0 if request.network else NEW_NETWORK))
        os._exit(_supervise(request))
    except OSError as error:
        _fail(error)


def _fail(error: OSError) -> NoReturn:
    text = CANNOT_FORK if error.errno == errno.EAGAIN else f"{os.fsdecode(error.filename or '')} {error.strerror}"
    os.write(2, os.fsencode(f"{text.strip()}\n"))
    os._exit(CANNOT_START)


def _become_root() -> None:
    try:
        _map_ids(0, 0)
    except OSError:
        if os.geteuid():  # Root can do without.
            raise


def _map_ids(uid: int, gid: int) -> None:
    """Enter a new user namespace, in which we have these ids."""
    maps = {"setgroups": "deny", "uid_map": f"{uid} {os.geteuid()} 1", "gid_map": f"{gid} {os.getegid()} 1"}
    libc("unshare", NEW_USER)
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "wb", 0) as file:
            file.write(text.encode())


def _supervise(request: Request) -> int:
    """Start the namespace's first process, answer its system calls from outside, and return its exit status."""
    uid, gid, groups = request.user
    supervisor: fakeroot.Supervisor | ownerless.Watcher | None = None
    if request.keeps_owners:
        supervisor = fakeroot.Supervisor(
            Identity((uid,) * 4, (gid,) * 4, groups), only_root=not (uid or request.may_change_user)
        )
    elif request.owners_log:
        supervisor = ownerless.Watcher(request.owners_log)
    processes = os.open("/proc", os.O_PATH)
    ours, theirs = socket.socketpair()
    os.umask(0o022)
    if not (child := os.fork()):
        os.close(processes)
        libc("prctl", SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        _confine(request)
        if not request.keeps_owners and (uid, gid) != (0, 0):
            _map_ids(uid, gid)
        if supervisor:
            socket.send_fds(theirs, [b"."], [listener := seccomp.install(supervisor.rules(), listen=True)])
            os.close(listener)
        elif seccomp.NUMBERS:
            seccomp.install(ownerless.NOT_WATCHING)
        _start(request)
    theirs.close()
    if supervisor and (listeners := socket.recv_fds(ours, 1, 1)[1]):
        os.fchdir(processes)
        seccomp.serve(listeners[0], child, supervisor.handle)
        supervisor.finish()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return status if status >= 0 else 128 - status


def _only_change_root(request: Request) -> NoReturn:
    libc("unshare", NEW_MOUNTS)
    if request.overlay:  # One request may be run twice, and a volatile overlay's work directory serves only once.
        upper, work, *lower = request.overlay
        os.mkdir(work := f"{work}/{os.getpid()}")
        request = request._replace(overlay=[upper, work, *lower])
    _enter_root(request)
    for source, target, writable in request.mounts:
        if not os.path.exists(point := f".{_resolved(target)}"):
            os.makedirs(point if os.path.isdir(source) else os.path.dirname(point), exist_ok=True)
            if not os.path.isdir(source):
                os.close(os.open(point, os.O_CREAT, 0o644))
        _bind(source, point, writable=writable)
    _make_read_only(".")
    _leave_host(request)
    if request.user[:2] != (0, 0):
        _map_ids(*request.user[:2])
    _exec(request)


def _resolved(path: str) -> str:
    """Follow links as a process will, once the current directory is its root."""
    host, root = os.open("/", os.O_PATH), os.open(".", os.O_PATH)
    os.chroot(".")
    try:
        return os.path.realpath(path)
    finally:
        os.fchdir(host)
        os.chroot(".")
        os.fchdir(root)


def _enter_root(request: Request) -> None:
    libc("mount", None, "/", None, RECURSIVE | PRIVATE, None)
    if request.overlay:
        _mount_overlay(request.root, request.overlay)
    else:
        libc("mount", request.root, request.root, None, BIND, None)
    os.chdir(request.root)


def _confine(request: Request) -> None:
    _enter_root(request)
    _mount_devices()
    _mount_proc()
    with open("/proc/self/mounts", errors="surrogateescape") as table:
        mount_points = [line.split()[1] for line in table]
    for source, target, writable in request.mounts:
        _bind(source, f".{target}", writable=writable)
        for inner in (point for point in mount_points if not writable and point.startswith(f"{source}/")):
            if os.access(inner, os.W_OK):
                _make_read_only(f".{target}{inner.removeprefix(source)}")
    socket.sethostname(HOSTNAME)
    if not request.network:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP_LOOPBACK_RUNNING))
    _leave_host(request)


def _leave_host(request: Request) -> None:
    # Unlike chroot, this leaves no way back to the host's files.
    libc("pivot_root", ".", ".")
    libc("umount2", ".", DETACH)
    os.chdir(request.workdir)


def _mount_overlay(root: str, directories: Sequence[str]) -> None:
    # The options have room for 4 kB, and no way to quote a path. Descriptors' numbers need neither.
    upper, work, *lower = descriptors = [os.open(directory, os.O_PATH) for directory in directories]
    os.chdir("/proc/self/fd")
    # Without `volatile`, the end of a step would wait for the disk.
    options = f"lowerdir={':'.join(map(str, lower))},upperdir={upper},workdir={work},userxattr,volatile"
    libc("mount", "overlay", root, "overlay", 0, options)
    for descriptor in descriptors:
        os.close(descriptor)


def _mount_devices() -> None:
    libc("mount", "tmpfs", "dev", "tmpfs", 0, "mode=755")
    for name in DEVICES:
        os.mknod(f"dev/{name}")
        _bind(f"/dev/{name}", f"dev/{name}", writable=False)  # Its content can still be written, but not its mode.
    for name, target in LINKS.items():
        os.symlink(target, f"dev/{name}")
    for name, kind, options in (("shm", "tmpfs", "mode=1777"), ("pts", "devpts", "newinstance,ptmxmode=0666")):
        os.mkdir(f"dev/{name}")
        libc("mount", kind, f"dev/{name}", kind, 0, options)


def _mount_proc() -> None:
    try:
        libc("mount", "proc", "proc", "proc", NO_SUID_DEVICES_OR_PROGRAMS, None)
    except PermissionError:
        return  # Inside another container the kernel may refuse this, and many steps do not miss it.
    # When root runs imgbuild, a step could otherwise change the host's kernel settings.
    for path in ("proc/sys", "proc/sysrq-trigger", "proc/irq", "proc/bus"):
        if os.path.exists(path):
            _bind(path, path, writable=False)


def _bind(source: str, target: str, *, writable: bool) -> None:
    libc("mount", source, target, None, BIND | RECURSIVE, None)
    if not writable:
        _make_read_only(target)


def _make_read_only(target: str) -> None:
    # In a user namespace, the flags that the host has set must be repeated.
    locked = os.statvfs(target).f_flag & NO_SUID_DEVICES_OR_PROGRAMS
    libc("mount", None, target, None, REMOUNT | BIND | READ_ONLY | locked, None)


def _start(request: Request) -> NoReturn:
    for capability in range(64):
        if capability not in DOCKERS_CAPABILITIES and seccomp.LIBC.prctl(READ_CAPABILITY, capability) > 0:
            libc("prctl", DROP_CAPABILITY, capability)
    if not request.argv:
        os._exit(0 if _works(request) else 1)
    _exec(request)


def _exec(request: Request) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(request.argv[0], list(request.argv), request.env)
    except OSError as error:
        _fail(error)


def _works(request: Request) -> bool:
    """Try what some kernels and filesystems get wrong without refusing to start."""
    if request.overlay:  # Its lower directory has /trial/file.
        os.unlink("/trial/file")
        os.rmdir("/trial")
        os.mkdir("/trial")
        if os.listdir("/trial"):
            return False
    if not request.keeps_owners:
        os.chown("/", 1, 2)  # For the log, which stays empty if another filter answers first.
        return True
    os.symlink("proc", "/link")
    os.mknod("/file", stat.S_IFREG | 0o644)
    for path in ("/link", "/file"):
        os.lchown(path, 1, 2)
    return owners.ATTRIBUTE in os.listxattr("/file") and os.lstat("/link")[4:6] == os.lstat("/file")[4:6] == (1, 2)
