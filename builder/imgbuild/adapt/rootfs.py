"""An image unpacked into a directory by an ordinary user, for its start-up files to run in.

Most of an image's size is in a few large files, which start-up files seldom read. Those become sparse placeholders,
and inotify tells whether one was opened after all.
"""

import contextlib
import ctypes
import os
import stat
import struct
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path

from imgbuild.oci.files import Files, resolve
from imgbuild.oci.members import Member, members_of
from imgbuild.sandbox.unpack import unpack

LARGE = 32 << 20
IN_OPEN, IN_ONESHOT = 0x20, 0x80000000
EVENT = struct.Struct("iIII")  # watch, mask, cookie, length of a name


class Rootfs:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # Without inotify, every watch fails, so every file is unpacked in full.
        self._watcher = ctypes.CDLL(None).inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._placeholders: dict[int, str] = {}

    def close(self) -> None:
        if self._watcher >= 0:
            os.close(self._watcher)

    def unpack(self, files: Files, in_full: Container[str] | None, advance: Callable[[int], None]) -> None:
        """Large files become placeholders, except those in `in_full`. With None, no file does."""
        self.directory.mkdir()
        unpack(self._members(files, in_full, advance), self.directory, with_owners=False)

    def _members(
        self, files: Files, in_full: Container[str] | None, advance: Callable[[int], None]
    ) -> Iterator[Member]:
        for entry, content in members_of(files.walk(), files.chunks):
            path = f"/{os.fsdecode(entry.path)}"
            if entry.size >= LARGE and in_full is not None and path not in in_full:
                content = self._placeholder(path, entry.size, content)
            else:
                advance(entry.size)
            # We read the tree back from outside the sandbox, where its modes apply to us.
            yield entry._replace(mode=entry.mode & 0o1777 | (0o700 if entry.kind == stat.S_IFDIR else 0o600)), content

    def _placeholder(self, path: str, size: int, content: Iterable[bytes]) -> Iterator[bytes]:
        """Make the file that is being written sparse, or yield its content if it cannot be watched."""
        target = os.fsencode(f"{self.directory}{path}")
        if (watch := ctypes.CDLL(None).inotify_add_watch(self._watcher, target, IN_OPEN | IN_ONESHOT)) < 0:
            yield from content
        else:
            self._placeholders[watch] = path
            os.truncate(target, size)

    def opened_placeholders(self) -> set[str]:
        events = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(self._watcher, EVENT.size * 1024):
                events += chunk
        return {self._placeholders[watch] for watch, mask, _, _ in EVENT.iter_unpack(events) if mask & IN_OPEN}

    def _link_at(self, path: str) -> str | None:
        return str(link.readlink()) if (link := Path(f"{self.directory}{path}")).is_symlink() else None

    def links(self, directory: str) -> Iterator[tuple[str, str]]:
        """Yield the path and the target of each symbolic link in a directory."""
        inside = resolve(directory, self._link_at) or "/nonexistent"
        for child in Path(f"{self.directory}{inside}").glob("*"):
            if child.is_symlink():
                yield f"{inside}/{child.name}", str(child.readlink())

    def entries(self, path: str) -> Iterator[tuple[str, int, bytes | None]]:
        """Yield the path, mode and content of each file and directory at or below `path`."""
        # Links are resolved inside the root, since the image's scripts may have changed them.
        pending = [resolve(path, self._link_at) or "/nonexistent"]
        while pending:
            outside = Path(f"{self.directory}{(inside := pending.pop())}")
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                mode = outside.lstat().st_mode
                if stat.S_ISREG(mode):
                    yield inside, stat.S_IMODE(mode), outside.read_bytes()
                elif stat.S_ISDIR(mode):
                    yield inside, stat.S_IMODE(mode), None
                    pending += (f"{inside}/{child.name}" for child in outside.iterdir())
