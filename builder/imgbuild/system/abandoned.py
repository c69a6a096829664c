"""Temporary files have their process in their names, so that a later run can tell which a killed one has left."""

import os
import re
import socket
import time
from pathlib import Path

OWNER = r"(?P<pid>\d{1,9})@(?P<scope>[\w.]+)"
NOBODY = "0@none"  # The owner of a file that its process has left on purpose.
OLD_SECONDS = 48 * 3600


def owner() -> str:
    return f"{os.getpid()}@{_pid_scope()}"


def is_abandoned(name: re.Match[str], status: os.stat_result, seconds: float = OLD_SECONDS) -> bool:
    """`name` has matched OWNER. Nothing tells whether a process on another machine runs, so there age decides."""
    if name["scope"] == _pid_scope():
        return not _is_running(int(name["pid"]))
    return name["pid"] == "0" or is_old(status, seconds)


def is_old(status: os.stat_result, seconds: float = OLD_SECONDS) -> bool:
    return time.time() - status.st_mtime > seconds


def _pid_scope() -> str:
    """Name where our PIDs are valid: this host and, on Linux, this PID namespace."""
    namespace = Path("/proc/self/ns/pid")
    host = re.sub(r"[^\w.]", ".", socket.gethostname())
    return f"{host}.{namespace.stat().st_ino if namespace.exists() else 0}"


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
