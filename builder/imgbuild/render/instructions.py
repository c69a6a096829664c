"""The few instructions that a Dockerfile and a definition file can both express."""

import functools
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from imgbuild import plan as p
from imgbuild.oci.image import RuntimeConfig, digest_of
from imgbuild.system.digests import file_digest

ROOT = "0"

Command = tuple[str, ...]  # One shell command, as the rows over which a generated file continues it.


class Status(NamedTuple):
    mode: int  # With its kind, as in `st_mode`.
    mtime: int
    target: str  # A symbolic link's. For a file, the earlier path in its source of which it is a hard link.


@dataclass(frozen=True, slots=True)
class ContextFile:
    content: bytes | Path
    executable: bool = False
    status: Status | None = None  # If it is to be copied as it is. Then it may be a link or a directory too.
    known_digest: str = field(default="", compare=False)

    @property
    def digest(self) -> str:
        if self.known_digest:
            return self.known_digest
        return digest_of(self.content) if isinstance(self.content, bytes) else file_digest(self.content)

    @property
    def traits(self) -> object:
        """What makes it another file to a cache, apart from its content. As in Docker, a new time does not."""
        return [self.status.mode, self.status.target] if self.status else self.executable


def size_and_time(path: Path) -> tuple[int, int]:
    """A plain copy's time is that of the file's last change, so that an edit leaves the other files as they were."""
    status = path.stat()
    return status.st_size, int(status.st_ctime)


@dataclass(frozen=True)
class Source:
    """A file or a directory in the build context."""

    name: str
    # By their paths below `name`, each starting with "/". A single file has the path "".
    files: frozenset[tuple[str, ContextFile]]

    def under(self, name: str) -> dict[str, ContextFile]:
        """Return its files by their paths in a context where it is called `name`."""
        return {name + path: file for path, file in self.files}

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """The sha256 of each file, by its path below `name`."""
        return {path: file.digest for path, file in self.files}

    def conflicts_with(self, other: "Source") -> bool:
        """Whether one of the two would change what the other holds, if both were in one context."""
        outer, inner = sorted((self, other), key=lambda source: len(source.name))
        if not f"{inner.name}/".startswith(f"{outer.name}/"):
            return False
        overlap = {
            name: file for name, file in outer.under(outer.name).items() if f"{name}/".startswith(f"{inner.name}/")
        }
        return overlap != inner.under(inner.name)


@dataclass(frozen=True)
class Copy:
    """Copy a file, or what a directory holds, from the context or from a path in a stage."""

    origin: p.Origin | None
    source: Source | str
    to: str
    stage: str | None = None
    mode: int | None = None
    owner: str | None = None
    unpack: bool = False  # The source is a tar archive.
    each: bool = False  # Copy each file in the source as if it were named, and not the directory's contents.
    ignore: tuple[str, ...] = ()  # For a path in a stage.


@dataclass(frozen=True)
class Shell:
    """Run commands that mean the same to every POSIX shell, until one fails."""

    origin: p.Origin | None
    commands: tuple[Command, ...]
    user: str = ROOT
    in_own_shell: bool = False  # They start in the workdir, and may change their shell's state.
    reads_bash_env: bool = False  # BASH_ENV may be set, and only bash would read it.
    mounts: tuple[p.Mount, ...] = ()
    offline: bool = False


@dataclass(frozen=True)
class Exec:
    """Run a program with exactly these arguments, in the workdir."""

    origin: p.Origin | None
    argv: tuple[str, ...]
    user: str = ROOT
    secrets: tuple[str, ...] = ()
    installs_packages: bool = False
    may_change_user: bool = False  # It runs the user's own commands, or runs them as another user.
    mounts: tuple[p.Mount, ...] = ()
    offline: bool = False
    resumable: bool = False


Instruction = Copy | Shell | Exec | p.Env | p.Workdir | p.Labels


def described(instruction: Instruction) -> list[object]:
    """Return what an instruction does, as JSON: with the digests of its files, and without its place or comments."""
    match instruction:
        case Copy(source=Source() as source):
            files = sorted((path, source.digests[path], file.traits) for path, file in source.files)
            name = posixpath.basename(source.name)
            return [
                "unpack" if instruction.unpack else "each" if instruction.each else "copy",
                name,
                files,
                instruction.to,
                instruction.mode,
                instruction.owner,
            ]
        case p.Env():
            return ["env", [(variable.name, variable.how, variable.value) for variable in instruction.variables]]
    fields = (value for name, value in vars(instruction).items() if name != "origin")
    return [type(instruction).__name__, *fields]


def stages_read_by(instruction: Instruction) -> list[str]:
    if isinstance(instruction, Shell | Exec):
        return [mount.stage for mount in instruction.mounts if mount.stage]
    return [instruction.stage] if isinstance(instruction, Copy) and instruction.stage else []


@dataclass(frozen=True)
class Stage:
    """It starts as root in `/`, or where its `parent` stage has ended. A `base` of None is the plan's own."""

    name: str
    instructions: tuple[Instruction, ...]
    base: str | None = None
    parent: str | None = None


@dataclass(frozen=True)
class Program:
    """A plan as instructions. The last stage is the image."""

    stages: tuple[Stage, ...]
    # Follows the last stage's instructions. A renderer adds the base's entrypoint, when that is to be baked.
    bake: Exec
    after_bake: tuple[Copy, ...]
    runtime: RuntimeConfig
    private: bool  # It is for `imgbuild build`, and not for people to read.

    def used_stages(self) -> list[Stage]:
        """Return the image's stage, after those that it needs."""
        used = {self.stages[-1].name}
        for stage in reversed(self.stages):
            if stage.name in used:
                used.update(filter(None, [stage.parent]), *map(stages_read_by, stage.instructions))
        return [stage for stage in self.stages if stage.name in used]

    def lineage(self, stage: Stage) -> list[Stage]:
        """Return the stages that lead from a base to this one, which comes last."""
        parent = next((other for other in self.stages if other.name == stage.parent), None)
        return [*(self.lineage(parent) if parent else ()), stage]

    def outputs_of(self, stage: Stage) -> list[str]:
        """Return the paths that are copied to the same place from this stage, or from one that continues it."""
        heirs = {other.name for other in self.stages if stage.name in (one.name for one in self.lineage(other))}
        copies = (found for other in self.stages for found in other.instructions if isinstance(found, Copy))
        return sorted({copy.to for copy in copies if copy.stage in heirs and copy.source == copy.to != "/"})

    def from_base(self, stage: Stage) -> list[Instruction]:
        """Return a stage's instructions, after those of its ancestors."""
        return [instruction for part in self.lineage(stage) for instruction in part.instructions]

    def sources(self) -> Iterator[Source]:
        for instruction in (*(found for stage in self.stages for found in stage.instructions), *self.after_bake):
            if isinstance(instruction, Copy) and isinstance(instruction.source, Source):
                yield instruction.source
