"""One stage's instructions while they are written, with the files and the commands of imgbuild's own that it needs."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from imgbuild import environment
from imgbuild import plan as p
from imgbuild.oci.image import RuntimeConfig
from imgbuild.render.instructions import Command, ContextFile, Copy, Exec, Instruction, Shell, Source, Stage

HELPERS = Path(__file__).with_name("helpers")
BUILD_DIRECTORY = f"{environment.HOME}/build"  # For helpers and scripts that only the build needs. Baking removes it.
HOST_SECRET = "imgbuild-host"  # The build secret that holds the host's settings, followed by step.sh.
STEP = ("/bin/sh", f"/run/secrets/{HOST_SECRET}")
MAX_INLINE_COMMANDS = 20


class Copying(NamedTuple):
    """How an engine copies and mounts files."""

    keeps_status: bool = False  # It copies links, modes and times from its context as they are.
    renames_to_ascii_only: bool = False  # buildah fails to give a copied file a new name that is long or not ASCII.
    takes_links_for_directories: bool = False  # buildah does, where a file is copied to a link.
    loses_mount_points: bool = False  # Older releases of buildah delete a directory that a step has mounted over.


@dataclass(frozen=True)
class BuildInputs:
    """What `imgbuild build` knows and a generated file cannot."""

    private: bool = False
    base: RuntimeConfig | None = None
    to_pull: RuntimeConfig | None = None  # The base's config, for an engine that pulls the base itself.
    archives: Mapping[str, Path] = field(default_factory=dict)  # Docker archives that hold bases, by name.
    downloads: Mapping[str, Path] = field(default_factory=dict)  # Verified copies of fetched files, by sha256.
    checkouts: Mapping[p.Git, Path] = field(default_factory=dict)  # Archives of `git` steps, named by their sha256.
    secrets: tuple[str, ...] = ()  # The names of the user's secrets, which `run` steps find in /run/secrets.
    agents: tuple[str, ...] = ()  # The names of the user's ssh agents.
    copying: Copying = field(default_factory=Copying)
    record: bytes | None = None  # The resolved recipe, which goes into the image as /.imgbuild/recipe.json.


def script_file(path: Path, *, private: bool) -> ContextFile:
    """Return one of imgbuild's own scripts as a file for the context."""
    return ContextFile(environment.without_comments(path) if private else path)


@dataclass
class Shared:
    """What the stages of one plan share."""

    plan: p.Plan
    inputs: BuildInputs
    stages: list[Stage] = field(default_factory=list)
    sources: set[Source] = field(default_factory=set)
    scripts: set[str] = field(default_factory=set)

    def source(self, name: str, held: Mapping[str, ContextFile]) -> Source:
        """Add files to the context under their own name. If that is taken, `files/x` becomes `files-2/x`."""
        # No builder must take a part of the name for a pattern, a variable or two words.
        top, *rest = (re.sub(r"[^\w.+\u0300-\u036f-]+", "-", part)[-100:] for part in name.split("/"))
        source, number = Source("/".join([top, *rest]), frozenset(held.items())), 1
        while any(map(source.conflicts_with, self.sources)):
            number += 1
            source = replace(source, name="/".join([f"{top}-{number}", *rest]))
        self.sources.add(source)
        return source


class StageWriter:
    def __init__(self, shared: Shared, base: str | None = None) -> None:
        self.instructions: list[Instruction] = []
        self.shared, self.inputs, self._own_base = shared, shared.inputs, base
        self._helpers: set[str] = set()
        self._variables: dict[str, str] = {}
        self._parent: str | None = None

    def finish(self, name: str) -> str:
        name = p.unused_name(name, [stage.name for stage in self.shared.stages])
        self.shared.stages.append(Stage(name, tuple(self.instructions), self._own_base, self._parent))
        return name

    def author(self, origin: p.Origin) -> str:
        return origin.block or self.shared.plan.name

    def helper(self, origin: p.Origin, name: str) -> str:
        """Copy one of our scripts into the stage, unless it is there already, and return its path."""
        if (HELPERS / name).exists():
            path, in_context, to = HELPERS / name, f"imgbuild/{name}", f"{BUILD_DIRECTORY}/{name}"
        else:
            path, in_context, to = environment.SCRIPTS / name, f"imgbuild/bake/{name}", f"{environment.HOME}/{name}"
        if name not in self._helpers:
            self._helpers.add(name)
            source = self.shared.source(in_context, {"": script_file(path, private=self.inputs.private)})
            self.instructions.append(Copy(origin, source, to, mode=0o755))
        return to

    def script(self, origin: p.Origin, text: str) -> str:
        """Copy a script into the stage as a file, and return its path."""
        self.shared.scripts.add(name := p.unused_name(self.author(origin), self.shared.scripts))
        source = self.shared.source(f"inline/{name}.sh", {"": ContextFile(os.fsencode(f"{text}\n"))})
        self.instructions.append(Copy(origin, source, to := f"{BUILD_DIRECTORY}/{name}.sh", mode=0o644))
        return to

    def system(self, origin: p.Origin, *commands: Command, installs_packages: bool = False) -> None:
        """Add commands of imgbuild's own, which run as root."""
        text = "\n".join(" ".join(rows) for rows in commands)
        # A RUN line holds one line of UTF-8, and some builders take << for a heredoc wherever it stands.
        if (
            len(commands) > MAX_INLINE_COMMANDS
            or text.count("\n") >= len(commands)
            or re.search("<<|[\udc80-\udcff]", text)
        ):
            text = f"/bin/sh -e {self.script(origin, text)}"
            commands = ((text,),)
        if self.inputs.private:
            argv = (*STEP, "system", *text.split("\n"))
            self.instructions.append(Exec(origin, argv, secrets=(HOST_SECRET,), installs_packages=installs_packages))
        elif "PATH" in self._variables:
            commands = (("export PATH=/usr/sbin:/usr/bin:/sbin:/bin:$PATH",), *commands)
            self.instructions.append(Shell(origin, commands, in_own_shell=True))
        else:
            self.instructions.append(Shell(origin, commands))
