"""What a step has changed in a directory, as a layer's members."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from imgbuild.errors import Error
from imgbuild.oci.files import Files
from imgbuild.oci.layer import CHUNK
from imgbuild.oci.listing import WHITEOUT
from imgbuild.oci.members import Member
from imgbuild.oci.merge import Node
from imgbuild.oci.tar import HARD_LINK, Entry
from imgbuild.sandbox.unpack import CAPABILITY, RESERVED_ATTRIBUTES
from imgbuild.system import owners
from imgbuild.system.trees import Nested, flattened

MAX_PATH = 4000  # With the scratch directory. Linux takes 4,095 bytes.
OPAQUE = "user.overlay.opaque"
Signature = tuple[int, int]


def signature(status: os.stat_result) -> Signature:
    """No program can change a file without changing one of these."""
    return status.st_ino, status.st_ctime_ns


@dataclass
class Changes:
    directory: Path
    before: Files
    # For a whole tree: its files' signatures before the step. None for an overlay's upper directory.
    signatures: Mapping[bytes, Signature] | None
    # Where the sandbox keeps no owners: the step's user, who gets the new files. The others keep their owners.
    new_owner: tuple[int, int] | None
    _first_names: dict[int, bytes] = field(default_factory=dict)
    _unchanged_parents: list[Entry] = field(default_factory=list)

    def __iter__(self) -> Iterator[Member]:
        """Each member's content must be read before the next member is asked for."""
        self._root = os.fsencode(self.directory) + b"/"
        for member in flattened(self._directory(b"", self.before.root, complete=self.signatures is not None)):
            # Without them, an engine that unpacks the layer would reset these directories' modes.
            yield from ((entry, ()) for entry in self._unchanged_parents)
            self._unchanged_parents.clear()
            yield member

    def _directory(self, prefix: bytes, old: Node[Any] | None, *, complete: bool) -> Nested[Member]:
        """If the directory is `complete`, what it does not hold has been deleted."""
        old_children, found = (old and old.children) or {}, {}
        for child in list(os.scandir(self._root + prefix)):
            if len(child.path) > MAX_PATH:
                raise Error(f"this step has made a path that is too long to read: /{os.fsdecode(prefix[:60])}...")
            found[child.name] = status = child.stat(follow_symlinks=False)
            if stat.S_ISSOCK(status.st_mode):  # No layer can hold one.
                with contextlib.suppress(OSError):
                    os.unlink(child.path)
        present = {name: status for name, status in found.items() if stat.S_IFMT(status.st_mode) in _KEPT_KINDS}
        for name in sorted(old_children.keys() - present.keys()):
            if complete or name in found:
                yield Entry(prefix + WHITEOUT + name, stat.S_IFREG, 0), ()
        for name, status in sorted(present.items()):
            if name.startswith(WHITEOUT):
                raise Error(f"a layer cannot hold /{os.fsdecode(prefix + name)}, since its name starts with .wh.")
            if not self.signatures or self.signatures.get(prefix + name) != signature(status):
                with _readable(self._root + prefix + name, status):
                    yield self._member(prefix + name, status, old_children.get(name), complete=complete)

    def _member(self, name: bytes, status: os.stat_result, old: Node[Any] | None, *, complete: bool) -> Nested[Member]:
        entry, path = self._entry(name, status, old), self._root + name
        if entry.kind == stat.S_IFDIR:
            if old and old.entry._replace(path=name, mtime=entry.mtime) == entry:
                self._unchanged_parents.append(entry)
            else:
                yield entry, ()
            yield self._directory(name + b"/", old, complete=complete or OPAQUE in os.listxattr(path))
            if self._unchanged_parents[-1:] == [entry]:
                self._unchanged_parents.pop()
        elif entry.kind != stat.S_IFREG:
            yield entry, ()
        elif status.st_nlink > 1 and (first := self._first_names.setdefault(status.st_ino, name)) != name:
            yield entry._replace(kind=HARD_LINK, target=first, size=0), ()
        else:
            with open(path, "rb", 0) as file:
                yield entry, iter(lambda: file.read(CHUNK), b"")

    def _entry(self, name: bytes, status: os.stat_result, old: Node[Any] | None) -> Entry:
        path, kind = self._root + name, stat.S_IFMT(status.st_mode)
        mark, attributes = owners.read(path, status), _attributes(path, status)
        if self.new_owner:
            mark = owners.Mark(*((old.entry.uid, old.entry.gid) if old else self.new_owner))
            attributes = attributes or (old.entry.xattrs if old and kind == stat.S_IFDIR else ())
        return Entry(
            name,
            kind=mark.device_kind or kind,
            mode=stat.S_IMODE(status.st_mode) | mark.set_id,
            uid=mark.uid,
            gid=mark.gid,
            mtime=int(status.st_ctime if owners.is_marked_by_time(status) else status.st_mtime),
            size=status.st_size if kind == stat.S_IFREG and not mark.device_kind else 0,
            target=os.readlink(path) if kind == stat.S_IFLNK else b"",
            device=(mark.major, mark.minor),
            xattrs=attributes,
        )


# A character device can only be an overlay's whiteout.
_KEPT_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO)


@contextlib.contextmanager
def _readable(path: bytes, status: os.stat_result) -> Iterator[None]:
    """Outside the sandbox, a file's mode applies to us too."""
    mode, needed = stat.S_IMODE(status.st_mode), 0o500 if stat.S_ISDIR(status.st_mode) else 0o400
    if mode & needed != needed:
        os.chmod(path, mode | needed)
    yield
    if mode & needed != needed:
        os.chmod(path, mode)


def _attributes(path: bytes, status: os.stat_result) -> tuple[tuple[bytes, bytes], ...]:
    try:
        names = list(map(os.fsencode, os.listxattr(path, follow_symlinks=False)))
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return ()
    own = (name for name in names if name.startswith(b"user.") and not name.startswith(RESERVED_ATTRIBUTES))
    found = {name: os.getxattr(path, name) for name in own}
    if CAPABILITY in names:
        # Version 3 ties it to our user namespace. Version 2 is the same without the last field.
        value = os.getxattr(path, CAPABILITY)
        found[CAPABILITY] = value[:3] + b"\2" + value[4:20]
    elif owners.CAPABILITY.encode() in names:
        mtime, _, value = os.getxattr(path, owners.CAPABILITY).partition(b" ")
        if int(mtime) == int(status.st_mtime):  # Writing to a file drops its capabilities.
            found[CAPABILITY] = value
    return tuple(sorted(found.items()))
