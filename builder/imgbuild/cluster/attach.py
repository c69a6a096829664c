"""Running a command inside a container as one of its processes: same namespaces, user, directory and variables.

This calls setns itself. Through nsenter, the container's LD_PRELOAD and LD_LIBRARY_PATH would act on a
program of the host.
"""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from imgbuild.cluster import terminal
from imgbuild.errors import Error
from imgbuild.runtimes.container import contained_process, foreign_namespaces

NOT_FOUND, NOT_RUNNABLE = 127, 126


def attach(pid: int, command: Sequence[str], force_terminal: bool = False) -> int:
    """Return the command's exit status. This process enters the container, so it cannot import modules afterwards."""
    process = contained_process(pid)
    try:
        pairs = (item.partition(b"=") for item in (process / "environ").read_bytes().split(b"\0"))
        environment = {name: value for name, equals, value in pairs if name and equals}
        _enter(process)
    except OSError as error:
        advice = "Attach as the user who started it. Docker's containers, and setuid Apptainer's, need root."
        raise Error(f"cannot enter the container of process {pid}: {error.strerror}", advice=advice) from error
    argv = list(command) or ["/bin/bash" if os.access("/bin/bash", os.X_OK) else "/bin/sh"]

    # A pseudo-terminal opened inside the container has a device name there, which `tty`, ssh and screen need.
    pty = None
    if force_terminal or (os.isatty(0) and os.isatty(1)):
        environment[b"TERM"] = os.environb.get(b"TERM") or environment.get(b"TERM") or b"xterm"
        with contextlib.suppress(OSError):
            pty = os.openpty()
            terminal.copy_size(pty[0])
    # A new process, because only children enter a PID namespace.
    if (child := os.fork()) == 0:
        _exec(argv, environment, pty)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: os.kill(child, number))
    for number in (signal.SIGINT, signal.SIGQUIT):  # The terminal sends these to the child as well.
        signal.signal(number, signal.SIG_IGN)
    if pty:
        os.close(pty[1])
        terminal.relay(pty[0], child)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return status if status >= 0 else 128 - status


def _enter(process: Path) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    waiting = {name: os.open(process / "ns" / name, os.O_RDONLY) for name in foreign_namespaces(process)}
    directory, root, cwd = (os.open(process / name, os.O_PATH) for name in (".", "root", "cwd"))
    if os.geteuid() == 0:
        os.setgroups(_ids(directory, "Groups"))
    # Two passes: root must join host-owned namespaces before the user namespace, and other users can only after it.
    for last_pass in (False, True):
        for name, descriptor in list(waiting.items()):
            if libc.setns(descriptor, 0) == 0:
                del waiting[name]
            elif last_pass:
                raise OSError(ctypes.get_errno(), f"{os.strerror(ctypes.get_errno())} ({name} namespace)")
    os.fchdir(root)
    os.chroot(".")
    os.fchdir(cwd)
    # Read after setns, so that these are the IDs inside the container's user namespace.
    os.setresgid(*_ids(directory, "Gid")[:3])
    os.setresuid(*_ids(directory, "Uid")[:3])


def _ids(directory: int, field: str) -> list[int]:
    with os.fdopen(os.open("status", os.O_RDONLY, dir_fd=directory), "rb") as status:
        line = next(line for line in status if line.startswith(f"{field}:".encode()))
    return [int(word) for word in line.split()[1:]]


def _exec(argv: list[str], environment: dict[bytes, bytes], pty: tuple[int, int] | None) -> NoReturn:
    try:
        if pty:
            os.login_tty(pty[1])
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that would be inherited.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(argv[0], argv, environment)
    except OSError as error:
        print(f"error: cannot run {argv[0]} in the container: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_RUNNABLE)
