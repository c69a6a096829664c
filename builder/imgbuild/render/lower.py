"""A plan reduced to the five instructions that both formats can express.

Everything that a step means is decided here or in `step.sh`, so the two renderers cannot disagree.
"""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import assert_never

from imgbuild import environment
from imgbuild import plan as p
from imgbuild.oci.image import Runtime

STEP = f"{environment.HOME}/step"
DOWNLOAD = f"{environment.HOME}/download"
FETCHED = f"{environment.HOME}/fetched"
RECORD = f"{environment.HOME}/recipe.json"
HOST_SECRET = "imgbuild-host"
ROOT = "0"
SHELL = ("/bin/sh", "-c", "[ -x /bin/bash ] && exec /bin/bash; exec /bin/sh")


@dataclass(frozen=True)
class Supplied:
    """What `imgbuild build` knows and a generated file cannot."""

    base: Runtime | None = None
    archives: Mapping[str, Path] = field(default_factory=dict)
    """Docker archives that hold bases, by name."""
    downloads: Mapping[str, Path] = field(default_factory=dict)
    """Checked copies of fetched files, by sha256."""
    secrets: tuple[str, ...] = ()
    """What `run` steps find in /run/secrets, HOST_SECRET included."""
    record: bytes | None = None
    """For RECORD."""


@dataclass(frozen=True)
class Call:
    """Run a program. `lines` are more arguments, which read best one to a line."""

    origin: p.Origin | None
    words: tuple[str, ...]
    lines: tuple[str, ...] = ()
    user: str = ROOT
    secrets: tuple[str, ...] = ()


@dataclass(frozen=True)
class Put:
    """Copy a file, or what a folder holds, from the context or from a stage."""

    origin: p.Origin | None
    source: str
    to: str
    stage: str | None = None
    mode: int | None = None
    owner: str | None = None


Instruction = Call | Put | p.Env | p.Workdir | p.Labels


@dataclass(frozen=True)
class Stage:
    name: str
    instructions: tuple[Instruction, ...]
    base: str | None = None


@dataclass(frozen=True)
class ContextFile:
    content: bytes | Path
    executable: bool = False


@dataclass(frozen=True)
class Script:
    """The last stage is the image. Every stage starts as root in `/`, with `tools` done."""

    tools: tuple[Put, ...]
    stages: tuple[Stage, ...]
    bake: Call
    """Ends the image's stage. The renderer adds the base's entrypoint, when that is to be baked."""
    last: tuple[Put, ...]
    """Follows `bake`, so that a change to it runs nothing again."""
    runtime: Runtime
    files: Mapping[str, ContextFile]


@functools.cache
def scripts() -> tuple[Path, ...]:
    """What every image gets: step.sh, and then those that bake."""
    baking = (path for path in sorted(environment.SCRIPTS.glob("*.sh")) if path.name != "survey.sh")
    return Path(__file__).with_name("step.sh"), *baking


def lower(plan: p.Plan, supplied: Supplied) -> Script:
    lowering = _Lowering(supplied)
    for stage in plan.stages:
        lowering.stage(stage.name, stage.steps, stage.base)
    step, *baking = scripts()
    tools = (lowering.tool("step", step),)
    lowering.files |= {f"imgbuild/bake/{path.name}": ContextFile(path) for path in baking}
    lowering.stage("image", plan.steps, None, Put(None, "imgbuild/bake/", f"{environment.HOME}/", mode=0o755))
    runtime = _runtime(plan, supplied.base or Runtime())
    last = (lowering.tool(posixpath.basename(RECORD), supplied.record, 0o644),) if supplied.record else ()
    return Script(tools, tuple(lowering.stages), _bake(plan, runtime), last, runtime, lowering.files)


def _runtime(plan: p.Plan, base: Runtime) -> Runtime:
    """How the image starts. What the recipe leaves open stays as in the base, where that is known."""
    users = [step.name for step in plan.steps if isinstance(step, p.User)]
    entrypoint = plan.entrypoint if isinstance(plan.entrypoint, tuple) else ()
    cmd = plan.cmd or ()
    if not cmd and plan.entrypoint in ("strip", "bake"):
        # Under a stripped entrypoint, the base's CMD was only that program's arguments.
        cmd = (base.cmd if plan.entrypoint == "bake" or not base.entrypoint else ()) or SHELL
    user, workdir = [base.user or ROOT, *users][-1], plan.workdir or base.workdir or "/"
    return Runtime(entrypoint=entrypoint, cmd=cmd, user=user, workdir=workdir)


def _bake(plan: p.Plan, runtime: Runtime) -> Call:
    variables = [variable for step in plan.steps if isinstance(step, p.Env) for variable in step.variables]
    words = ["/bin/sh", f"{environment.HOME}/bake.sh"]
    if runtime.user != ROOT:
        words += ["--user", runtime.user]
    if not plan.bake.enabled:
        words.append("--no-files")
    for option, names in (
        ("--file", plan.bake.files if plan.bake.enabled else ()),
        ("--exclude", plan.bake.exclude),
        ("--declared", [" ".join(dict.fromkeys(v.name for v in variables if v.how == "set"))]),
    ):
        words += [word for name in names if name for word in (option, name)]
    return Call(None, tuple(words))


class _Lowering:
    def __init__(self, supplied: Supplied) -> None:
        self.supplied = supplied
        self.stages: list[Stage] = []
        self.files: dict[str, ContextFile] = {}
        self.folders: set[str] = set()

    def tool(self, name: str, source: Path | bytes, mode: int = 0o755) -> Put:
        self.files[f"imgbuild/{name}"] = ContextFile(source)
        return Put(None, f"imgbuild/{name}", f"{environment.HOME}/{name}", mode=mode)

    def stage(self, name: str, steps: Iterable[p.Step], base: str | None, *last: Instruction) -> None:
        instructions: list[Instruction] = []
        user, aliases_first, has_aliases = ROOT, False, False
        for step in steps:
            # Not among the tools, or variants with and without aliases could share no layer.
            if isinstance(step, p.Alias) and not has_aliases:
                has_aliases = True
                instructions.append(
                    replace(self.tool("alias.sh", environment.SCRIPTS / "alias.sh"), origin=step.origin)
                )
            instructions += self._step(step, user)
            if isinstance(step, p.User):
                user = ROOT if step.name == "root" else step.name
            elif isinstance(step, p.Env) and any(v.name == "PATH" and v.how != "append" for v in step.variables):
                aliases_first = False
            elif isinstance(step, p.Alias) and not aliases_first:
                aliases_first = True
                instructions.append(p.Env(step.origin, (p.Variable("PATH", environment.ALIAS_FOLDER, "prepend"),)))
        self.stages.append(Stage(name, (*instructions, *last), base))

    def _step(self, step: p.Step, user: str) -> Iterator[Instruction]:
        origin = step.origin
        match step:
            case p.Env() | p.Labels():
                yield step
            case p.Packages():
                words = [w for manager, names in step.names for w in (f"--{manager}", *names) if w != "--any"]
                yield Call(origin, (STEP, "packages", *words), secrets=(HOST_SECRET,))
            case p.Run():
                secrets = self.supplied.secrets or (HOST_SECRET,)
                yield Call(origin, (STEP, "run"), tuple(step.script.split("\n")), user, secrets)
            case p.Alias():
                for name, text in step.commands:
                    yield Call(origin, (STEP, "alias", name), tuple(text.split("\n")))
            case p.User():
                # Fails here, at the recipe's line, if there is no such user.
                if not re.fullmatch(r"root|[0-9:]+", step.name):
                    yield Call(origin, (STEP, "user", step.name))
            case p.Workdir():
                # Builders differ in when they make this folder, and for whom.
                yield Call(origin, (STEP, "workdir", step.path, *([user] if user != ROOT else [])))
                yield step
            case p.File():
                yield self._put_file(origin, ContextFile(step.content.encode()), step.path, step.mode)
            case p.Copy():
                yield from self._copy(step)
            case p.Take():
                yield Put(origin, step.source, step.to, step.stage, step.mode, step.owner)
            case p.Fetch():
                yield self._fetch(step)
            case p.Outputs():
                yield from (Put(origin, path, path, step.stage) for path in step.paths)
            case _:
                assert_never(step)

    def _folder(self, origin: p.Origin, to: str) -> str:
        """A new folder in the context, named so that other steps coming and going leave its name alone."""
        name = p.unused_name(_plain("-".join([origin.block or "", to.strip("/")])), self.folders)
        self.folders.add(name)
        return f"files/{name}"

    def _put_file(self, origin: p.Origin, file: ContextFile, to: str, mode: int, name: str = "") -> Put:
        source = f"{self._folder(origin, to)}/{_plain(name or posixpath.basename(to))}"
        self.files[source] = file
        return Put(origin, source, to, mode=mode)

    def _copy(self, step: p.Copy) -> Iterator[Instruction]:
        if step.members is None:
            file = _host_file(step.source)
            mode = (0o755 if file.executable else 0o644) if step.mode is None else step.mode
            yield replace(self._put_file(step.origin, file, step.to, mode, step.source.name), owner=step.owner)
            return
        # git keeps no empty folder and Apptainer follows links, so the context holds plain files only.
        folder, links, copied = self._folder(step.origin, step.to), [], False
        for member in step.members:
            path = step.source / member
            if path.is_symlink() or path.is_dir():
                links += [posixpath.join(step.to, member), str(path.readlink()) if path.is_symlink() else ""]
            else:
                self.files[f"{folder}/{member}"], copied = _host_file(path), True
        if copied:
            yield Put(step.origin, f"{folder}/", step.to.rstrip("/") + "/", None, step.mode, step.owner)
        if links or not copied:
            yield Call(step.origin, (STEP, "links", *(links or [step.to, ""])))
            if step.owner:
                yield Call(step.origin, (STEP, "own", step.owner, *(links[::2] or [step.to])))

    def _fetch(self, step: p.Fetch) -> Put:
        """A stage of its own keeps the archive, curl and the unpacking tools out of the image."""
        instructions: list[Instruction] = []
        if cached := self.supplied.downloads.get(step.sha256):
            source = f"downloads/{step.sha256}/fetched"
            self.files[source] = ContextFile(cached)
            if not step.unpack:
                return Put(step.origin, source, step.to, mode=step.mode)
            instructions.append(Put(step.origin, source, DOWNLOAD, mode=0o644))
        words = (STEP, "fetch", step.url, step.sha256, *([str(step.strip)] if step.unpack else []))
        instructions.append(Call(step.origin, words, secrets=(HOST_SECRET,)))
        name = p.unused_name(f"fetch-{step.sha256[:8]}", [stage.name for stage in self.stages])
        self.stages.append(Stage(name, tuple(instructions)))
        return Put(step.origin, FETCHED, step.to, name, None if step.unpack else step.mode)


def licence_call(licence: p.Licence) -> Call:
    """Fails unless the licence's build argument is in the environment, and true."""
    return Call(licence.origin, (STEP, "licence", licence.argument, licence.terms))


def _host_file(path: Path) -> ContextFile:
    return ContextFile(path, bool(path.stat().st_mode & 0o100))


def _plain(text: str) -> str:
    """A file name that no builder takes for a pattern, a variable or two words."""
    return re.sub(r"[^A-Za-z0-9_.+]+", "-", text)[-100:].strip("-") or "root"


def credit(origin: p.Origin | None, plan: p.Plan) -> str:
    """What a generated file says a part came from."""
    if origin is None:
        return "the same environment on every way into the container"
    return f"block {origin.block}" if origin.block else f"recipe {plan.name}"
