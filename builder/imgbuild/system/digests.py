"""The digests of files, and whatever else is read from them. What takes long to compute is kept in the cache."""

import contextlib
import hashlib
import os
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar, cast

from imgbuild.errors import Error
from imgbuild.system import cache

WORTH_KEEPING = 4 << 20
# Within one tick of a filesystem's clock, a file can change again and keep its times.
SETTLED_SECONDS = 2
GROUPS = 64

Version = tuple[int, int, int, int, int]
Json = TypeVar("Json")


def version_of(status: os.stat_result) -> Version:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_digest(path: Path) -> str:
    def read() -> str:
        with path.open("rb") as file:
            return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()

    if (status := path.stat()).st_size < WORTH_KEEPING:
        return read()
    return _remembered(ascii(path.absolute()), (), [version_of(status)], read)


def of_each(purpose: str, top: Path, names: Sequence[str], compute: Callable[[str], Json]) -> dict[str, Json]:
    """Return what `compute` gives for each file below `top`. Of many, only a changed file's group is read again."""
    if len(names) < GROUPS:
        return {name: compute(name) for name in names}
    groups = defaultdict[int, list[str]](list)
    for name in names:
        groups[zlib.crc32(os.fsencode(name)) % GROUPS].append(name)

    def of_group(number: int, group: list[str]) -> dict[str, Json]:
        return of_all(f"{purpose} {number}", top, group, lambda: {name: compute(name) for name in group})

    return {name: result for pair in groups.items() for name, result in of_group(*pair).items()}


def of_all(purpose: str, top: Path, names: Sequence[str], compute: Callable[[], Json]) -> Json:
    """Return what `compute` gave when these files below `top` were last as they are, or else call it."""
    directory = str(top)
    versions = (version_of(os.lstat(f"{directory}/{name}")) for name in names)
    return _remembered(ascii([purpose, directory]), names, versions, compute)


def _remembered(key: str, names: Sequence[str], versions: Iterable[Version], compute: Callable[[], Json]) -> Json:
    versions, started = list(versions), time.time()
    state = hashlib.sha256(ascii([os.uname().nodename, versions, names]).encode()).hexdigest()
    match cache.read_record("digests", key):
        case [str(then), result] if then == state:
            return cast(Json, result)
    result = compute()
    if max(version[-1] for version in versions) / 1e9 < started - SETTLED_SECONDS:
        with contextlib.suppress(Error):
            cache.write_record("digests", key, [state, result])
    return result
