"""What a supervisor sees of a process that waits in a system call: its memory and its paths.

Every path here is relative to the host's /proc, which is the supervisor's working directory.
"""

import os

AT_FDCWD = -100
PATH_MAX = 4096
USUAL_PATH_LENGTH = 256
OWN_FILES = {b"/proc/self/": b"", b"/proc/thread-self/": b"", b"/dev/fd/": b"fd/"}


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


def umask(pid: int) -> int:
    with open(b"%d/status" % pid, "rb") as status:
        return int(status.read().partition(b"\nUmask:")[2].split()[0], 8)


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
