"""The user's cache folder.

Homes are often on NFS, where locks hang, so nothing here is locked: entries appear by an atomic rename
and never change afterwards.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from imgbuild.errors import Error


def folder(name: str) -> Path:
    """One part of the cache, made private to its user on first use."""
    root = Path(os.environ.get("IMGBUILD_CACHE") or platformdirs.user_cache_dir("imgbuild"))
    path = root.expanduser().absolute() / name
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise Error(
            f"cannot use the cache folder {root}: {error.strerror}",
            advice="Set IMGBUILD_CACHE to a folder that you can write to.",
        ) from error
    return path


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A short-lived folder on the cache's filesystem, so that cached files can be linked into it."""
    with tempfile.TemporaryDirectory(dir=folder("tmp"), ignore_cleanup_errors=True) as path:
        yield Path(path)
