"""A submitted job's record, which is kept on the cluster, beside each task's results, and on this machine."""

import contextlib
import datetime
import json
import os
import re
import socket
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import platformdirs

from imgbuild.errors import Error
from imgbuild.system import atomic, places

FORMAT = 1
MAX_CHANGES = 200


@dataclass(frozen=True)
class Record:
    """It holds no variable's value. docs/jobs.md describes the fields."""

    id: str  # The token of login.sh.
    submitted: str
    machine: str
    project: str
    command: list[str]
    options: list[str]
    variables: list[str]
    array: str | None
    sweep: dict[str, list[str]]
    resume: int | None
    runtime: str
    image_id: str
    image: str
    lower: str | None
    files: str | None
    stage: str | None
    binds: list[str]
    commit: str | None
    changes: list[str] | None
    login_cluster: str
    logs: list[str]
    log: str
    results: str
    rerun_of: str | None = None
    format: int = FORMAT

    def text(self) -> str:
        return json.dumps(asdict(self), indent=1)


def parse_record(document: Any) -> Record:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise Error("a job's record is from a newer imgbuild, or is damaged", advice="Upgrade imgbuild.")
    try:
        return Record(**{one.name: document[one.name] for one in fields(Record)})
    except KeyError as error:
        raise Error(f"a job's record is damaged: it has no {error}") from None


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


def this_machine() -> str:
    return socket.gethostname()


def without_values(option: str) -> str:
    """Remove the values from sbatch's --export, since they may be secrets."""
    head, equals, rest = option.partition("=")
    return head + equals + re.sub(r"=[^,]*", "", rest) if head == "--export" else option


@dataclass(frozen=True)
class Entry:
    """A job, and where it is."""

    job: str
    cluster: str  # Empty for the login node's own.
    host: str | None
    directory: str
    record: Record


def index() -> Path:
    return places.expanded(os.environ.get("IMGBUILD_RECORDS") or f"{platformdirs.user_state_dir('imgbuild')}/jobs")


def remember(entry: Entry) -> None:
    index().mkdir(0o700, parents=True, exist_ok=True)
    with atomic.replace(index() / f"{entry.record.id}.json", 0o600, durable=False) as file:
        file.write(json.dumps(asdict(entry)).encode())


def remembered() -> list[Entry]:
    """Return the jobs that this machine has submitted, oldest first."""
    return sorted(_entries(), key=lambda entry: entry.record.submitted)


def _entries() -> Iterator[Entry]:
    for path in index().glob("*.json"):
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, Error):
            document = json.loads(path.read_bytes())
            yield Entry(**document | {"record": parse_record(document["record"])})
