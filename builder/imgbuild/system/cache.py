"""The user's cache directory.

Homes are often on NFS, where locks hang, so nothing here is locked: entries appear by an atomic rename
and never change afterwards. An entry's modification time says when it was last used.
"""

import contextlib
import hashlib
import json
import math
import os
import re
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from imgbuild.errors import Error, bad_input
from imgbuild.progress import Progress
from imgbuild.system import abandoned, atomic, places, process, trees

DEFAULT_LIMIT = "20GB"
# Each subdirectory's file names. Nothing else is ever removed, since IMGBUILD_CACHE may hold other files too.
PARTS = {
    "layers": r"[0-9a-f]{64}\.(gzip|zstd)\d+",
    "downloads": r"[0-9a-f]{64}",
    "bases": r"(debian|ubuntu)-[a-z]+(-slim)?-\w+\.tar",
    "logs": r".+\.build\.log",
    "partial": rf"\.imgbuild-{abandoned.OWNER}-(?P<digest>[0-9a-f]{{64}})-\w+\.download",
    "converted": r"[0-9a-f]{16}-[0-9a-f]{64}\.(sqsh|sif)",
    "copies": r"[0-9a-f]{16}-[0-9a-f]{64}",  # These keep the times of their originals, and are used by linking.
    "outputs": r"[0-9a-f]{64}",
    **dict.fromkeys(("pushed", "checks", "builds", "checkouts", "digests"), r"[0-9a-f]{64}"),
    **dict.fromkeys(("blobs", "images", "tags", "steps", "packages"), r"[0-9a-f]{64}"),  # The built-in engine's.
}
LARGE_PARTS = ("layers", "downloads", "bases", "blobs", "converted", "copies", "packages", "partial")
SCRATCH = re.compile(rf"imgbuild-{abandoned.OWNER}-\w{{8}}")
CLOCK_TICK = 0.01  # A file's time can be this far behind the clock.
STARTED = time.time() - CLOCK_TICK

_open_blocks: list[float] = []  # When each open `pruned_afterwards` block began.


@dataclass(frozen=True)
class Item:
    part: str
    path: Path
    size: int
    used: float


def root() -> Path:
    return places.cache_root()


def directory(name: str) -> Path:
    """Return a subdirectory of the cache, creating it with mode 0700 on first use."""
    path = root() / name
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.mkdir(0o700, exist_ok=True)
    except OSError as error:
        advice = "Set IMGBUILD_CACHE to a directory that you can write to."
        raise Error(f"cannot use the cache directory {path.parent}: {error.strerror}", advice=advice) from error
    return path


@contextlib.contextmanager
def scratch(parent: Path | None = None) -> Iterator[Path]:
    """A short-lived directory. By default it is on the cache's filesystem, so that files can be linked into it."""
    path = Path(tempfile.mkdtemp(prefix=f"imgbuild-{abandoned.owner()}-", dir=parent or directory("tmp")))
    try:
        yield path
    except OSError as error:
        if error.errno in places.DISK_FULL and not isinstance(error.filename, str | bytes):
            raise places.cannot_write(path, error) from error
        raise
    finally:
        remove_tree(path)


def remove_tree(path: Path) -> None:
    """Remove as much of a directory as we can. An image's directories may be closed even to their owner."""
    try:
        shutil.rmtree(path, ignore_errors=True)
        for _, entries in trees.directories(str(path)):
            for inner in (Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)):
                with contextlib.suppress(OSError):
                    inner.chmod(0o700)
        shutil.rmtree(path, ignore_errors=True)
    except RecursionError:
        process.run(["/bin/sh", "-c", 'PATH=/usr/bin:/bin; chmod -R u+rwX "$0"; rm -rf "$0"', str(path)])


def remove_abandoned_scratch(parent: Path) -> None:
    """Remove the scratch directories of processes that have been killed."""
    for path, status in _listing(parent):
        if (owner := SCRATCH.fullmatch(path.name)) and abandoned.is_abandoned(owner, status):
            remove_tree(path)


def read_record(part: str, key: str) -> Any:
    """Return the JSON that `write_record` stored, or None if it is missing or damaged."""
    path = root() / part / hashlib.sha256(os.fsencode(key)).hexdigest()
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        if is_ours(file):
            mark_used(path)
            return json.load(file)
    return None


def write_record(part: str, key: str, value: object) -> None:
    with atomic.replace(directory(part) / hashlib.sha256(os.fsencode(key)).hexdigest(), 0o600, durable=False) as file:
        file.write(json.dumps(value).encode())


def holds(path: Path) -> bool:
    """Whether this is one of the converted files, or a hard link of the same name that holds one."""
    with contextlib.suppress(OSError):
        return path.samefile(root() / "converted" / path.name)
    return False


def is_ours(entry: BinaryIO) -> bool:
    """Whether we or root own an entry. Another user's entry must not become the content of our image."""
    return os.fstat(entry.fileno()).st_uid in (os.geteuid(), 0)


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def mark_fetched(path: Path) -> None:
    """Note that we have downloaded this file, and so can get it again. Pruning removes no other from downloads/."""
    with contextlib.suppress(Error, OSError):
        (directory("fetched") / path.name).touch(0o600)


def limit() -> int:
    return parse_size(os.environ.get("IMGBUILD_CACHE_LIMIT") or DEFAULT_LIMIT, "IMGBUILD_CACHE_LIMIT")


def parse_size(text: str, what: str) -> int:
    if not (match := re.fullmatch(r"(?ai)(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip())):
        raise bad_input(f'{what} is "{text}", not a size such as 500MB or 20GB')
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower()))


def items() -> list[Item]:
    """List the entries, least recently used first."""
    found = (
        Item(part, path, status.st_size, status.st_ctime if part == "copies" else status.st_mtime)
        for part, pattern in PARTS.items()
        for path, status in _listing(root() / part)
        if re.fullmatch(pattern, path.name) and stat.S_ISREG(status.st_mode)
    )
    return sorted(found, key=lambda item: item.used)


def prune(keep: int, spared_from: float = math.inf) -> list[Item]:
    """Remove leftovers of killed processes, then the oldest entries until `keep` bytes remain. Return the latter.

    What has been used since `spared_from` stays. If that alone is too much, so do the small records that describe it.
    """
    remove_abandoned_scratch(root() / "tmp")
    for part in (*PARTS, "tmp"):
        atomic.remove_abandoned(root() / part)
    present, removed = [item for item in items() if _may_go(item)], []
    total = sum(item.size for item in present)
    is_over = sum(item.size for item in present if item.used >= spared_from) > keep
    for item in (item for item in present if item.used < spared_from and (item.part in LARGE_PARTS or not is_over)):
        if (total > keep or not keep) and not _is_in_use(item):
            with contextlib.suppress(OSError):
                item.path.unlink(missing_ok=True)
                if item.part == "downloads":
                    (root() / "fetched" / item.path.name).unlink(missing_ok=True)
                total -= item.size
                removed.append(item)
    return removed


def _is_in_use(item: Item) -> bool:
    """Whoever uses a converted file holds a hard link to it, so removing it would free nothing."""
    with contextlib.suppress(OSError):
        return item.part == "converted" and item.path.stat().st_nlink > 1
    return False


def _may_go(item: Item) -> bool:
    """Spare a download that is running, and a file that the user has put among the downloads."""
    if item.part == "downloads":
        return (root() / "fetched" / item.path.name).exists()
    if item.part == "partial" and (name := re.fullmatch(PARTS["partial"], item.path.name)):
        with contextlib.suppress(OSError):
            return abandoned.is_abandoned(name, item.path.lstat())
    return True


@contextlib.contextmanager
def pruned_afterwards(progress: Progress, *, spares_its_own: bool = False) -> Iterator[None]:
    """Prune the cache to its limit once the outermost of these blocks ends, so that no work loses what it needs."""
    keep, started = limit(), time.time() - CLOCK_TICK
    _open_blocks.append(started)
    try:
        yield
    finally:
        _open_blocks.remove(started)
        if not _open_blocks and not isinstance(sys.exception(), KeyboardInterrupt):
            removed = prune(keep, started if spares_its_own else math.inf)
            lost = sum(item.size for item in removed if item.used >= started and item.part in LARGE_PARTS)
            over = sum(item.size for item in items() if item.used >= started) - keep if spares_its_own else 0
            if (lost or over > 0) and keep:
                outcome = (
                    "the next one will download or build that again" if lost else "the cache stays over it for now"
                )
                progress.warn(
                    f"this command needs {(lost or over) / 1e6:,.0f} MB more than the cache's limit of "
                    f"{keep / 1e6:,.0f} MB, so {outcome}. IMGBUILD_CACHE_LIMIT raises the limit."
                )


def _listing(parent: Path) -> Iterator[tuple[Path, os.stat_result]]:
    with contextlib.suppress(OSError):
        for path in list(parent.iterdir()):
            with contextlib.suppress(OSError):  # Another process may be pruning too.
                yield path, path.lstat()
