"""A running container, found from one of its processes through /proc."""

import contextlib
import os
from collections import deque
from pathlib import Path

from imgbuild.errors import Error, bad_input

NAMESPACES = ("cgroup", "ipc", "uts", "net", "pid", "mnt", "user")
FINDING_A_PID = "Take the number from `ps` on this machine, or `docker inspect --format '{{.State.Pid}}' CONTAINER`."
# Apptainer's own processes, which do not have the container's environment.
SHIMS = ("appinit", "sinit", "starter", "starter-suid")


def contained_process(pid: int) -> Path:
    """Return the /proc directory of `pid`, or of its nearest descendant that is inside a container."""
    if not Path(f"/proc/{pid}").exists():
        raise bad_input(f"there is no process {pid}", advice=FINDING_A_PID)
    pending, denied = deque([pid]), False
    while pending:
        process = Path(f"/proc/{pending.popleft()}")
        try:
            if not (process / "root").samefile("/") and (process / "comm").read_text().strip() not in SHIMS:
                return process
        except PermissionError:
            denied = True
        except OSError:
            continue
        pending += _children(process)
    if denied:
        raise Error(f"you may not look into process {pid}", advice="Attach as the user who started it, or as root.")
    raise bad_input(f"process {pid} is not in a container, and has started none", advice=FINDING_A_PID)


def _children(parent: Path) -> list[int]:
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{parent.name}\n" in status.read_text(errors="replace"):
                found.append(int(status.parent.name))
    return sorted(found)


def foreign_namespaces(process: Path) -> list[str]:
    """The namespaces that the process does not share with us."""
    ours = Path(f"/proc/{os.getpid()}/ns")
    return [name for name in NAMESPACES if (ours / name).exists() and not (process / "ns" / name).samefile(ours / name)]
