"""The one downloader, for registry blobs, published files and `fetch` steps.

A large download is also written to a file as it is read. If the run ends early, the next one goes on from there.
"""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from imgbuild.errors import Damaged, Error, Stale
from imgbuild.system import abandoned, atomic, cache, places, ranges
from imgbuild.system.ranges import Resource

CHUNK = 1 << 20
IDLE_SECONDS = 300  # After this, a download on another machine counts as ended.
# A copy that serves only to resume is kept if the disk has this many times its size free.
ROOM_FOR_COPY = 4


class WrongDigest(Exception):
    """Its argument is the digest that the bytes really have."""


class Download:
    def __init__(self, body: ranges.Body, file: BinaryIO | None, *, is_kept: bool) -> None:
        self._body, self._file, self._is_kept = body, file, is_kept
        self.size, self.position = body.size, 0
        self.resumed = os.fstat(file.fileno()).st_size if file else 0
        self.hashed = hashlib.sha256()

    def read(self, size: int, /) -> bytes:
        """Return fewer bytes than `size` only at the end."""
        pieces = []
        while size and (piece := self._next(size)):
            pieces.append(piece)
            size -= len(piece)
            self.position += len(piece)
        data = b"".join(pieces)
        if self._is_kept and self._file:
            self.hashed.update(data)
            atomic.start_writeback(self._file, self.position - len(data), len(data))
        return data

    def _next(self, size: int) -> bytes:
        if self._file and self.position < self.resumed:
            return self._file.read(min(size, self.resumed - self.position))
        rest = data = self._body.read1(size)
        try:
            while self._file and rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            assert self._file
            if self._is_kept:
                raise places.cannot_write(Path(self._file.name), error) from error
            self._file.truncate(0)
            self._file = None
        return data


@contextlib.contextmanager
def downloading(
    resource: Resource, digest: str = "", *, to: Path | None = None, mode: int = 0o600
) -> Iterator[Download]:
    """Open a download. Without the `digest` of its content, it cannot go on in a later run.

    Given `to`, the caller reads to the end, and the bytes become that file. If they have another digest, WrongDigest
    is raised, and `to` stays as it was.
    """
    with contextlib.ExitStack() as stack:
        file = None
        if to:
            in_cache = to.is_relative_to(cache.root())
            directory = cache.directory("partial") if in_cache else to.resolve().parent
            file = stack.enter_context(_partial(directory, digest, mode, alone=not in_cache))
        elif digest and resource.size and _is_worth_a_copy(resource.size):
            with contextlib.suppress(Error):
                file = stack.enter_context(_partial(cache.directory("partial"), digest, mode, alone=False))
        if start := os.fstat(file.fileno()).st_size if file else 0:
            resource.say(f"going on from byte {start:,}, which an earlier run has reached")
        body = stack.enter_context(contextlib.closing(ranges.Body(resource, start)))
        yield (download := Download(body, file, is_kept=to is not None))
        if to and file:
            if (found := f"sha256:{download.hashed.hexdigest()}") != digest:
                raise WrongDigest(found)
            try:
                atomic.install(file, Path(file.name), to)
            except OSError as error:
                raise places.cannot_write(to, error) from error


def drain(download: Download, advance: Callable[[int], None], max_size: float = float("inf")) -> None:
    while download.position <= max_size and (chunk := download.read(CHUNK)):
        advance(len(chunk))


def _is_worth_a_copy(size: int) -> bool:
    with contextlib.suppress(Error, OSError):
        return size >= ranges.LARGE and size * ROOM_FOR_COPY < shutil.disk_usage(cache.directory("partial")).free
    return False


@contextlib.contextmanager
def _partial(directory: Path, digest: str, mode: int, *, alone: bool) -> Iterator[BinaryIO]:
    """Open a download's file, with what an earlier run has left in it. If `alone`, others that are left get removed."""

    def named(owner: str) -> Path:
        return directory / f".imgbuild-{owner}-{digest.removeprefix('sha256:')}-{os.urandom(4).hex()}.download"

    path = named(abandoned.owner())
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for earlier, name in _left_behind(directory):
            with contextlib.suppress(OSError):  # Of several processes, only one can rename it.
                if digest.endswith(name["digest"]):
                    earlier.rename(path)
                elif alone:
                    earlier.unlink()
        file = open(path, "r+b", 0, opener=lambda name, flags: os.open(name, flags | os.O_CREAT, mode))  # noqa: SIM115
    except OSError as error:
        raise places.cannot_write(path, error) from error
    resumed = path.stat().st_size
    try:
        with file:
            yield file
    except (WrongDigest, Damaged) as error:
        if resumed:
            summary = f"the part of {digest} that an earlier run had downloaded is damaged, and has been removed"
            raise Stale(summary, advice="Run the command again.") from error
        raise
    except BaseException as error:
        is_full = any(getattr(cause, "errno", None) in places.DISK_FULL for cause in (error, error.__cause__))
        with contextlib.suppress(OSError):
            if not is_full and path.stat().st_size >= CHUNK:
                path.rename(named(abandoned.NOBODY))
        raise
    finally:
        path.unlink(missing_ok=True)


def _left_behind(directory: Path) -> Iterator[tuple[Path, re.Match[str]]]:
    for path in directory.glob(".imgbuild-*.download"):
        with contextlib.suppress(OSError):
            name, status = re.fullmatch(cache.PARTS["partial"], path.name), path.lstat()
            if name and status.st_uid == os.geteuid() and abandoned.is_abandoned(name, status, IDLE_SECONDS):
                yield path, name
