"""A `Plan`: one variant with every block, variable and condition resolved.

Renderers, engines and the build read plans and know nothing of YAML. Paths inside the image are absolute.
"""

import itertools
import re
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from imgbuild.errors import Place
from imgbuild.oci.platform import Platform


@dataclass(frozen=True)
class Origin:
    """Where a step or check was written, and the block that holds it, if any."""

    at: Place
    block: str | None = None
    file: str = ""  # The source file as generated files name it, which is the same on every machine.
    comment: str = ""  # The YAML comment above the step.
    used_at: Place | None = None  # For a step of a bundled block: the user's `use` step that led to it.

    @property
    def own_place(self) -> Place:
        """Where the user can change this step, and so where its errors point."""
        return self.used_at or self.at


@dataclass(frozen=True)
class _Written:
    origin: Origin


@dataclass(frozen=True)
class Packages(_Written):
    names: tuple[tuple[str, tuple[str, ...]], ...]  # Package names by manager; the manager "any" fits every base.
    automatic: tuple[str, ...] = ()  # Those that a lock file has added, and that apt must take for dependencies.
    listed_in: str = ""  # A file in the image, with lines of LIBRARY PACKAGE. Those that it lacks are installed too.
    for_fabric: bool = False  # They are installed only if the image needs the verbs libraries, and lacks them.

    @property
    def for_apt(self) -> list[str]:
        return [name for manager, names in self.names if manager in ("any", "apt") for name in names]

    def fits(self, manager: str) -> bool:
        """Whether it has been written for a base with this package manager."""
        return bool(self.listed_in) or any(one == manager or (one == "any" and names) for one, names in self.names)


@dataclass(frozen=True)
class Fetch(_Written):
    url: str
    sha256: str
    to: str
    unpack: bool = False
    strip: int = 0
    mode: int = 0o644


@dataclass(frozen=True)
class Git(_Written):
    url: str  # As written. A relative path starts at `directory`.
    directory: Path
    ref: str
    to: str
    submodules: bool = True
    commit: str = ""  # Empty until a lock file or the repository has said what `ref` is.


@dataclass(frozen=True)
class Workdir(_Written):
    path: str


@dataclass(frozen=True)
class Copy(_Written):
    """One file, which becomes `to`, or the contents of a directory, which go into `to`."""

    source: Path
    name: str  # The path of `source` relative to its recipe or block, without any leading "..".
    to: str
    # For a directory: its files, links and empty directories, relative to `source`.
    members: tuple[str, ...] | None = None
    mode: int | None = None
    owner: str | None = None
    gitignore: bool | None = None  # None if the recipe does not say whether it wants what git ignores.
    late: bool = False  # It is code that changes often, and is no part of what a lock file describes.
    preserve: bool = False  # Modes, times and hard links are the host's, and `members` has every directory.
    unpack: bool = False  # `source` is a tar archive, whose contents go into `to`.
    chmod: str = ""  # A symbolic mode, in place of `mode`.
    inner_name: str = ""  # The name that it gets in `to`, if that turns out to be a directory.


@dataclass(frozen=True)
class CopyFromStage(_Written):
    """A file, or the contents of a directory, from a build stage. A `to` that ends with "/" is a directory."""

    stage: str
    source: str
    to: str
    mode: int | None = None
    owner: str | None = None
    chmod: str = ""
    inner_name: str = ""
    ignore: tuple[str, ...] = ()  # The lines of a .dockerignore in `source`.


@dataclass(frozen=True)
class File(_Written):
    path: str
    content: str
    mode: int = 0o644
    manager: str = ""  # "pip" or "conda", if it is the JSON request for that installer, which a lock file adds pins to.
    name: str = ""  # Its name, if `path` turns out to be a directory.
    owner: str | None = None
    chmod: str = ""


class Mount(NamedTuple):
    """What one step finds at `to`: a stage's path, a lasting cache, a secret, an ssh agent, or an empty directory."""

    to: str
    stage: str = ""
    source: str = ""
    cache: str = ""
    writable: bool = False
    secret: str = ""
    ssh: str = ""
    mode: int | None = None  # Of a cache, a secret or an agent.
    owner: tuple[int, int] | None = None

    @property
    def effective_mode(self) -> int:
        default = 0o400 if self.secret else 0o666 if self.ssh else 0o777
        return default if self.mode is None else self.mode


@dataclass(frozen=True)
class Run(_Written):
    script: str
    mounts: tuple[Mount, ...] = ()
    offline: bool = False
    has_own_shell: bool = False  # The script only starts another interpreter.
    resumable: bool = False  # In a block's build stage: it may run on top of the outputs of its last run.


@dataclass(frozen=True)
class Variable:
    name: str
    value: str
    how: Literal["set", "prepend", "append"] = "set"
    comment: str = ""
    separator: str = ":"

    def applied_to(self, before: str) -> str:
        """Return the variable's new value."""
        if self.how == "set" or not before:
            return self.value
        return self.separator.join((self.value, before) if self.how == "prepend" else (before, self.value))


@dataclass(frozen=True)
class Env(_Written):
    variables: tuple[Variable, ...]


@dataclass(frozen=True)
class Alias(_Written):
    commands: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class User(_Written):
    name: str


@dataclass(frozen=True)
class Labels(_Written):
    labels: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Outputs(_Written):
    """Paths that a block's build stage made, copied to the same places."""

    stage: str
    paths: tuple[str, ...]


@dataclass(frozen=True)
class Checkpoint(_Written):
    """Names the steps so far, so that a build stage can start from their result."""

    name: str


Step = (
    Packages | Fetch | Git | Workdir | Copy | CopyFromStage | File | Run | Env | Alias | User | Labels | Outputs
) | Checkpoint


@dataclass(frozen=True)
class Stage:
    name: str
    steps: tuple[Step, ...]
    base: str | None = None  # None means the plan's base.
    parent: str | None = None  # A checkpoint or another stage that it starts from, in place of a base.
    late: bool = False  # As for `Copy`.


@dataclass(frozen=True)
class Check(_Written):
    run: str
    expect: str | None = None


ACCEPT_LICENCE = "accept_licence"


@dataclass(frozen=True)
class Licence(_Written):
    """A block's terms, which the user has not accepted."""

    terms: str

    @property
    def setting(self) -> str:
        return f"--set {self.origin.block}.{ACCEPT_LICENCE}=true"

    @property
    def argument(self) -> str:
        """The build argument that accepts the terms in a generated file."""
        return re.sub(r"\W", "_", f"{ACCEPT_LICENCE}_{self.origin.block}").upper()


@dataclass(frozen=True)
class Bake:
    enabled: bool = True
    files: tuple[str, ...] = ()  # Start-up files to read; none means those of an interactive bash.
    exclude: tuple[str, ...] = ()


Entrypoint = Literal["strip", "keep", "bake"] | tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    """One variant of a recipe, for one platform."""

    name: str
    variant: str
    recipe: Path
    base: str
    platform: Platform
    stages: tuple[Stage, ...] = ()
    """Build stages, each before any stage that copies from it."""
    steps: tuple[Step, ...] = ()
    entrypoint: Entrypoint = "strip"
    cmd: tuple[str, ...] | None = None
    bake: Bake = Bake()
    checks: tuple[Check, ...] = ()
    blocks: tuple[str, ...] = ()
    """Every block used, including those of build stages."""
    licences: tuple[Licence, ...] = ()
    pins: tuple[tuple[str, str], ...] = ()
    """From a lock file: a digest for each base."""
    captured: tuple[tuple[str, str], ...] | None = None
    """From a lock file: the variables that baking found."""
    upgraded: bool = False
    """imgbuild has changed since the lock file was written, so baking may find different variables."""
    own_parts: tuple[Step | Check | str, ...] = ()
    """What the user wrote, in order. A string stands for a bundled block, or a stage's start or end."""
    warnings: tuple[str, ...] = ()
    base_files: tuple[tuple[str, str], ...] = ()
    """For each base that is a .sqsh or SIF: its name in engines, and its SOURCE."""
    base_facts: tuple[tuple[str, str, str], ...] = ()
    """What expressions have read from the config of a base: the base, the fact's name and its value."""
    unpinned: tuple[str, ...] | None = None
    """From a lock file that pins packages: those that `run` steps have installed, as "MANAGER PLACE NAME VERSION"."""
    locked_at: str = ""
    """When the lock file pinned the packages."""
    has_sites: bool = False
    """Whether the recipe's file names the user's clusters, and so stays out of copied directories."""
    says_entrypoint: bool = True
    """Whether the recipe has that key."""
    groups: tuple[str, ...] = ()
    """Dependency groups that only this run has asked for."""
    skips_triggers: bool = False
    """Whether the ONBUILD instructions of its bases are left out."""
    verbs: bool = False
    """Whether it gets the verbs libraries if its software needs them. `with_verbs` makes that a step."""
    without_fabrics: Callable[[], "Plan"] | None = field(default=None, compare=False, repr=False)
    """Resolves the variant as a lock file has it that was written before images got a fabric's libraries."""

    @property
    def keeps_entrypoints_variables(self) -> bool:
        """Whether the base's entrypoint is stripped only by default, and so has its variables baked."""
        return not self.says_entrypoint and self.bake.enabled

    @property
    def bases(self) -> list[str]:
        """The plan's base, then those of its stages."""
        return list(dict.fromkeys([self.base, *(stage.base for stage in self.stages if stage.base)]))

    def pinned(self, base: str) -> str:
        """Return the name to build from. Local images get no digest, because engines cannot find them by one."""
        digest = dict(self.pins).get(base)
        return f"{base}@{digest}" if digest and "@" not in base and not base.startswith("localhost/") else base

    @property
    def workdir(self) -> str | None:
        """The path of the last `workdir` step."""
        return next((step.path for step in reversed(self.steps) if isinstance(step, Workdir)), None)

    @property
    def every_step(self) -> list[Step]:
        """The build stages' steps, then the plan's own."""
        return [*(step for stage in self.stages for step in stage.steps), *self.steps]

    def with_steps(self, change: Callable[[str, tuple[Step, ...]], Iterable[Step]]) -> "Plan":
        """Replace the steps of each stage. `change` gets a stage's name, which is "" for the image, and its steps."""
        stages = tuple(replace(stage, steps=tuple(change(stage.name, stage.steps))) for stage in self.stages)
        return replace(self, stages=stages, steps=tuple(change("", self.steps)))


def stages_read_by(step: Step) -> list[str]:
    if isinstance(step, Run):
        return [mount.stage for mount in step.mounts if mount.stage]
    return [step.stage] if isinstance(step, Outputs | CopyFromStage) else []


def unused_name(stem: str, taken: Container[str]) -> str:
    """`stem`, or else the first of `stem-2`, `stem-3`... that is free."""
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)
