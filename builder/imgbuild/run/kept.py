"""The copies of an image's writable directories that `run` keeps, and what a new version of the image does to them."""

import contextlib
import fcntl
import itertools
import json
import os
from collections.abc import Callable
from pathlib import Path

from imgbuild.system import atomic, local
from imgbuild.system.digests import file_digest

RECORD = ".imgbuild-seeded"  # The image's version, and the state in which it has each file.


def bring_up_to_date(kept: Path, version: str, copy_out: Callable[[Path], None]) -> None:
    """`copy_out` fills a directory with what the image has in its writable ones.

    A file that this version has changed or dropped follows the image. Every other stays as commands have left it.
    """
    kept.mkdir(parents=True, exist_ok=True)
    with (kept / f"{RECORD}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        before: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError):
            last, before = json.loads((kept / RECORD).read_bytes())
            if last == version:
                return
        with local.scratch() as scratch:
            (fresh := scratch / "files").mkdir()
            copy_out(fresh)
            now = {str(path.relative_to(fresh)): _state(path) for path in fresh.rglob("*")}
            changed = sorted(name for name in {*before, *now} if before.get(name) != now.get(name))
            for name in reversed(changed):  # What a directory holds comes before it.
                _make_way(kept / name, before.get(name), now.get(name))
            for name in (name for name in changed if name in now):
                (kept / name).parent.mkdir(parents=True, exist_ok=True)
                if now[name] == "directory":
                    (kept / name).mkdir(exist_ok=True)
                else:
                    (fresh / name).replace(kept / name)
        with atomic.replace(kept / RECORD, durable=False) as file:
            file.write(json.dumps([version, now]).encode())


def _make_way(path: Path, before: str | None, now: str | None) -> None:
    """Remove the last version's file. One that a command has written becomes NAME.~1~, if its name is needed."""
    if not os.path.lexists(path) or (state := _state(path)) == now:
        return
    if state == before:
        with contextlib.suppress(OSError):  # A directory may hold a command's files.
            path.rmdir() if state == "directory" else path.unlink()
            return
    if now:
        names = (path.with_name(f"{path.name}.~{number}~") for number in itertools.count(1))
        path.rename(next(name for name in names if not os.path.lexists(name)))


def _state(path: Path) -> str:
    if path.is_symlink():
        return f"link {path.readlink()}"
    if path.is_file() and os.access(path, os.R_OK):
        return f"{path.stat().st_mode & 0o100:o} {file_digest(path)}"
    return "directory" if path.is_dir() else "other"
