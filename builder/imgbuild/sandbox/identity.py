"""Who each process pretends to be, and the calls that read or change that. See credentials(7)."""

import errno
import resource
import struct
from collections.abc import Sequence
from typing import Literal, NamedTuple

from imgbuild.sandbox import tracee
from imgbuild.sandbox.seccomp import Refused

UNCHANGED = 0xFFFFFFFF  # (uid_t) -1
# Linux no longer uses this limit, but children still inherit it. So it can say who a process pretends to be.
RLIMIT_LOCKS = 10
FIRST_TOKEN = 1_000_000

Kind = Literal["uids", "gids"]


class Identity(NamedTuple):
    uids: tuple[int, ...] = (0, 0, 0, 0)  # real, effective, saved, and the one for files
    gids: tuple[int, ...] = (0, 0, 0, 0)
    groups: tuple[int, ...] = ()
    keeps_capabilities: bool = False  # Until its next exec. setpriv changes its groups after its user.

    @property
    def uid(self) -> int:
        return self.uids[3]

    @property
    def gid(self) -> int:
        return self.gids[3]

    @property
    def may_set_ids(self) -> bool:
        return not self.uids[1] or self.keeps_capabilities

    def is_in(self, gid: int) -> bool:
        return gid == self.gid or gid in self.groups

    def as_real(self) -> "Identity":
        return self._replace(uids=(self.uids[0],) * 4, gids=(self.gids[0],) * 4)


class Identities:
    """The first identity is everyone's, until a process changes its own. The others count down from `_top`."""

    def __init__(self, first: Identity) -> None:
        self._known = [first]
        self._hard = resource.getrlimit(RLIMIT_LOCKS)[1]
        self._top = FIRST_TOKEN if self._hard == resource.RLIM_INFINITY else self._hard
        resource.setrlimit(RLIMIT_LOCKS, (self._hard, self._hard))

    def __getitem__(self, pid: int) -> Identity:
        if len(self._known) == 1:
            return self._known[0]
        index = self._top - resource.prlimit(pid, RLIMIT_LOCKS)[0]
        return self._known[index if 0 <= index < len(self._known) else 0]

    def __setitem__(self, pid: int, identity: Identity) -> None:
        if identity != self[pid]:
            if identity not in self._known:
                if len(self._known) > self._top:
                    raise Refused(errno.EAGAIN)
                self._known.append(identity)
            resource.prlimit(pid, RLIMIT_LOCKS, (self._top - self._known.index(identity), self._hard))

    def set_ids(self, pid: int, kind: Kind, given: Sequence[int]) -> int:
        """setuid, setreuid or setresuid, by the number of arguments; or the same for gids."""
        me, given = self[pid], [value & UNCHANGED for value in given]
        real, effective, saved, _ = old = getattr(me, kind)
        allowed = {1: [(real, saved)], 2: [(real, effective), old[:3]], 3: [old[:3]] * 3}[len(given)]
        if given == [UNCHANGED]:
            raise Refused(errno.EINVAL)
        if not me.may_set_ids and any(new not in (UNCHANGED, *ids) for new, ids in zip(given, allowed, strict=True)):
            raise Refused(errno.EPERM)
        if len(given) == 1:
            given = given * 3 if me.may_set_ids else [UNCHANGED, *given, UNCHANGED]
        elif len(given) == 2:
            keeps_saved = given[0] == UNCHANGED and given[1] in (UNCHANGED, real)
            given.append(UNCHANGED if keeps_saved else changed([effective], given[1:])[0])
        ids = changed(old[:3], given)
        self[pid] = _with(me, kind, (*ids, ids[1]))
        return 0

    def set_file_id(self, pid: int, kind: Kind, given: int) -> int:
        """setfsuid or setfsgid, which return the old id whatever happens."""
        old: tuple[int, ...] = getattr(me := self[pid], kind)
        if me.may_set_ids or given & UNCHANGED in old:
            self[pid] = _with(me, kind, changed(old, [UNCHANGED] * 3 + [given]))
        return old[3]

    def set_groups(self, pid: int, count: int, address: int) -> int:
        if not self[pid].may_set_ids:
            raise Refused(errno.EPERM)
        groups = struct.unpack(f"{count}I", tracee.read(pid, address, 4 * count)) if count else ()
        self[pid] = self[pid]._replace(groups=tuple(sorted(groups)))
        return 0

    def give_groups(self, pid: int, room: int, address: int) -> int:
        groups = self[pid].groups
        if room and room < len(groups):
            raise Refused(errno.EINVAL)
        if room and groups:
            tracee.write(pid, address, struct.pack(f"{len(groups)}I", *groups))
        return len(groups)

    def keep_capabilities(self, pid: int) -> None:
        self[pid] = self[pid]._replace(keeps_capabilities=self[pid].may_set_ids)


def give_ids(pid: int, addresses: Sequence[int], ids: Sequence[int]) -> int:
    for address, value in zip(addresses, ids[:3], strict=False):
        tracee.write(pid, address, struct.pack("I", value))
    return 0


def changed(old: Sequence[int], given: Sequence[int]) -> tuple[int, ...]:
    pairs = zip(old, (value & UNCHANGED for value in given), strict=True)
    return tuple(before if after == UNCHANGED else after for before, after in pairs)


def _with(me: Identity, kind: Kind, ids: tuple[int, ...]) -> Identity:
    return me._replace(uids=ids) if kind == "uids" else me._replace(gids=ids)
