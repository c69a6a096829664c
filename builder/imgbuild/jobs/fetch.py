"""`jobs fetch`: what a job has written, and its logs, into a directory here.

A list in that directory says which files have been fetched, so that no other is ever replaced.
"""

import contextlib
import json
import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from imgbuild.cluster.remote import Remote
from imgbuild.cluster.transfer import bytes_moved, rsync_errors
from imgbuild.environment import credentials
from imgbuild.errors import Error
from imgbuild.jobs.state import JobState
from imgbuild.progress import Progress
from imgbuild.recipe.files import JOB_MARK
from imgbuild.system import atomic, cache, process

LIST, STAGING = ".imgbuild-fetched", ".imgbuild-partial"
RECORD = ".imgbuild-record.json"
PARTIAL, VANISHED = 23, 24  # rsync's exit statuses.


class Written(NamedTuple):
    path: str  # On the cluster.
    name: str  # Here.
    version: str  # Its size and time.


@dataclass
class Fetched:
    directory: Path
    files: list[str] = field(default_factory=list)  # The new ones.
    received: int = 0
    beside: list[str] = field(default_factory=list)  # Files that have another name, since theirs was taken.
    left: list[str] = field(default_factory=list)  # Those that look like credentials.


def fetch(remote: Remote, job: JobState, output: Path, progress: Progress) -> Fetched:
    output.mkdir(parents=True, exist_ok=True)
    output = output.resolve()
    fetched, known = Fetched(output), {}
    with contextlib.suppress(FileNotFoundError, ValueError):
        known = json.loads((output / LIST).read_bytes())
    wanted = []
    for file in _written(remote, job):
        source, before = f"{remote.name}:{file.path}", known.get(file.name, {})
        is_known = (before.get("source"), before.get("version")) == (source, file.version)
        if _is_private(file.name) or (is_known and before["name"] is None):
            fetched.left.append(file.name)
        elif not (is_known and os.path.lexists(output / before["name"])) and (
            remote.host or output / file.name != Path(file.path).resolve()
        ):
            wanted.append(file)
    if not wanted:
        return fetched
    staging = output / STAGING
    staging.mkdir(0o700, exist_ok=True)
    # The last version is the basis of the next. rsync replaces this link, and writes nothing to it.
    for file in wanted:
        with contextlib.suppress(OSError):
            (basis := staging / file.path[1:]).parent.mkdir(parents=True, exist_ok=True)
            os.link(output / file.name, basis, follow_symlinks=False)
    fetched.received = _transfer(remote, wanted, staging, progress)
    try:
        for file in wanted:
            if os.path.lexists(arrived := staging / file.path[1:]) and not _is_same_file(arrived, output / file.name):
                source = f"{remote.name}:{file.path}"
                name = _put(arrived, file, known.get(file.name, {}), source, job.entry.job, fetched)
                known[file.name] = {
                    "source": source,
                    "version": file.version,
                    "name": name,
                    "here": name and _version(output / name),
                }
    finally:
        with atomic.replace(output / LIST) as listing:
            listing.write(json.dumps(known).encode())
    cache.remove_tree(staging)
    return fetched


def _written(remote: Remote, job: JobState) -> Iterator[Written]:
    tops: dict[str, str] = {}
    for task in job.tasks:
        results = task.notes.get("results", "")
        own = task.notes.get("own") or results
        tops |= {results: f"job-{task.name}/final_log", own: f"job-{task.name}"}
        tops |= {path: posixpath.basename(path) for path in (task.notes.get(key, "") for key in ("log", "error"))}
    tops = {path: name for path, name in tops.items() if path.startswith("/") and not path.startswith("/dev/")}
    names = list(tops.values())
    project, *listings = remote.call(
        "list_written", job.entry.record.files or "/dev/null", *tops, doing="list the files"
    )
    # While a job runs, its directory has copies of the project. Some filesystems keep only whole seconds.
    copies = {(size, time.partition(".")[0], path) for size, time, path in _rows(project)}
    for (top, name), listing in zip(tops.items(), listings, strict=True):
        name = name if names.count(name) == 1 else "-".join(top.split("/")[-2:])
        for size, time, path in _rows(listing):
            is_ours = path.startswith(".imgbuild-") and path != RECORD
            if not is_ours and (size, time.partition(".")[0], path) not in copies:
                yield Written(
                    posixpath.join(top, path).rstrip("/"), posixpath.join(name, path).rstrip("/"), f"{size} {time}"
                )


def _rows(listing: str) -> Iterator[list[str]]:
    return (row.split(" ", 2) for row in listing.split("\0") if row)


def _is_private(name: str) -> bool:
    """Programs keep their logins among the hidden files of the job's home."""
    return name.partition("/")[2].startswith("home/.") or credentials.is_private_place(f"/{name}")


def _transfer(remote: Remote, files: Sequence[Written], staging: Path, progress: Progress) -> int:
    (listed := staging / ".list").write_bytes(b"\0".join(os.fsencode(file.path[1:]) for file in files))
    options = ["--stats", "--partial", "--ignore-times", "--links", "--times", "--perms", "--chmod=u+rw"]
    options += ["--no-implied-dirs", "--from0", f"--files-from={listed}"]
    with progress.task(f"Fetching {len(files):,} files from {remote.name}") as task:
        argv = remote.rsync(*options, remote.place("/"), f"{staging}/")
        result = process.follow(argv, task.output, env={"LC_ALL": "C"})
    # A job that runs may have removed a file since it was listed.
    faults = [line for line in result.output.splitlines() if line.startswith("rsync:") and "No such file" not in line]
    if result.status and (faults or result.status not in (PARTIAL, VANISHED)):
        advice = "Fetch again, and it goes on from there."
        raise Error(f"cannot fetch from {remote.name}", details=rsync_errors(result), advice=advice)
    return bytes_moved(result, "received")


def _is_same_file(one: Path, other: Path) -> bool:
    return os.path.lexists(other) and os.path.samestat(one.lstat(), other.lstat())


def _version(path: Path) -> str | None:
    return f"{(status := path.lstat()).st_size} {status.st_mtime_ns}" if os.path.lexists(path) else None


def _put(arrived: Path, file: Written, before: dict[str, str], source: str, job: str, fetched: Fetched) -> str | None:
    """Move a file out of staging. Return the name that it gets, or None for a credential, which is not kept."""
    if not arrived.is_symlink():
        with arrived.open("rb") as stream:
            is_log_or_record = "/" not in file.name or file.name.endswith(RECORD)
            if not is_log_or_record and credentials.holds_credential(f"/{file.name}", stream.read(credentials.HEAD)):
                fetched.left.append(file.name)
                return None
    output = fetched.directory
    top, slash, rest = file.name.partition("/")
    last_fetch = before.get("source"), before.get("name"), before.get("here")
    for number in range(1000):
        suffix = f".~{job}{f'-{number}' if number > 1 else ''}~" if number else ""
        # Where a file or a link of the user's is in the way of a directory, the whole directory gets another name.
        name = f"{top}{suffix}{slash}{rest}" if not _has_plain_parents(output, file.name) else file.name + suffix
        is_as_fetched = last_fetch == (source, name, _version(output / name))
        if _has_plain_parents(output, name) and (is_as_fetched or not os.path.lexists(output / name)):
            break
    if slash and not (directory := output / name.partition("/")[0]).exists():
        directory.mkdir()
        (directory / JOB_MARK).touch()
    (output / name).parent.mkdir(parents=True, exist_ok=True)
    arrived.rename(output / name)
    (fetched.beside if name != file.name else fetched.files).append(name)
    return name


def _has_plain_parents(output: Path, name: str) -> bool:
    parents = (output / parent for parent in Path(name).parents[:-1])
    return not any(path.is_symlink() or path.is_file() for path in parents)
