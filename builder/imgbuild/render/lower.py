"""A plan lowered to instructions. What a step means is decided here, so that the two renderers cannot disagree.

There are two forms. The plain one, for `generate`, is written for people: plain shell, and files where that will not
do. The private one, for `build`, passes every script untouched to step.sh, which brings the host's settings with it.
"""

import copy
import functools
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import assert_never

from imgbuild import environment, shell
from imgbuild import plan as p
from imgbuild.errors import Place
from imgbuild.oci.image import RuntimeConfig
from imgbuild.plan.describe import without_credentials
from imgbuild.render import files, instructions, plain
from imgbuild.render.instructions import ROOT, Command, ContextFile, Copy, Exec, Program, Shell, Source, Stage

HELPERS = Path(__file__).with_name("helpers")
BUILD_DIRECTORY = f"{environment.HOME}/build"  # For helpers and scripts that only the build needs. Baking removes it.
RECORD = f"{environment.HOME}/recipe.json"
HOST_SECRET = "imgbuild-host"  # The build secret that holds the host's settings, followed by step.sh.
STEP = ("/bin/sh", f"/run/secrets/{HOST_SECRET}")
DEFAULT_COMMAND = ("/bin/sh", "-c", "[ -x /bin/bash ] && exec /bin/bash; exec /bin/sh")
MAX_INLINE_COMMANDS = 20
MAX_TAR_NAME = 100
# The MPI blocks' BASH_ENV. It defines only `module`, which plain commands never call.
MODULE_FUNCTION = "/etc/profile.d/modules.sh"


@dataclass(frozen=True)
class BuildInputs:
    """What `imgbuild build` knows and a generated file cannot."""

    private: bool = False
    base: RuntimeConfig | None = None
    archives: Mapping[str, Path] = field(default_factory=dict)  # Docker archives that hold bases, by name.
    downloads: Mapping[str, Path] = field(default_factory=dict)  # Verified copies of fetched files, by sha256.
    checkouts: Mapping[p.Git, Path] = field(default_factory=dict)  # Archives of `git` steps, named by their sha256.
    secrets: tuple[str, ...] = ()  # The names of the user's secrets, which `run` steps find in /run/secrets.
    keeps_status: bool = False  # The engine copies links, modes and times from its context as they are.
    renames_to_ascii_only: bool = False  # buildah fails to give a copied file a new name that is long or not ASCII.
    checks_mount_points: bool = False  # Older releases of buildah delete a directory that a step has mounted over.
    record: bytes | None = None  # The resolved recipe, which goes into the image as /.imgbuild/recipe.json.


def lower(plan: p.Plan, inputs: BuildInputs) -> Program:
    lowering = _Lowering(plan, inputs)
    image = _StageLowering(lowering, None).add_steps(plan.steps)
    if inputs.base:
        image.keep_from_base(inputs.base)
    scripts = {f"/{path.name}": script_file(path, private=inputs.private) for path in environment.BAKING_SCRIPTS}
    image.instructions.append(Copy(None, lowering.source("imgbuild/bake", scripts), f"{environment.HOME}/", mode=0o755))
    image.finish("image")
    after_bake = []
    if inputs.record:
        source = lowering.source("imgbuild/recipe.json", {"": ContextFile(inputs.record)})
        after_bake.append(Copy(None, source, RECORD, mode=0o644))
    runtime = _runtime(plan, inputs.base or RuntimeConfig())
    return Program(
        tuple(lowering.stages), _bake(plan, runtime, inputs.base), tuple(after_bake), runtime, private=inputs.private
    )


def script_file(path: Path, *, private: bool) -> ContextFile:
    """Return one of imgbuild's own scripts as a file for the context."""
    return ContextFile(environment.without_comments(path) if private else path)


def _runtime(plan: p.Plan, base: RuntimeConfig) -> RuntimeConfig:
    """Work out how the image starts. What the recipe leaves open stays as in the base, where that is known."""
    users = [step.name for step in plan.steps if isinstance(step, p.User)]
    entrypoint = plan.entrypoint if isinstance(plan.entrypoint, tuple) else ()
    cmd = plan.cmd or ()
    if not cmd and plan.entrypoint in ("strip", "bake"):
        # Under a stripped entrypoint, the base's CMD was only that program's arguments.
        is_command = not base.entrypoint or (plan.entrypoint == "bake" and not "".join(base.cmd).startswith("-"))
        cmd = (base.cmd if is_command else ()) or DEFAULT_COMMAND
    user, workdir = [base.user or ROOT, *users][-1], plan.workdir or base.workdir or "/"
    return RuntimeConfig(entrypoint=entrypoint, cmd=cmd, user=user, workdir=workdir)


def _bake(plan: p.Plan, runtime: RuntimeConfig, base: RuntimeConfig | None) -> Exec:
    variables = [variable for step in plan.steps if isinstance(step, p.Env) for variable in step.variables]
    argv = ["/bin/sh", f"{environment.HOME}/bake.sh"]
    if runtime.user != ROOT:
        argv += ["--user", runtime.user]
    if plan.entrypoint == "bake" and base and base.workdir:
        argv += ["--workdir", base.workdir]
    argv += [word for name in plan.bake.files for word in ("--file", name)] if plan.bake.enabled else ["--no-files"]
    argv += [word for name in plan.bake.exclude for word in ("--exclude", name)]
    aliases = (f"alias:{name}" for step in plan.steps if isinstance(step, p.Alias) for name, _ in step.commands)
    if declared := dict.fromkeys([*(variable.name for variable in variables if variable.how == "set"), *aliases]):
        argv += ["--declared", *declared]
    return Exec(None, tuple(argv))


@dataclass
class _Lowering:
    """What the stages of one plan share."""

    plan: p.Plan
    inputs: BuildInputs
    stages: list[Stage] = field(default_factory=list)
    sources: set[Source] = field(default_factory=set)
    scripts: set[str] = field(default_factory=set)
    ended: dict[str, "_StageLowering"] = field(default_factory=dict)  # The plan's stages and checkpoints.

    def need(self, name: str) -> "_StageLowering":
        """Lower one of the plan's stages when it is first needed. By then, its checkpoint has been passed."""
        if name not in self.ended:
            stage = next(stage for stage in self.plan.stages if stage.name == name)
            start = self.need(stage.parent).branch(stage.parent) if stage.parent else _StageLowering(self, stage.base)
            start.add_steps(stage.steps).finish(name)
            self.ended[name] = start
        return self.ended[name]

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


class _StageLowering:
    def __init__(self, lowering: _Lowering, base: str | None) -> None:
        self.instructions: list[instructions.Instruction] = []
        self._lowering, self._inputs, self._own_base = lowering, lowering.inputs, base
        self._base = base or lowering.plan.base
        self._user = ROOT
        self._helpers: set[str] = set()
        self._variables: dict[str, str] = {}
        self._aliases_come_first = False
        self._parent: str | None = None
        self._in_root = True

    def branch(self, parent: str) -> "_StageLowering":
        """Start a build stage where this one, which is called `parent`, has ended."""
        branch = self._copy_of_state()
        branch.instructions, branch._parent, branch._user, branch._in_root = [], parent, ROOT, True
        if not self._in_root:
            branch.instructions.append(p.Workdir(p.Origin(Place("")), "/"))
        return branch

    def _copy_of_state(self) -> "_StageLowering":
        other = copy.copy(self)
        other._helpers, other._variables = set(self._helpers), dict(self._variables)
        return other

    def finish(self, name: str) -> str:
        name = p.unused_name(name, [stage.name for stage in self._lowering.stages])
        self._lowering.stages.append(Stage(name, tuple(self.instructions), self._own_base, self._parent))
        return name

    def add_steps(self, steps: Sequence[p.Step]) -> "_StageLowering":
        for number, step in enumerate(steps):
            self._add(step, steps[number + 1 :])
        return self

    def keep_from_base(self, base: RuntimeConfig) -> None:
        """Keep a removed entrypoint as a command."""
        plan = self._lowering.plan
        if any(base.entrypoint) and plan.entrypoint in ("strip", "bake"):
            origin = p.Origin(Place(str(plan.recipe)))
            text = "\n".join(["#!/bin/sh", *shell.runscript(base.entrypoint, base.cmd, base.workdir), ""])
            source = self._lowering.source("imgbuild/entrypoint", {"": ContextFile(text.encode())})
            self.instructions.append(Copy(origin, source, environment.ENTRYPOINT_COMMAND, mode=0o755))
            self._put_aliases_first(origin)

    def _add(self, step: p.Step, later: Sequence[p.Step]) -> None:
        origin, add = step.origin, self.instructions.append
        for name in p.stages_read_by(step):
            self._lowering.need(name)
        match step:
            case p.Checkpoint():
                self._lowering.ended[step.name] = self._copy_of_state()
                self._parent, self.instructions = self.finish(step.name), []
            case p.Git():
                self._add_copy(self._git(step))
            case p.Labels():
                add(step)
            case p.Env():
                add(step)
                self._variables |= {found.name: found.value for found in step.variables if found.how == "set"}
                if any(variable.name == "PATH" and variable.how != "append" for variable in step.variables):
                    self._aliases_come_first = False
            case p.Packages():
                self._packages(step)
            case p.Run():
                self._run(step)
            case p.Alias():
                self._alias(step)
            case p.User():
                self._user = ROOT if step.name == "root" else step.name
                # So that a missing user fails at this line of the recipe, and not at a later one.
                if self._inputs.private and not re.fullmatch(r"root|[0-9:]+", step.name):
                    self._system(origin, plain.rows([self._helper(origin, "user.sh"), "check", step.name]))
            case p.Workdir():
                self._workdir(step, later)
            case p.File():
                name = f"inline/{self._author(origin)}/{step.name or posixpath.basename(step.path)}"
                source = self._lowering.source(name, {"": ContextFile(step.content.encode())})
                self._add_copy(Copy(origin, source, step.path, mode=step.mode, owner=step.owner))
            case p.Copy():
                self._copy(step)
            case p.CopyFromStage():
                self._add_copy(Copy(origin, step.source, step.to, stage=step.stage, mode=step.mode, owner=step.owner))
            case p.Outputs():
                self.instructions += (Copy(origin, path, path, stage=step.stage) for path in step.paths)
            case p.Fetch():
                self._add_copy(self._fetch(step, self._inputs.downloads.get(step.sha256)))
            case _:
                assert_never(step)

    def _author(self, origin: p.Origin) -> str:
        return origin.block or self._lowering.plan.name

    def _helper(self, origin: p.Origin, name: str) -> str:
        """Copy one of our scripts into the stage, unless it is there already, and return its path."""
        if (HELPERS / name).exists():
            path, in_context, to = HELPERS / name, f"imgbuild/{name}", f"{BUILD_DIRECTORY}/{name}"
        else:
            path, in_context, to = environment.SCRIPTS / name, f"imgbuild/bake/{name}", f"{environment.HOME}/{name}"
        if name not in self._helpers:
            self._helpers.add(name)
            source = self._lowering.source(in_context, {"": script_file(path, private=self._inputs.private)})
            self.instructions.append(Copy(origin, source, to, mode=0o755))
        return to

    def _script(self, origin: p.Origin, text: str) -> str:
        """Copy a script into the stage as a file, and return its path."""
        self._lowering.scripts.add(name := p.unused_name(self._author(origin), self._lowering.scripts))
        source = self._lowering.source(f"inline/{name}.sh", {"": ContextFile(f"{text}\n".encode())})
        self.instructions.append(Copy(origin, source, to := f"{BUILD_DIRECTORY}/{name}.sh", mode=0o644))
        return to

    def _system(self, origin: p.Origin, *commands: Command, installs_packages: bool = False) -> None:
        """Add commands of imgbuild's own, which run as root."""
        text = "\n".join(" ".join(rows) for rows in commands)
        # A RUN line can hold no line break, and some builders take << for a heredoc wherever it stands.
        if len(commands) > MAX_INLINE_COMMANDS or text.count("\n") >= len(commands) or "<<" in text:
            text = f"/bin/sh -e {self._script(origin, text)}"
            commands = ((text,),)
        if self._inputs.private:
            argv = (*STEP, "system", *text.split("\n"))
            self.instructions.append(Exec(origin, argv, secrets=(HOST_SECRET,), installs_packages=installs_packages))
        elif "PATH" in self._variables:
            commands = (("export PATH=/usr/sbin:/usr/bin:/sbin:/bin:$PATH",), *commands)
            self.instructions.append(Shell(origin, commands, in_own_shell=True))
        else:
            self.instructions.append(Shell(origin, commands))

    def _packages(self, step: p.Packages) -> None:
        marking = [plain.rows(["apt-mark", "-qq", "auto", *step.automatic])] if step.automatic else []
        if not self._inputs.private and (commands := plain.package_commands(step, self._base)):
            self._system(step.origin, *commands, *marking)
        else:
            words = [word for manager, names in step.names for word in (f"--{manager}", *names) if word != "--any"]
            command = plain.rows([self._helper(step.origin, "install-packages.sh"), *words])
            self._system(step.origin, command, *marking, installs_packages=True)

    def _run(self, step: p.Run) -> None:
        origin, stock = step.origin, plain.is_stock(self._base)
        if self._inputs.private:
            argv, secrets = (*STEP, "recipe", *step.script.split("\n")), (HOST_SECRET, *self._inputs.secrets)
            points = [mount.to for mount in step.mounts if self._inputs.checks_mount_points]
            self._check_mount_points(origin, "before", points)
            self.instructions.append(Exec(origin, argv, user=self._user, secrets=secrets, mounts=step.mounts))
            self._check_mount_points(origin, "after", points)
        elif commands := plain.script_commands(step.script):
            comments = [origin.comment, *re.findall(r"(?m)^[ \t]*#(?!!) ?(.*)", step.script)]
            origin = replace(origin, comment="\n".join(filter(None, comments)))
            reads_bash_env = not stock or self._variables.get("BASH_ENV", MODULE_FUNCTION) != MODULE_FUNCTION
            run = Shell(
                origin, commands, self._user, in_own_shell=True, reads_bash_env=reads_bash_env, mounts=step.mounts
            )
            self.instructions.append(run)
        else:
            command = f"{'/bin/bash' if stock else plain.BASH_OR_SH} -e {self._script(origin, step.script)}"
            self.instructions.append(Shell(origin, ((command,),), self._user, in_own_shell=True, mounts=step.mounts))

    def _check_mount_points(self, origin: p.Origin, when: str, points: Sequence[str]) -> None:
        if points:
            self._system(origin, plain.rows([self._helper(origin, "mount-points.sh"), when, *points]))

    def _alias(self, step: p.Alias) -> None:
        self._helper(step.origin, "alias.sh")
        make = self._helper(step.origin, "make-command.sh")
        self._system(step.origin, *(plain.rows([make, name, text]) for name, text in step.commands))
        self._put_aliases_first(step.origin)

    def _put_aliases_first(self, origin: p.Origin) -> None:
        if not self._aliases_come_first:
            self._aliases_come_first = True
            self.instructions.append(p.Env(origin, (p.Variable("PATH", environment.ALIAS_DIRECTORY, "prepend"),)))

    def _workdir(self, step: p.Workdir, later: Sequence[p.Step]) -> None:
        # Builders differ in whom WORKDIR makes its directory for, and buildah makes it only when a command runs there.
        path = shell.quote(step.path)
        following = next((other for other in later if isinstance(other, p.Run | p.Packages | p.Workdir | p.User)), None)
        if self._user != ROOT:
            self._system(
                step.origin, plain.rows([self._helper(step.origin, "user.sh"), "mkdir", self._user, step.path])
            )
        elif self._inputs.private or not isinstance(following, p.Run | p.Packages):
            self._system(step.origin, (f"mkdir -p {path}",))
        self.instructions.append(step)
        self._in_root = step.path == "/"

    def _add_copy(self, copy: Copy) -> None:
        name = posixpath.basename(copy.source if isinstance(copy.source, str) else copy.source.name)
        new_name = posixpath.basename(copy.to)
        is_simple = new_name == name or (new_name.isascii() and len(new_name) < MAX_TAR_NAME)
        if is_simple or not self._inputs.renames_to_ascii_only:
            self.instructions.append(copy)
            return
        assert copy.origin
        temporary = posixpath.join(
            BUILD_DIRECTORY, "copy", name if re.fullmatch(r"(?a)\w[\w.-]{,90}", name) else "file"
        )
        self.instructions.append(replace(copy, to=temporary))
        place = plain.rows([self._helper(copy.origin, "place.sh"), temporary, copy.to])
        self._system(copy.origin, place, (f"rm -rf {temporary}",))

    def _copy(self, step: p.Copy) -> None:
        origin = step.origin
        is_the_blocks = origin.block and step.source.is_relative_to(Path(origin.at.file).resolve().parent)
        name = posixpath.normpath(f"{'blocks' if is_the_blocks else 'files'}/{step.name}")
        copy = functools.partial(Copy, origin, to=step.to, mode=step.mode, owner=step.owner)
        if step.unpack:
            self.instructions.append(copy(self._lowering.source(name, {"": ContextFile(step.source)}), unpack=True))
        elif step.preserve and self._inputs.keeps_status and step.members is None:
            # In a directory, since a source's own name is simplified, and `to` may leave the name to the file.
            source = self._lowering.source(name, files.preserved({f"/{posixpath.basename(name)}": step.source}))
            self.instructions.append(copy(source, each=True))
        elif step.preserve and self._inputs.keeps_status:
            paths = {f"/{member}": step.source / member for member in (".", *(step.members or ()))}
            source = self._lowering.source(name, files.preserved(paths))
            self.instructions.append(copy(source, to=step.to.rstrip("/") + "/"))
        elif step.members is None:
            file, to = files.plain_file(step.source), step.to + posixpath.basename(name) * step.to.endswith("/")
            own = step.source.stat().st_mode & 0o7777 if step.preserve else 0o755 if file.executable else 0o644
            mode = own if step.mode is None else step.mode
            self._add_copy(copy(self._lowering.source(name, {"": file}), to=to, mode=mode))
        else:
            self._copy_directory(step, name)

    def _copy_directory(self, step: p.Copy, name: str) -> None:
        # git keeps no empty directory and Apptainer follows links, so the context holds plain files only.
        origin, paths = step.origin, {member: step.source / member for member in step.members or ()}
        special = {member: path for member, path in paths.items() if path.is_symlink() or path.is_dir()}
        commands: list[Command] = []
        if regular := {f"/{member}": files.plain_file(path) for member, path in paths.items() if member not in special}:
            source = self._lowering.source(name, regular)
            self.instructions.append(Copy(origin, source, step.to.rstrip("/") + "/", mode=step.mode, owner=step.owner))
        if special or not regular:
            made = {posixpath.join(step.to, member): path for member, path in special.items()} or {step.to: step.source}
            commands += dict.fromkeys(files.remake(made))
            if step.owner:
                commands += files.for_each([self._helper(origin, "user.sh"), "chown", step.owner], list(made))
        commands += files.restore_modes(step) if step.preserve and step.mode is None else ()
        if commands:
            self._system(origin, *commands)

    def _git(self, step: p.Git) -> Copy:
        """`build` has cloned on the host, with the user's credentials. A generated file clones in a stage."""
        origin, url = step.origin, re.sub(r"(?<=//)[^/]*@", "", step.url) if step.url.startswith("http") else step.url
        if archive := self._inputs.checkouts.get(step):
            return self._fetch(p.Fetch(origin, url, archive.name, step.to, unpack=True), archive)
        stage = _StageLowering(self._lowering, None)
        stage._helper(origin, "install-packages.sh")
        words = [stage._helper(origin, "clone.sh"), url, step.commit or step.ref]
        stage._system(origin, plain.rows([*words, "--submodules"] if step.submodules else words))
        return Copy(origin, f"{environment.HOME}/fetched", step.to, stage=stage.finish(_fetch_stage(step.to)))

    def _fetch(self, step: p.Fetch, cached: Path | None) -> Copy:
        """Fetch in a stage of its own, which keeps the archive, curl and the unpacking tools out of the image."""
        origin, stage = step.origin, _StageLowering(self._lowering, None)
        if cached:
            source = self._lowering.source(f"downloads/{step.sha256}/fetched", {"": ContextFile(cached)})
            if not step.unpack:
                return Copy(origin, source, step.to, mode=step.mode)
            stage.instructions.append(Copy(origin, source, f"{environment.HOME}/download", mode=0o644))
        stage._helper(origin, "install-packages.sh")
        if step.strip:
            stage._helper(origin, "place.sh")
        url = without_credentials(step.url) if cached else step.url  # Then it only appears in messages.
        words = [stage._helper(origin, "fetch.sh"), url, step.sha256]
        stage._system(origin, plain.rows([*words, str(step.strip)] if step.unpack else words), installs_packages=True)
        name = stage.finish(_fetch_stage(step.to))
        return Copy(origin, f"{environment.HOME}/fetched", step.to, stage=name, mode=None if step.unpack else step.mode)


def _fetch_stage(target: str) -> str:
    return "fetch-" + (re.sub(r"[^a-z0-9]+", "-", posixpath.basename(target).lower())[-40:] or "root")


def licence_check(licence: p.Licence) -> Command:
    """Return a command that fails unless the licence's build argument is in the environment, and true."""
    message = f"Read this licence, and if you accept it, pass --build-arg {licence.argument}=true: {licence.terms}"
    return f'[ "${licence.argument}" = true ] ||', f"{{ printf '%s\\n' {shell.quote(message)} >&2; exit 1; }}"
