"""An image unpacked into a directory by an ordinary user, for its start-up files to run in.

Most of a large image is in a few large files, which start-up files seldom touch. Those are left hollow, and
inotify tells whether one was opened after all.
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
    def __init__(self, directory: Path, watcher: int) -> None:
        self.directory = directory
        self._watcher = watcher
        self._hollow: dict[int, str] = {}

    def unpack(self, files: Files, whole: Container[str] | None, advance: Callable[[int], None]) -> None:
        """`whole` names the large files to write out; None stands for all."""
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
                hollow = entry.size >= LARGE and whole is not None and path not in whole
                with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:  # noqa: PTH123
                    if hollow and self._watch(target, path):
                        file.truncate(entry.size)
                    else:
                        advance(sum(map(file.write, files.chunks(node))))
                    os.fchmod(file.fileno(), entry.mode & 0o777 | 0o600)
                # Python takes a .pyc for stale when its source has another time.
                os.utime(target, (max(entry.mtime, 0),) * 2)

    def _watch(self, target: str, path: str) -> bool:
        watch = ctypes.CDLL(None).inotify_add_watch(self._watcher, os.fsencode(target), IN_OPEN | IN_ONESHOT)
        self._hollow[watch] = path
        return bool(watch >= 0)

    def missed(self) -> set[str]:
        """The hollow files that something has opened."""
        events = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(self._watcher, EVENT.size * 1024):
                events += chunk
        return {self._hollow[watch] for watch, mask, _, _ in EVENT.iter_unpack(events) if mask & IN_OPEN}

    def real(self, path: str) -> str:
        """Links are followed as inside the image, whatever its scripts have made of them."""

        def link_at(path: str) -> str | None:
            return str(link.readlink()) if (link := Path(f"{self.directory}{path}")).is_symlink() else None

        return resolve(path, link_at) or "/nonexistent"

    def entries(self, path: str) -> Iterator[tuple[str, int, bytes | None]]:
        """The plain file or directory at a path, and all in it: each with its mode, and a file with its content."""
        pending = [self.real(path)]
        while pending:
            outside = Path(f"{self.directory}{(inside := pending.pop())}")
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                mode = outside.lstat().st_mode
                if stat.S_ISREG(mode):
                    yield inside, stat.S_IMODE(mode), outside.read_bytes()
                elif stat.S_ISDIR(mode):
                    yield inside, stat.S_IMODE(mode), None
                    pending += (f"{inside}/{child.name}" for child in outside.iterdir())


@contextlib.contextmanager
def new_rootfs(directory: Path) -> Iterator[Rootfs]:
    # Where there is no inotify to be had, watching fails, and every file is written out.
    watcher = ctypes.CDLL(None).inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    try:
        yield Rootfs(directory, watcher)
    finally:
        if watcher >= 0:
            os.close(watcher)
