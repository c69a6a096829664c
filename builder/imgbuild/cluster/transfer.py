"""Sending an image, data or a project to a login node: only what has changed, to a name made from its digest."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from imgbuild import shell
from imgbuild.cluster.remote import Remote
from imgbuild.cluster.site import Site
from imgbuild.errors import Error
from imgbuild.launch.image import file_name
from imgbuild.progress import SILENT, Progress
from imgbuild.system import cache, process, threads

WORTH_A_LINE = 200 << 20
NO_ROOM = re.compile(r"No space left|quota exceeded|File too large", re.IGNORECASE)
STATISTICS = re.compile(r"(?m)^(Number of|Total|Literal|Matched|Unmatched|File list|sent \d|total size).*\n?")


@dataclass(frozen=True)
class Parcel:
    source: Path
    path: str  # Its final name, relative to the remote directory.
    what: str  # For messages.
    version: str = ""  # As `version_of` gave it when that name was made. Empty for a copy that nobody else changes.

    @property
    def is_image(self) -> bool:
        return self.path.startswith("images/")


def image_parcel(file: Path, name: str, kind: str, progress: Progress, *, remember: bool = True) -> Parcel:
    version, what = version_of(file), "the image's changes" if kind == "top" else "the image"
    if not (digest := cache.read_record("outputs", f"digest {version}")):
        with (
            (progress if file.stat().st_size > WORTH_A_LINE else SILENT).task(f"Hashing {what}"),
            file.open("rb") as stream,
        ):
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        with contextlib.suppress(Error):
            if remember:
                cache.write_record("outputs", f"digest {version}", digest)
    return Parcel(file, f"images/{name}-{digest}.{kind}", what, version)


def data_parcel(path: Path) -> Parcel:
    """Data is named for its listing, so that unchanged data is not even read."""
    version = version_of(path)
    return Parcel(path, f"data/{file_name(path.name)}-{version}", str(path), version)


def version_of(path: Path) -> str:
    """Return a digest that changes whenever a file at or below the path does."""
    if cache.holds(path):  # Such a file never changes, but each use changes its time.
        return f"{path.name} {path.stat().st_ino}"
    digest = hashlib.sha256(os.fsencode(os.uname().nodename))
    for name, status in _listing(str(path), set()):
        digest.update(ascii((name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()


def _listing(path: str, seen: set[tuple[int, int]]) -> Iterator[tuple[str, os.stat_result]]:
    status = Path(path).stat(follow_symlinks=Path(path).exists())
    yield path, status
    if Path(path).is_dir() and (status.st_dev, status.st_ino) not in seen:
        seen.add((status.st_dev, status.st_ino))
        for child in sorted(Path(path).iterdir()):
            yield from _listing(str(child), seen)


def send_all(parcels: Sequence[Parcel], site: Site, token: str, keep: int, progress: Progress) -> int:
    """Return how many bytes went over the connection. `keep` is how many may stay for jobs that have ended."""
    remote, directory = site.remote, site.directory
    sizes = (word for one in parcels for word in (one.path, str(one.source.stat().st_size if one.is_image else 0)))
    words = str(directory), token, site.cluster, str(keep >> 10), *sizes
    places = remote.call("open_store", *words, doing=f"use {directory}")
    missing = [(parcel, found.split("\n")) for parcel, found in zip(parcels, places, strict=True) if found]
    return sum(threads.each(lambda pair: _send(*pair, site, token, progress), missing, at_once=len(missing) or 1))


def _send(parcel: Parcel, places: Sequence[str], site: Site, token: str, progress: Progress) -> int:
    remote, directory, what = site.remote, site.directory, parcel.what
    target, *earlier = places
    options = ["--stats", "--partial", "--perms", "--chmod=u+rw"]
    if parcel.is_image:
        source, destination = str(parcel.source), f"{target}/{Path(parcel.path).name}"
        options += ["--copy-links", "--ignore-times", "--copy-dest=../old"]
    else:
        # Without --checksum, rsync would miss an edit that keeps a file's size and the second of its time.
        source, destination = f"{parcel.source}/" if parcel.source.is_dir() else str(parcel.source), f"{target}/"
        options += ["--recursive", "--times", "--checksum", "--links"]
        options += ["--copy-unsafe-links"] if parcel.path.startswith("data/") else []
        options += [] if parcel.source.is_dir() else ["--copy-links"]
        options += (f"--link-dest=../../../{path}" for path in earlier)
    if remote.host:  # Versions of rsync differ in how they quote a remote path, so it gets only our own plain names.
        options.append(f"--rsync-path=cd {shell.quote(str(directory))} && rsync")
    with progress.task(f"Sending {what} to {remote.name}") as task:
        argv = remote.rsync(*options, source, remote.place(destination if remote.host else directory / destination))
        result = process.follow(argv, task.output, env={"LC_ALL": "C"})
        if result.status:
            _explain_failure(result, parcel, remote, directory, token)
        elif parcel.version and version_of(parcel.source) != parcel.version:
            raise Error(f"{parcel.source} has changed while it was sent", advice="Submit again.")
        remote.call("accept", str(directory), target, parcel.path, doing=f"keep {what}")
    return bytes_moved(result, "sent")


def bytes_moved(rsync: process.Result, how: str) -> int:
    found = re.search(rf"(?m)^Total bytes {how}: ([\d,]+)", rsync.output)
    return int(found[1].replace(",", "")) if found else 0


def rsync_errors(rsync: process.Result) -> str:
    """Return the end of rsync's output, without what --stats adds."""
    return process.Result(1, STATISTICS.sub("", rsync.output).strip().encode()).tail


def _explain_failure(result: process.Result, parcel: Parcel, remote: Remote, directory: Path, token: str) -> None:
    """Raise the error, unless another submission has delivered the same parcel meanwhile."""
    advice = "Submit again, and the transfer goes on from where it stopped."
    with contextlib.suppress(Error):
        if remote.call("has", str(directory), parcel.path, doing="look"):
            return
    if NO_ROOM.search(result.output):
        advice = f"Make room in {remote.place(directory)}, or choose another directory with --remote-dir."
        with contextlib.suppress(Error):
            remote.call("abandon", str(directory), token, "everything", doing="clean up")
    raise Error(f"cannot send {parcel.what} to {remote.name}", details=rsync_errors(result), advice=advice)
