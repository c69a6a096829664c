"""An image unpacked into a directory by an ordinary user, for its start-up files to run in.

Most of an image's size is in a few large files, which start-up files seldom read. Those become sparse placeholders,
and inotify tells whether one was opened after all.
"""

import contextlib
import ctypes
import os
import stat
import struct
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

from imgbuild.oci.files import Files, resolve
from imgbuild.oci.merge import Node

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
        first_names: dict[Node[Any], str] = {}
        # Each name lies in a directory that was made just before, so no link can lead out of the root.
        for path, node in files.walk():
            entry, target = node.entry, f"{self.directory}{path}"
            if entry.kind == stat.S_IFDIR:
                os.mkdir(target, entry.mode & 0o1777 | 0o700)  # noqa: PTH102
            elif entry.kind == stat.S_IFLNK and entry.target:
                os.symlink(entry.target, target)  # noqa: PTH211
            elif entry.kind == stat.S_IFREG and first_names.setdefault(node, target) != target:
                os.link(first_names[node], target)
            elif entry.kind == stat.S_IFREG:
                sparse = entry.size >= LARGE and in_full is not None and path not in in_full
                with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:  # noqa: PTH123
                    if sparse and self._watch(target, path):
                        file.truncate(entry.size)
                    else:
                        advance(sum(map(file.write, files.chunks(node))))
                    os.fchmod(file.fileno(), entry.mode & 0o777 | 0o600)
                # Python treats a .pyc as stale if its source's mtime differs.
                os.utime(target, (max(entry.mtime, 0),) * 2)

    def _watch(self, target: str, path: str) -> bool:
        watch = ctypes.CDLL(None).inotify_add_watch(self._watcher, os.fsencode(target), IN_OPEN | IN_ONESHOT)
        self._placeholders[watch] = path
        return bool(watch >= 0)

    def opened_placeholders(self) -> set[str]:
        events = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(self._watcher, EVENT.size * 1024):
                events += chunk
        return {self._placeholders[watch] for watch, mask, _, _ in EVENT.iter_unpack(events) if mask & IN_OPEN}

    def _link_at(self, path: str) -> str | None:
        return str(link.readlink()) if (link := Path(f"{self.directory}{path}")).is_symlink() else None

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
