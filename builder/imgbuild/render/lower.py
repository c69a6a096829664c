"""A plan lowered to instructions. What a step means is decided here, so that the two renderers cannot disagree.

There are two forms. The plain one, for `generate`, is written for people: plain shell, and files where that will not
do. The private one, for `build`, passes every script untouched to step.sh, which brings the host's settings with it.
"""

import copy
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import assert_never

from imgbuild import environment, shell
from imgbuild import plan as p
from imgbuild.errors import Place
from imgbuild.oci.image import RuntimeConfig
from imgbuild.plan.verbs import with_verbs
from imgbuild.render import copies, plain
from imgbuild.render.instructions import ROOT, Command, ContextFile, Copy, Exec, Program, Shell
from imgbuild.render.stage import BUILD_DIRECTORY, HOST_SECRET, STEP, BuildInputs, Shared, StageWriter, script_file

RECORD = f"{environment.HOME}/recipe.json"
DEFAULT_COMMAND = ("/bin/sh", "-c", "[ -x /bin/bash ] && exec /bin/bash; exec /bin/sh")
# The MPI blocks' BASH_ENV. It defines only `module`, which plain commands never call.
MODULE_FUNCTION = "/etc/profile.d/modules.sh"


def lower(plan: p.Plan, inputs: BuildInputs) -> Program:
    shared = Shared(plan := with_verbs(plan), inputs)
    image = _StageLowering(shared, None, ended={}).add_steps(plan.steps)
    if inputs.base:
        image.keep_entrypoint(inputs.base)
    scripts = {f"/{path.name}": script_file(path, private=inputs.private) for path in environment.BAKING_SCRIPTS}
    image.instructions.append(Copy(None, shared.source("imgbuild/bake", scripts), f"{environment.HOME}/", mode=0o755))
    runtime = _runtime(plan, inputs.base or RuntimeConfig())
    bake, base = _bake(plan, runtime, inputs.base), inputs.base or inputs.to_pull
    if plan.keeps_entrypoints_variables and base and any(base.entrypoint):
        watching = ("--only-entrypoint", "--workdir", base.workdir or "/", "--", *base.entrypoint)
        image.watch_entrypoint(replace(bake, argv=bake.argv + watching))
    image.finish("image")
    after_bake = []
    if inputs.record:
        source = shared.source("imgbuild/recipe.json", {"": ContextFile(inputs.record)})
        after_bake.append(Copy(None, source, RECORD, mode=0o644))
    return Program(tuple(shared.stages), bake, tuple(after_bake), runtime, private=inputs.private)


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
    return Exec(None, tuple(argv), may_change_user=runtime.user != ROOT)


class _StageLowering(StageWriter):
    def __init__(self, shared: Shared, base: str | None, ended: dict[str, "_StageLowering"]) -> None:
        """`ended` has the plan's stages and checkpoints so far."""
        super().__init__(shared, base)
        self._base, self._ended = base or shared.plan.base, ended
        self._user = ROOT
        self._aliases_come_first = False
        self._in_root = True

    def _need(self, name: str) -> "_StageLowering":
        """Lower one of the plan's stages when it is first needed. By then, its checkpoint has been passed."""
        if name not in self._ended:
            stage = next(stage for stage in self.shared.plan.stages if stage.name == name)
            if stage.parent:
                start = self._need(stage.parent).branch(stage.parent)
            else:
                start = _StageLowering(self.shared, stage.base, self._ended)
            start.add_steps(stage.steps).finish(name)
            self._ended[name] = start
        return self._ended[name]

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

    def add_steps(self, steps: Sequence[p.Step]) -> "_StageLowering":
        for number, step in enumerate(steps):
            self._add(step, steps[number + 1 :])
        return self

    def keep_entrypoint(self, base: RuntimeConfig) -> None:
        """If the base's entrypoint is removed, keep it as a command."""
        plan = self.shared.plan
        if any(base.entrypoint) and plan.entrypoint in ("strip", "bake"):
            origin = p.Origin(Place(str(plan.recipe)))
            text = "\n".join(["#!/bin/sh", *shell.runscript(base.entrypoint, base.cmd, base.workdir), ""])
            source = self.shared.source("imgbuild/entrypoint", {"": ContextFile(text.encode())})
            self.instructions.append(Copy(origin, source, environment.ENTRYPOINT_COMMAND, mode=0o755))
            self._put_aliases_first(origin)

    def watch_entrypoint(self, bake: Exec) -> None:
        """Run the base's entrypoint in a stage of its own, so that only its variables reach the image."""
        self._parent, self.instructions = self.finish("before-baking"), []
        side = self._copy_of_state()
        side.instructions = [bake]
        found = side.finish("entrypoint")
        self.instructions.append(Copy(None, f"{environment.HOME}/entrypoint", f"{BUILD_DIRECTORY}/entrypoint", found))

    def _add(self, step: p.Step, later: Sequence[p.Step]) -> None:
        origin, add = step.origin, self.instructions.append
        for name in p.stages_read_by(step):
            self._need(name)
        match step:
            case p.Checkpoint():
                self._ended[step.name] = self._copy_of_state()
                self._parent, self.instructions = self.finish(step.name), []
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
                if self.inputs.private and not re.fullmatch(r"root|[0-9:]+", step.name):
                    self.system(origin, plain.rows([self.helper(origin, "user.sh"), "check", step.name]))
            case p.Workdir():
                self._workdir(step, later)
            case p.Outputs():
                self.instructions += (Copy(origin, path, path, stage=step.stage) for path in step.paths)
            case p.File() | p.Copy() | p.CopyFromStage() | p.Fetch() | p.Git():
                copies.add(self, step)
            case _:
                assert_never(step)

    def _packages(self, step: p.Packages) -> None:
        marking = [plain.rows(["apt-mark", "-qq", "auto", *step.automatic])] if step.automatic else []
        listed = ["--listed-in", step.listed_in] if step.listed_in else ["--for-fabric"] if step.for_fabric else []
        if not (self.inputs.private or listed) and (commands := plain.package_commands(step, self._base)):
            self.system(step.origin, *commands, *marking)
        else:
            words = [word for manager, names in step.names for word in (f"--{manager}", *names) if word != "--any"]
            command = plain.rows([self.helper(step.origin, "install-packages.sh"), *listed, *words])
            self.system(step.origin, command, *([] if step.for_fabric else marking), installs_packages=True)

    def _run(self, step: p.Run) -> None:
        origin, stock = step.origin, plain.is_stock(self._base)
        if agent := next((mount for mount in step.mounts if mount.ssh), None):
            step = replace(step, script=f"{shell.export_default('SSH_AUTH_SOCK', agent.to)}\n{step.script}")
        if step.origin.used_at and not self.inputs.private:  # A bundled block's caches are for `build` alone.
            step = replace(step, mounts=tuple(mount for mount in step.mounts if not mount.cache))
        if self.inputs.private:
            self._run_privately(step)
        elif commands := plain.script_commands(step.script):
            comments = [origin.comment, *re.findall(r"(?m)^[ \t]*#(?!!) ?(.*)", step.script)]
            origin = replace(origin, comment="\n".join(filter(None, comments)))
            reads_bash_env = not stock or self._variables.get("BASH_ENV", MODULE_FUNCTION) != MODULE_FUNCTION
            run = Shell(origin, commands, self._user, in_own_shell=True, reads_bash_env=reads_bash_env)
            self.instructions.append(replace(run, mounts=step.mounts, offline=step.offline))
        else:
            command = f"{'/bin/bash' if stock else plain.BASH_OR_SH} -e {self.script(origin, step.script)}"
            run = Shell(origin, ((command,),), self._user, in_own_shell=True)
            self.instructions.append(replace(run, mounts=step.mounts, offline=step.offline))

    def _run_privately(self, step: p.Run) -> None:
        """As in Docker, a secret or an agent that the user has not given is not mounted."""
        inputs = self.inputs
        mounts = [m for m in step.mounts if m.secret in ("", *inputs.secrets) and m.ssh in ("", *inputs.agents)]
        secrets = [name for name in inputs.secrets if all(mount.to != f"/run/secrets/{name}" for mount in mounts)]
        mounted = [f"mounted={mount.to}" for mount in mounts if mount.secret]
        argv = (*STEP, *mounted, "program" if step.has_own_shell else "recipe", *step.script.split("\n"))
        points = [m.to for m in mounts if inputs.copying.loses_mount_points and not (m.secret or m.ssh)]
        self._check_mount_points(step.origin, "before", points)
        run = Exec(step.origin, argv, self._user, (HOST_SECRET, *secrets), may_change_user=not step.origin.used_at)
        self.instructions.append(replace(run, mounts=tuple(mounts), offline=step.offline, resumable=step.resumable))
        self._check_mount_points(step.origin, "after", points)

    def _check_mount_points(self, origin: p.Origin, when: str, points: Sequence[str]) -> None:
        if points:
            self.system(origin, plain.rows([self.helper(origin, "mount-points.sh"), when, *points]))

    def _alias(self, step: p.Alias) -> None:
        self.helper(step.origin, "alias.sh")
        make = self.helper(step.origin, "make-command.sh")
        self.system(step.origin, *(plain.rows([make, name, text]) for name, text in step.commands))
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
            self.system(step.origin, plain.rows([self.helper(step.origin, "user.sh"), "mkdir", self._user, step.path]))
        elif self.inputs.private or not isinstance(following, p.Run | p.Packages):
            self.system(step.origin, (f"mkdir -p {path}",))
        self.instructions.append(step)
        self._in_root = step.path == "/"


def licence_check(licence: p.Licence) -> Command:
    """Return a command that fails unless the licence's build argument is in the environment, and true."""
    message = f"Read this licence, and if you accept it, pass --build-arg {licence.argument}=true: {licence.terms}"
    return f'[ "${licence.argument}" = true ] ||', f"{{ printf '%s\\n' {shell.quote(message)} >&2; exit 1; }}"
