"""A private directory on the node's own disk, for unpacked images. In a home on NFS, their many files are slow.

Each tree is a directory with the image's files in `root`, beside the files `stamp` and `size`. It appears by a
rename, and its modification time says when it was last used.
"""

import contextlib
import json
import math
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from imgbuild.errors import Error
from imgbuild.system import cache, places, trees

NETWORK_FILESYSTEMS = re.compile(r"nfs.*|lustre|gpfs|beegfs|panfs|ceph|wekafs|dvs|cifs|smb.*|afs|9p|virtiofs|fuse.*")
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
TREE = re.compile(r"tree-[0-9a-f]{8}-.+")
MAX_SHARE_OF_DISK = 0.25
ST_NOEXEC = 8  # `os` has it only on Linux.

_found_whole: dict[tuple[str, int], float] = {}  # By a tree and its stamp's ctime: when.


def filesystem_of(path: Path) -> str:
    """Return the type of the filesystem that a path is on, or would be on."""
    found, real = "", path.resolve()
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/mounts").read_text(errors="replace").splitlines():
            _, point, kind, *_ = line.split()
            found = kind if real.is_relative_to(point.replace(r"\040", " ")) else found
    return found


def location() -> Path:
    """Return where the directory is or would be: in IMGBUILD_SCRATCH, or in the first local temporary directory."""
    if named := os.environ.get("IMGBUILD_SCRATCH"):
        parent = places.expanded(named)
    else:
        usual = [Path(name) for name in (os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm") if name]
        usable = [path for path in usual if os.access(path, os.W_OK) and not os.statvfs(path).f_flag & ST_NOEXEC]
        parent = min(usable or usual, key=lambda path: bool(NETWORK_FILESYSTEMS.fullmatch(filesystem_of(path))))
    return parent.absolute() / f"{places.SCRATCH_PREFIX}{os.geteuid()}"


def root() -> Path:
    path, advice = location(), "Set IMGBUILD_SCRATCH to a directory on this machine's own disk."
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_ours(path):
            raise Error(f"cannot use {path}: it is not a directory of yours", advice=advice)
        path.chmod(0o700)  # Also clears a setgid bit, whose group a user namespace would not know.
    except OSError as error:
        raise Error(f"cannot use {path}: {error.strerror}", advice=advice) from error
    return path


def _is_ours(path: Path) -> bool:
    status = path.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


def scratch() -> AbstractContextManager[Path]:
    return cache.scratch(root())


def tree_name(key: str) -> str:
    # Nothing here is written through to the disk, so no tree is trusted after a restart.
    return f"tree-{BOOT_ID.read_text()[:8]}-{key}"


def start_tree(path: Path) -> Path:
    """Make an empty tree inside a scratch directory, and return its `root`."""
    path.mkdir()
    # A cleaner of /tmp removes old files one by one. This one looks oldest, so it goes first.
    (path / "stamp").touch()
    os.utime(path / "stamp", (0, 0))
    (path / "root").mkdir()
    (path / "root").chmod(0o755)
    return path / "root"


def keep_tree(path: Path, target: Path, size: int, *, is_final: bool = True) -> None:
    """Move a finished tree out of its scratch directory. If another process has been quicker, its tree stays.

    Nothing is ever removed from a tree that `is_final`, so its stamp lists what it has.
    """
    (path / "size").write_text(str(size))
    if is_final:
        times, names = {}, {}
        for directory, entries in trees.directories(f"{path}/root"):
            times[key := directory.removeprefix(f"{path}/")] = os.lstat(directory).st_ctime_ns
            names[key] = [entry.name for entry in entries]
        (path / "stamp").write_text(f"{json.dumps(times)}\n{json.dumps(names)}")
        os.utime(path / "stamp", (0, 0))
    if target.exists() and not is_whole(target):
        _remove(target)
    with contextlib.suppress(OSError):
        path.rename(target)


def is_whole(tree: Path, *, within_seconds: float = 0) -> bool:
    """Whether no cleaner of /tmp has removed any of its files. Only directories with a changed ctime are read.

    A look that is no older than `within_seconds` counts too.
    """
    try:
        key, now = (top := str(tree), os.lstat(f"{top}/stamp").st_ctime_ns), time.monotonic()
        if now - _found_whole.get(key, -math.inf) < within_seconds:
            return True
        with (tree / "stamp").open("rb") as stamp:
            times = json.loads(stamp.readline() or "{}")
            changed = [name for name, then in times.items() if os.lstat(f"{top}/{name}").st_ctime_ns != then]
            names = json.load(stamp) if changed else {}
        if not all({path.name for path in (tree / name).iterdir()}.issuperset(names[name]) for name in changed):
            return False
    except (OSError, ValueError):
        return False
    _found_whole[key] = now
    return True


def items() -> list[cache.Item]:
    """List the trees, least recently used first."""
    return sorted(_trees(), key=lambda item: item.used)


def _trees() -> Iterator[cache.Item]:
    with contextlib.suppress(OSError):
        for path in list(location().iterdir()) if _is_ours(location()) else ():
            size = 0
            with contextlib.suppress(OSError, ValueError):
                size = int((path / "size").read_text())
            if TREE.fullmatch(path.name) and path.exists():
                yield cache.Item("unpacked", path, size, path.stat().st_mtime)


def claim(tree: Path, holder: Path) -> None:
    """Keep a tree from being pruned while the scratch directory `holder` lasts. Claim it before looking at it."""
    (holder / f"uses-{tree.name}").touch()


def _is_claimed(tree: Path) -> bool:
    return any(root().glob(f"imgbuild-*/uses-{tree.name}"))


def prune(keep: int, spared_from: float = math.inf) -> list[cache.Item]:
    """Remove the oldest trees that nobody uses, until `keep` bytes remain. Return what was removed."""
    if not location().exists():
        return []
    cache.remove_abandoned_scratch(root())
    disk = os.statvfs(root())
    keep = min(keep, int(disk.f_blocks * disk.f_frsize * MAX_SHARE_OF_DISK))
    present, removed, current = items(), [], tree_name("")
    total = sum(item.size for item in present)
    for item in (item for item in present if item.used < spared_from):
        if (total > keep or not keep or not item.path.name.startswith(current)) and not _is_claimed(item.path):
            _remove(item.path, unless_claimed=True)
            total -= item.size
            removed.append(item)
    return removed


def remove_unclaimed(found: Iterable[Path]) -> None:
    for tree in [tree for tree in found if not _is_claimed(tree)]:
        _remove(tree, unless_claimed=True)


def _remove(tree: Path, *, unless_claimed: bool = False) -> None:
    # The rename takes it away at once, so a step that finds it still in place afterwards has seen all of it.
    with scratch() as doomed, contextlib.suppress(OSError):
        tree.rename(doomed / "tree")
        if unless_claimed and _is_claimed(tree):
            (doomed / "tree").rename(tree)
