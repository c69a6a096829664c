"""The files that a `copy` step takes, as they are now."""

import stat
from pathlib import Path
from typing import NamedTuple

from imgbuild import plan as p
from imgbuild.system.digests import file_digest, of_each


class FileState(NamedTuple):
    mode: int  # With its kind, as in `st_mode`.
    size: int
    content: str  # A file's sha256 in hexadecimal, or a symbolic link's target.


def state_of(path: Path) -> FileState:
    status, content = path.lstat(), ""
    if stat.S_ISLNK(status.st_mode):
        content = str(path.readlink())
    elif stat.S_ISREG(status.st_mode):
        content = file_digest(path).removeprefix("sha256:")
    return FileState(status.st_mode, status.st_size, content)


def member_states(step: p.Copy) -> dict[str, FileState]:
    states = of_each("states", step.source, step.members or (), lambda member: state_of(step.source / member))
    return {member: FileState(*states[member]) for member in step.members or ()}
