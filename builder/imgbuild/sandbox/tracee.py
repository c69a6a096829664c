"""What a supervisor sees of a process that waits in a system call: its memory, its paths and its pretended user.

Every path here is relative to the host's /proc, which is the supervisor's working directory.
"""

import os
import resource
from typing import NamedTuple

AT_FDCWD = -100
PATH_MAX = 4096
USUAL_PATH_LENGTH = 256
# Linux no longer uses this limit, but children still inherit it. So it can say who a process pretends to be.
RLIMIT_LOCKS = 10
FIRST_TOKEN = 1_000_000
OWN_FILES = {b"/proc/self/": b"", b"/proc/thread-self/": b"", b"/dev/fd/": b"fd/"}


class Identity(NamedTuple):
    uids: tuple[int, ...] = (0, 0, 0)  # real, effective, saved
    gids: tuple[int, ...] = (0, 0, 0)
    groups: tuple[int, ...] = ()

    @property
    def uid(self) -> int:
        return self.uids[1]

    @property
    def gid(self) -> int:
        return self.gids[1]


class Identities:
    """Who each process pretends to be. The first identity is everyone's, until a process changes its own."""

    def __init__(self, first: Identity) -> None:
        self._known = [first]

    def __getitem__(self, pid: int) -> Identity:
        if len(self._known) == 1:
            return self._known[0]
        index = resource.prlimit(pid, RLIMIT_LOCKS)[0] - FIRST_TOKEN
        return self._known[index if 0 <= index < len(self._known) else 0]

    def __setitem__(self, pid: int, identity: Identity) -> None:
        if identity != self[pid]:
            if identity not in self._known:
                self._known.append(identity)
            hard = resource.prlimit(pid, RLIMIT_LOCKS)[1]
            resource.prlimit(pid, RLIMIT_LOCKS, (FIRST_TOKEN + self._known.index(identity), hard))


def signed(argument: int) -> int:
    """Return a C `int`. The upper half of its register may hold anything."""
    return (argument + (1 << 31)) % (1 << 32) - (1 << 31)


def read(pid: int, address: int, size: int) -> bytes:
    memory = os.open(b"%d/mem" % pid, os.O_RDONLY)
    try:
        return os.pread(memory, size, address)
    finally:
        os.close(memory)


def write(pid: int, address: int, data: bytes) -> None:
    memory = os.open(b"%d/mem" % pid, os.O_WRONLY)
    try:
        os.pwrite(memory, data, address)
    finally:
        os.close(memory)


def text(pid: int, address: int) -> bytes:
    found, end, _ = read(pid, address, USUAL_PATH_LENGTH).partition(b"\0") if address else (b"", b"\0", b"")
    return found if end else read(pid, address, PATH_MAX).partition(b"\0")[0]


def locate(pid: int, directory: int, name: bytes) -> bytes:
    """Return our path for what a process calls `name` in the descriptor `directory`. No name is the descriptor."""
    if name.startswith(b"/"):
        if name.startswith((b"/proc/", b"/dev/")):
            for prefix, replacement in OWN_FILES.items():
                if name.startswith(prefix):
                    return b"%d/%b%b" % (pid, replacement, name.removeprefix(prefix))
        return b"%d/root%b" % (pid, name)
    directory = signed(directory)
    start = b"%d/cwd" % pid if directory == AT_FDCWD else b"%d/fd/%d" % (pid, directory)
    return start + b"/" + name if name else start
