"""namespace.py [--user] ROOT COMMAND...: runs a command that sees only ROOT, and no network or other process.

This is a program of its own, and needs only the standard library. `--user` makes the user namespace too;
without it, the caller is root in one already.
"""

import contextlib
import ctypes
import os
import socket
import sys
from pathlib import Path
from typing import NoReturn

NEW_USER = 0x10000000
NEW_OTHERS = 0x00020000 | 0x04000000 | 0x08000000 | 0x20000000 | 0x40000000  # mount, UTS, IPC, PID, network
BIND, RECURSIVE, PRIVATE = 0x1000, 0x4000, 0x40000
NO_SUID_DEVICES_OR_PROGRAMS = 0x2 | 0x4 | 0x8
DETACH = 2
DEVICES = ("null", "zero", "full", "random", "urandom")
LINKS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}


def call(name: str, *arguments: str | int | None) -> None:
    converted = (os.fsencode(value) if isinstance(value, str) else value for value in arguments)
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*converted):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def become_root() -> None:
    maps = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
    call("unshare", NEW_USER)
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)


def confine(root: str) -> None:
    call("mount", None, "/", None, RECURSIVE | PRIVATE, None)
    call("mount", root, root, None, BIND, None)
    os.chdir(root)
    call("mount", "tmpfs", "dev", "tmpfs", 0, "mode=755")
    for name in DEVICES:
        Path("dev", name).touch()
        call("mount", f"/dev/{name}", f"dev/{name}", None, BIND, None)
    for name, number in LINKS.items():
        Path("dev", name).symlink_to(f"/proc/self/fd{number}")
    Path("dev/shm").mkdir()
    # Inside another container the kernel may refuse this, and few start-up files miss it.
    with contextlib.suppress(OSError):
        call("mount", "proc", "proc", "proc", NO_SUID_DEVICES_OR_PROGRAMS, None)
    # Baking skips every value that contains the hostname, so it must not be a common word.
    socket.sethostname("imgbuild-capture")
    # Unlike chroot, this leaves no way back to the host's files.
    call("pivot_root", ".", ".")
    call("umount2", ".", DETACH)
    os.chdir("/")


def main(words: list[str]) -> NoReturn:
    if words[0] == "--user":
        become_root()
        del words[0]
    call("unshare", NEW_OTHERS)
    if first_process := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(first_process, 0)[1]))
    confine(words[0])
    os.execve(words[1], words[1:], {})


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except OSError as error:
        sys.exit(f"{error.filename or ''} {error.strerror}".strip())
