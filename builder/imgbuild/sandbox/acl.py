"""Access control lists, as in acl(5). The kernel refuses one that names an id which the namespace lacks.

So each is kept in a user attribute. That reaches later steps through the layer, and means nothing to a runtime, just
as Docker's exported layers have no lists.
"""

import contextlib
import os
import stat
import struct

ACCESS, DEFAULT = b"system.posix_acl_access", b"system.posix_acl_default"
KEPT_AS = {ACCESS: b"user.imgbuild-acl.access", DEFAULT: b"user.imgbuild-acl.default"}
HEADER, ENTRY = struct.pack("<I", 2), struct.Struct("<HHI")
OWNER, USER, OWNING_GROUP, GROUP, MASK, OTHER = 1, 2, 4, 8, 16, 32

Entries = list[tuple[int, int, int]]  # Each has a tag, permissions and an id.


def parse(data: bytes) -> Entries:
    return list(ENTRY.iter_unpack(data[len(HEADER) :]))


def packed(entries: Entries) -> bytes:
    return HEADER + b"".join(ENTRY.pack(*entry) for entry in entries)


def read(path: bytes, name: bytes, mode: int) -> Entries:
    """Return a file's list, which is empty if it has none. A later chmod has changed only `mode`."""
    try:
        entries = parse(os.getxattr(path, KEPT_AS[name]))
    except OSError:
        return []
    if name == DEFAULT:
        return entries
    shifts = _shifts(entries)
    return [(tag, mode >> shifts[tag] & 7 if tag in shifts else bits, who) for tag, bits, who in entries]


def write(path: bytes, name: bytes, entries: Entries) -> None:
    """An access list that says no more than a mode does is not kept."""
    if len(entries) > (3 if name == ACCESS else 0):
        os.setxattr(path, KEPT_AS[name], packed(entries))
    else:
        with contextlib.suppress(OSError):
            os.removexattr(path, KEPT_AS[name])


def mode_of(entries: Entries) -> int:
    shifts = _shifts(entries)
    return sum(bits << shifts[tag] for tag, bits, _ in entries if tag in shifts)


def inherit(path: bytes, default: Entries, wanted_mode: int) -> None:
    """Give a new file its directory's default list, which takes the place of the umask."""
    mode = os.lstat(path).st_mode
    if not stat.S_ISLNK(mode):
        os.chmod(path, mode & 0o7000 | wanted_mode & mode_of(default))
    if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
        write(path, ACCESS, default)
        write(path, DEFAULT, default if stat.S_ISDIR(mode) else [])


def _shifts(entries: Entries) -> dict[int, int]:
    """Return where a mode has the entries that it mirrors."""
    return {OWNER: 6, MASK if any(tag == MASK for tag, _, _ in entries) else OWNING_GROUP: 3, OTHER: 0}
