"""Where imgbuild writes, and the error for when one of those places has no room."""

import errno
import os
import tempfile
from pathlib import Path

import platformdirs

from imgbuild.errors import Error

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
SCRATCH_PREFIX = "imgbuild-scratch-"


def home() -> Path:
    """Return the home directory. Without HOME and a passwd entry, return a path under which nothing exists."""
    found = os.path.expanduser("~")  # noqa: PTH111  Path.home() raises.
    return Path(os.devnull if found == "~" else found)


def expanded(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_root() -> Path:
    named = os.environ.get("IMGBUILD_CACHE")
    if not (named or os.environ.get("XDG_CACHE_HOME")) and home() == Path(os.devnull):
        summary = f"there is nowhere for the cache: HOME is not set, and the user {os.geteuid()} has no passwd entry"
        raise Error(summary, advice="Set HOME, or set IMGBUILD_CACHE to a directory that you can write to.")
    return expanded(named or platformdirs.user_cache_dir("imgbuild")).absolute()


def cannot_write(path: Path, error: OSError) -> Error:
    """Return the error for a failed write. For a full disk or quota, it says which setting moves the directory."""
    summary = f"cannot write {path}: {error.strerror or error}"
    if error.errno == errno.EFBIG:
        return Error(summary, advice="`ulimit -f`, or the filesystem, limits the size of a file.")
    if error.errno not in DISK_FULL:
        return Error(summary)
    real = path.resolve()
    if scratch := next((parent for parent in (real, *real.parents) if parent.name.startswith(SCRATCH_PREFIX)), None):
        advice = "Set IMGBUILD_SCRATCH to another directory on this machine's own disk, or run `imgbuild cache prune`."
        return Error(f"cannot unpack images in {scratch}: {error.strerror}", advice=advice)
    if real.is_relative_to(cache_root().resolve()):
        advice = "Set IMGBUILD_CACHE to a directory with more room, or run `imgbuild cache prune`."
        return Error(f"cannot write to the cache {cache_root()}: {error.strerror}", advice=advice)
    return Error(summary, advice=f"Make room in {real.parent}, or name another place with --output, --sqsh or --sif.")


def no_room(error: OSError) -> Error:
    """Return the error for a full disk or quota, when the write that failed does not say where it went."""
    if isinstance(error.filename, str | bytes):
        return cannot_write(Path(os.fsdecode(error.filename)), error)
    advice = f"imgbuild writes to {cache_root()}, which IMGBUILD_CACHE moves, and to {tempfile.gettempdir()} (TMPDIR)."
    return Error(error.strerror or "the disk is full", advice=advice)
