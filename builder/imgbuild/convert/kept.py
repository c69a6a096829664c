"""Converted files that live in the cache, for commands whose user names no output."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

from imgbuild.convert.outputs import REVISION, Outputs
from imgbuild.progress import Progress
from imgbuild.system import cache


def kept_file(name: str, version: str, *, kind: str, compression: str, write: Callable[[Outputs], object]) -> Path:
    """Return the .sqsh or SIF of one version of an image, calling `write` if the cache does not have it.

    Each name keeps only its last version, so that edits do not fill the cache.
    """
    prefix, digest = (_digest(text) for text in (name, f"{REVISION} {compression} {version}"))
    path = cache.directory("converted") / f"{prefix[:16]}-{digest}.{kind}"
    if _can_reuse(path):
        return path
    write(Outputs(compression=compression, sqsh=path) if kind == "sqsh" else Outputs(compression=compression, sif=path))
    for old in path.parent.glob(f"{prefix[:16]}-*.{kind}"):
        if old != path:
            old.unlink(missing_ok=True)
    return path


def last_kept(name: str, kind: str) -> Path | None:
    """Return whichever version `kept_file` has."""
    return next(filter(_can_reuse, cache.directory("converted").glob(f"{_digest(name)[:16]}-*.{kind}")), None)


def _can_reuse(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        if cache.is_ours(file):
            cache.mark_used(path)
            return True
    return False


@contextlib.contextmanager
def held(convert: Callable[[], Path], progress: Progress) -> Iterator[Path]:
    """Yield a hard link to a file that `convert` keeps in the cache, which no pruning removes during the block."""
    with cache.scratch() as scratch:
        with cache.pruned_afterwards(progress):
            file = convert()
            if cache.holds(file):
                with contextlib.suppress(OSError):  # Some filesystems have no hard links.
                    (scratch / file.name).hardlink_to(file)
                    file = scratch / file.name
        yield file


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()
