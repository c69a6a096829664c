"""For a sandbox that cannot keep owners: programs are told that a change of owner or of user has worked."""

import contextlib
import os
from collections.abc import Sequence

from imgbuild.sandbox import seccomp, tracee
from imgbuild.sandbox.fakeroot import NO_WAITING
from imgbuild.sandbox.seccomp import ERRNO, NOTIFY, Rule
from imgbuild.sandbox.tracee import AT_FDCWD, signed

# The places of the uid among their arguments. The gid follows it.
CHOWNS = {"chown": 1, "lchown": 1, "fchown": 1, "fchownat": 2}
SETTING_UID = {"setuid": 0, "setreuid": 1, "setresuid": 1}
IGNORING: list[Rule] = [
    *((name, ERRNO, ()) for name in ("capset", "setgid", "setregid", "setresgid", "setgroups")),
    *NO_WAITING,
]
NOT_WATCHING: list[Rule] = [*((name, ERRNO, ()) for name in (*CHOWNS, *SETTING_UID)), *IGNORING]


class Watcher:
    """Writes what was asked for to a log, as "UID GID PATH" and a NUL. A change of user has no path."""

    def __init__(self, log: str) -> None:
        self._log, self._lines = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), dict[bytes, None]()
        self._names = {seccomp.NUMBERS.get(name): name for name in (*CHOWNS, *SETTING_UID)}

    def rules(self) -> list[Rule]:
        return [*((name, NOTIFY, ()) for name in (*CHOWNS, *SETTING_UID)), *IGNORING]

    def handle(self, pid: int, number: int, arguments: Sequence[int]) -> int:
        name, path = self._names[number], b""
        if name in SETTING_UID:
            uid, gid = arguments[SETTING_UID[name]], -1
        else:
            uid, gid = arguments[CHOWNS[name] : CHOWNS[name] + 2]
            directory, address = {"fchown": (arguments[0], 0), "fchownat": arguments[:2]}.get(
                name, (AT_FDCWD, arguments[0])
            )
            with contextlib.suppress(OSError):
                start = os.readlink(tracee.locate(pid, directory, b""))
                path = os.path.normpath(os.path.join(start, tracee.text(pid, address)))
        self._lines[b"%d %d %b\0" % (signed(uid), signed(gid), path)] = None
        return 0

    def finish(self) -> None:
        with open(self._log, "wb") as log:
            log.writelines(self._lines)
