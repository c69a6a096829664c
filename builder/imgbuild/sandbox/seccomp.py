"""Linux's seccomp: filters that answer some system calls themselves, or pass them to a supervisor.

A filter is classic BPF over `struct seccomp_data`: the call's number at offset 0, the architecture at 4, and six
arguments of 8 bytes from 16. See seccomp(2) and seccomp_unotify(2).
"""

import ctypes
import fcntl
import os
import select
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

ALLOW, NOTIFY, ERRNO = 0x7FFF0000, 0x7FC00000, 0x00050000  # ERRNO alone makes the call return 0.
LOAD, IF_EQUAL, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
INSTRUCTION = struct.Struct("HBBI")
SET_FILTER = 1
# Without SPEC_ALLOW, older kernels turn on a Spectre mitigation that slows every step down.
SPEC_ALLOW, NEW_LISTENER = 4, 8
RECEIVE, SEND, SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
WAKE_ON_SAME_CORE = 1
NOTIFICATION = struct.Struct("QI4xi12x6q")  # its ID, the thread, the call's number, its arguments
RESPONSE = struct.Struct("QqiI")  # the ID, the result, a negated errno, flags
CONTINUE = 1


class Architecture(NamedTuple):
    audit: int
    calls: str  # Each is NAME=NUMBER.
    stat_layout: tuple[int, int, int]  # The size of `struct stat`, and the offsets of st_mode and st_uid.


ARCHITECTURES = {
    "x86_64": Architecture(
        0xC000003E,
        """open=2 stat=4 fstat=5 lstat=6 rt_sigaction=13 access=21 execve=59 fsync=74 fdatasync=75 rename=82
        mkdir=83 creat=85 link=86 symlink=88 chmod=90 fchmod=91 chown=92 fchown=93 lchown=94 getuid=102 getgid=104
        setuid=105 setgid=106 geteuid=107 getegid=108 setreuid=113 setregid=114 getgroups=115 setgroups=116
        setresuid=117 getresuid=118 setresgid=119 getresgid=120 setfsuid=122 setfsgid=123 capset=126 mknod=133
        setrlimit=160 sync=162 setxattr=188 lsetxattr=189 fsetxattr=190 openat=257 mkdirat=258 mknodat=259
        fchownat=260 newfstatat=262 renameat=264 linkat=265 symlinkat=266 fchmodat=268 faccessat=269
        sync_file_range=277 utimensat=280 prlimit64=302 syncfs=306 renameat2=316 seccomp=317 statx=332
        io_uring_setup=425 pidfd_open=434 openat2=437 faccessat2=439 fchmodat2=452 truncate=76 chdir=80 rmdir=84
        unlink=87 readlink=89 prctl=157 getxattr=191 lgetxattr=192 fgetxattr=193 removexattr=197 lremovexattr=198
        fremovexattr=199 unlinkat=263 readlinkat=267 execveat=322""",
        (144, 24, 28),
    ),
    "aarch64": Architecture(
        0xC00000B7,
        """setxattr=5 lsetxattr=6 fsetxattr=7 mknodat=33 mkdirat=34 symlinkat=36 linkat=37 renameat=38 faccessat=48
        fchmod=52 fchmodat=53 fchownat=54 fchown=55 openat=56 newfstatat=79 fstat=80 sync=81 fsync=82 fdatasync=83
        sync_file_range=84 utimensat=88 capset=91 rt_sigaction=134 setregid=143 setgid=144 setreuid=145 setuid=146
        setresuid=147 getresuid=148 setresgid=149 getresgid=150 setfsuid=151 setfsgid=152 getgroups=158
        setgroups=159 setrlimit=164 getuid=174 geteuid=175 getgid=176 getegid=177 execve=221 prlimit64=261
        syncfs=267 renameat2=276 seccomp=277 statx=291 io_uring_setup=425 pidfd_open=434 openat2=437 faccessat2=439
        fchmodat2=452 getxattr=8 lgetxattr=9 fgetxattr=10 removexattr=14 lremovexattr=15 fremovexattr=16 unlinkat=35
        truncate=45 chdir=49 readlinkat=78 prctl=167 execveat=281""",
        (128, 16, 24),
    ),
}
NATIVE = ARCHITECTURES.get(os.uname().machine, Architecture(0, "", (0, 0, 0)))
NUMBERS = {name: int(number) for name, _, number in (pair.partition("=") for pair in NATIVE.calls.split())}
LIBC = ctypes.CDLL(None, use_errno=True)

Condition = tuple[int, int, int]  # an argument's index, IF_EQUAL or IF_ANY_BIT, and a value for its lower half
Rule = tuple[str, int, Sequence[Condition]]  # a call's name, an action, and what must hold for it
Handler = Callable[[int, int, Sequence[int]], int | None]


class Refused(Exception):
    """The call fails, as it would if the ids were real."""

    def __init__(self, errno: int) -> None:
        self.errno = errno


def libc(name: str, *arguments: object) -> int:
    """Call a function of the C library, and raise OSError if it fails."""
    converted = (os.fsencode(value) if isinstance(value, str) else value for value in arguments)
    result: int = getattr(LIBC, name)(*(ctypes.c_long(v) if isinstance(v, int) else v for v in converted))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def system_call(name: str, *arguments: object) -> int:
    return libc("syscall", NUMBERS.get(name, -1), *arguments)


def install(rules: Iterable[Rule], *, listen: bool = False) -> int:
    """Filter this process and its descendants. With `listen`, return the descriptor that `serve` takes."""
    program = [(LOAD, 0, 0, 4), (IF_EQUAL, 1, 0, NATIVE.audit), (RETURN, 0, 0, ALLOW)]
    for name, action, conditions in rules:
        if name in NUMBERS:
            tests = [(0, IF_EQUAL, NUMBERS[name]), *((16 + 8 * index, how, value) for index, how, value in conditions)]
            for left, (offset, how, value) in zip(range(len(tests), 0, -1), tests, strict=True):
                program += [(LOAD, 0, 0, offset), (how, 0, 2 * left - 1, value)]  # A mismatch skips to the next rule.
            program.append((RETURN, 0, 0, action))
    program.append((RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(INSTRUCTION.pack(*instruction) for instruction in program))
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    return system_call("seccomp", SET_FILTER, SPEC_ALLOW | (NEW_LISTENER if listen else 0), described)


def serve(listener: int, pid: int, handle: Handler) -> None:
    """Answer notifications until the process `pid` ends.

    `handle` gets the thread, the call's number and its arguments. It returns the call's result, which is a negated
    errno for a failure, or None to have the kernel make the call.
    """
    try:  # From Linux 6.6 on, this saves a wake-up of another core for each call.
        fcntl.ioctl(listener, SET_FLAGS, WAKE_ON_SAME_CORE)
    except OSError:
        pass
    poller = select.poll()
    for descriptor in (listener, system_call("pidfd_open", pid, 0)):
        poller.register(descriptor, select.POLLIN)
    while poller.poll() == [(listener, select.POLLIN)]:
        try:
            key, thread, number, *arguments = NOTIFICATION.unpack(fcntl.ioctl(listener, RECEIVE, bytes(80)))
            if (result := handle(thread, number, arguments)) is None:
                fcntl.ioctl(listener, SEND, RESPONSE.pack(key, 0, 0, CONTINUE))
            else:
                fcntl.ioctl(listener, SEND, RESPONSE.pack(key, max(result, 0), min(result, 0), 0))
        except (FileNotFoundError, InterruptedError):
            continue  # A signal has interrupted the caller.
