"""A plan as an Apptainer or Singularity definition file.

Apptainer copies all `%files` before `%post`, so they go to a staging directory and are put in place in the
recipe's order. It takes any line that starts with `%` or `Bootstrap:` for its own, so no line of `%post` may.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import assert_never

from imgbuild import environment, shell
from imgbuild import plan as p
from imgbuild.oci.reference import parse_reference
from imgbuild.render import plain
from imgbuild.render.instructions import (
    ROOT,
    Command,
    ContextFile,
    Copy,
    Exec,
    Instruction,
    Program,
    Shell,
    Source,
    stages_read_by,
)
from imgbuild.render.layout import Layout, introduction
from imgbuild.render.lower import licence_check
from imgbuild.render.stage import HELPERS, script_file

STAGING = f"{environment.HOME}/incoming"
BASE_RUNSCRIPT = "/.singularity.d/runscript"
KEPT_RUNSCRIPT = f"{environment.HOME}/base-runscript"
MARK = ": imgbuild step "  # Starts a command that does nothing, but shows in the build's trace which step begins.
MAX_SECTION = 24_000  # Apptainer reads up to 64 KiB a section, and joins sections of one name.
# What `%post` defines if it needs it: each with its comment and its body.
FUNCTIONS = {
    "place": (
        "%files has put everything into a staging directory. This moves it into place, in the recipe's order.",
        f'_file={STAGING}/$1 && shift && /bin/sh {STAGING}/place.sh "$_file" "$@"',
    ),
    "as_user": ("A definition file has no USER.", f'/bin/sh {STAGING}/user.sh exec "$@"'),
    "in_bash": ("Only bash reads BASH_ENV, so use it if the image has it.", f'{plain.BASH_OR_SH} -c "$1"'),
}


@dataclass(frozen=True)
class Definition:
    text: str
    origins: Sequence[tuple[str, p.Origin | None]]  # The stage and the step behind each number that follows MARK.
    helpers: frozenset[Source]  # What it needs in the context beyond the plan's own sources.


def render_definition(plan: p.Plan, program: Program, layout: Layout, archives: Mapping[str, Path]) -> Definition:
    """Render a lowered plan. `archives` has the Docker archives that hold some of its bases."""
    sif = f"{plan.name}-{plan.variant}.sif"
    text = layout.header(plan, f"apptainer build --fakeroot {sif} {layout.directory}Singularity.def")
    origins: list[tuple[str, p.Origin | None]] = []
    helpers: set[Source] = set()
    # A stage cannot start from another, so it repeats its ancestors' instructions.
    read = {name for stage in program.stages for found in stage.instructions for name in stages_read_by(found)}
    stages = [stage for stage in program.stages if stage.name in read or stage is program.stages[-1]]
    for stage in stages:
        text += ["", *_bootstrap(plan, stage.base or plan.base, archives), f"Stage: {stage.name}"]
        sections = _Sections(program, layout, stage.name, origins)
        if stage is stages[0]:
            text += _section("%arguments", (f"{licence.argument}=false" for licence in plan.licences))
            for licence in plan.licences:
                value = f"{licence.argument}='{{{{ {licence.argument} }}}}'"
                sections.add(Shell(licence.origin, ((value,), licence_check(licence))))
        for instruction in program.from_base(stage):
            sections.add(instruction)
        if stage is program.stages[-1]:
            # The base's runscript is the only record of its entrypoint.
            wrapper = ("--", "env", "SINGULARITY_NO_EVAL=1", BASE_RUNSCRIPT) if plan.entrypoint == "bake" else ()
            sections.add(replace(program.bake, argv=program.bake.argv + wrapper))
            for copy in program.after_bake:
                sections.add(copy)
            sections.post.append(f"PATH=/usr/bin:/bin:$PATH && rm -rf {STAGING}")
            if plan.entrypoint == "keep" and program.runtime.cmd:
                sections.post.append(f"cp {BASE_RUNSCRIPT} {KEPT_RUNSCRIPT}")
        text += sections.lines()
        helpers.update(sections.helpers)
    return Definition("\n".join([*text, *_config(plan, program)]) + "\n", origins, frozenset(helpers))


def _bootstrap(plan: p.Plan, written: str, archives: Mapping[str, Path]) -> list[str]:
    if archive := archives.get(name := plan.pinned(written)):
        return ["Bootstrap: docker-archive", f"From: {archive}"]
    if source := dict(plan.base_files).get(name):
        return [f"Bootstrap: {'oras' if '://' in source else 'localimage'}", f"From: {source.removeprefix('oras://')}"]
    base = parse_reference(name)
    if base.local:
        return ["Bootstrap: docker-daemon", f"From: {base.repository}:{base.tag or 'latest'}"]
    # Apptainer refuses a name that has both a tag and a digest.
    return ["Bootstrap: docker", f"From: {replace(base, tag='') if base.digest else name}"]


class _Sections:
    """The `%files` and `%post` of one stage."""

    def __init__(
        self, program: Program, layout: Layout, stage: str, origins: list[tuple[str, p.Origin | None]]
    ) -> None:
        self.post: list[str] = []
        self.helpers: list[Source] = []
        self._private, self._layout, self._stage, self._origins = program.private, layout, stage, origins
        self._files: dict[str | None, list[str]] = {None: []}
        self._functions: set[str] = set()
        self._previous: p.Origin | None = None
        self._workdir, self._copies = "/", 0

    def lines(self) -> Iterator[str]:
        if not self.post:  # A stage that is only copied from needs no shell.
            return
        start = ["umask 022", *([f"chmod 755 {environment.HOME}"] if any(self._files.values()) else [])]
        if self._private:  # A build can bind its secrets only onto a directory that exists.
            self._files[None].append(f"{self._helper(HELPERS / 'place.sh', 'imgbuild')} /run/secrets/.imgbuild")
        for name, (comment, body) in FUNCTIONS.items():
            if name in self._functions:
                start += [f"# {comment}", f"{name}() {{ {body}; }}"]
        post = [*start, "", *self.post]
        if self._private:  # A SIF keeps its definition, and a step may hold a value of --set or --build-arg.
            script = Source(f"post/{self._stage}.sh", frozenset({("", ContextFile("\n".join(post).encode()))}))
            self.helpers.append(script)
            self._files[None].append(f"{self._layout.name_of(script)} {STAGING}/post.sh")
            post = [f". {STAGING}/post.sh"]
        for stage, lines in self._files.items():
            yield from _section(f"%files from {stage}" if stage else "%files", lines)
        yield from _section("%post", post)

    def add(self, instruction: Instruction) -> None:
        origin = instruction.origin
        if not self._private:
            comments = introduction(origin, self._previous, first=not self.post)
            self.post += (line for line in comments if not line.startswith("# hadolint"))
        elif origin != self._previous or not self.post:
            self._origins.append((self._stage, origin))
            self.post.append(f"{MARK}{len(self._origins)}")
        self._previous = origin
        mounts = instruction.mounts if isinstance(instruction, Shell | Exec) else ()
        # A definition has no agent, and `build` binds all of /run/secrets.
        mounts = tuple(m for m in mounts if not m.ssh and m.to != f"/run/secrets/{m.secret}")
        after = [self._mount(mount) for mount in mounts]
        self._add(instruction)
        self.post += reversed(after)

    def _mount(self, mount: p.Mount) -> str:
        """Put what a step is to see in place. Return the command that takes it away again."""
        self._use("", HELPERS / "swap.sh", "imgbuild")
        self._copies += 1
        cache = "-".join([mount.cache.replace("/", "_"), *map(str, mount.owner or ())])
        staged = f"cache/{cache}" if mount.cache else f"{self._copies}/mounted"
        if mount.secret:
            owner = "{}:{}".format(*mount.owner or (0, 0))
            words = f"/run/secrets/{mount.secret} {STAGING}/{staged} {mount.effective_mode:o} {owner}"
            self.post.append(f"/bin/sh {STAGING}/swap.sh secret {words}")
        if mount.stage:
            self._files.setdefault(mount.stage, []).append(f"{mount.source} {STAGING}/{staged}")
        self.post.append(f"/bin/sh {STAGING}/swap.sh in {STAGING}/{staged} {mount.to}")
        return f"/bin/sh {STAGING}/swap.sh out {STAGING}/{staged} {mount.to}"

    def _add(self, instruction: Instruction) -> None:
        match instruction:
            case Shell():
                self._shell(instruction)
            case Exec():
                rows = plain.rows(instruction.argv) if not self._private else (shell.join(instruction.argv),)
                self._run([(*_without_network(instruction), *rows)], instruction.user, in_subshell=self._workdir != "/")
            case Copy():
                self._copy(instruction)
            case p.Env():
                for variable in instruction.variables:
                    self.post += [*plain.comment("" if self._private else variable.comment), _export(variable)]
            case p.Workdir():
                self._workdir = instruction.path
                if (make := f"mkdir -p {shell.quote(instruction.path)}") not in self.post[-1:] and not self._private:
                    self.post.append(make)
            case p.Labels():
                # Unlike %labels, this overrides the base's labels and takes any text.
                pairs = (shell.quote(f"{name} {text}") for name, text in instruction.labels)
                self.post += (f"""printf '%s\\n' {pair} >>"$SINGULARITY_LABELS\"""" for pair in pairs)
            case _:
                assert_never(instruction)

    def _shell(self, instruction: Shell) -> None:
        commands, user = instruction.commands, instruction.user
        if user != ROOT or instruction.reads_bash_env or instruction.offline:
            script = shell.quote(" &&\n            ".join(" ".join(rows) for rows in commands))
            if user == ROOT and not instruction.offline:
                self._functions.add("in_bash")
                commands = ((f"in_bash {script}",),)
            else:
                commands = ((*_without_network(instruction), f"{plain.BASH_OR_SH} -c {script}"),)
        # All of %post is one shell, which a step must not change, and which goes on after a failure before &&.
        stateful = any(re.search(r"&&|^(cd|exec|export|umask|\w+=)", " ".join(rows)) for rows in instruction.commands)
        self._run(commands, user, in_subshell=instruction.in_own_shell and (stateful or self._workdir != "/"))

    def _run(self, commands: Iterable[Command], user: str, *, in_subshell: bool) -> None:
        indent = "    " if in_subshell else ""
        lines = [f" \\\n        {indent}".join(rows) for rows in commands]
        if user != ROOT:
            self._use("as_user", environment.SCRIPTS / "user.sh", "imgbuild/bake")
            lines = [f"as_user {user} {line}" for line in lines]
        if in_subshell and self._workdir != "/":
            lines.insert(0, f"cd {shell.quote(self._workdir)}")
        self.post += ["(", *(indent + line for line in lines), ")"] if in_subshell else lines

    def _copy(self, copy: Copy) -> None:
        self._use("place", HELPERS / "place.sh", "imgbuild")
        source = self._layout.source_of(copy).rstrip("/")
        self._copies += 1
        # What a pattern matches goes into a directory.
        staged = f"{self._copies}/{'' if set(source) & set('*?') else posixpath.basename(source)}"
        self._files.setdefault(copy.stage, []).append(f"{source or '/'} {STAGING}/{staged}")
        if copy.unpack:
            archive, staged = f"{STAGING}/{staged}", f"{staged}.unpacked"
            words = ["tar", *_compression(copy), "-xpf", archive, "--numeric-owner", "-C", f"{STAGING}/{staged}"]
            self.post.append(f"(PATH=/usr/bin:/bin:$PATH && mkdir {shell.quote(words[-1])} && {shell.join(words)})")
        elif copy.owner:
            self._use("", environment.SCRIPTS / "user.sh", "imgbuild/bake")
            self.post.append(f"/bin/sh {STAGING}/user.sh chown {copy.owner} {shell.quote(f'{STAGING}/{staged}')}")
        # Apptainer's copy from the context follows the host's umask.
        default = [] if copy.stage or copy.unpack else ["u=rwX,go=rX"]
        mode = default if copy.mode is None else [f"{copy.mode:o}"]
        self.post.append(shell.join(["place", staged, copy.to, *mode]))

    def _use(self, function: str, script: Path, directory: str) -> None:
        """Define a function at the top of `%post`, and stage the script that it runs."""
        self._functions.add(function)
        if (line := f"{self._helper(script, directory)} {STAGING}/{script.name}") not in self._files[None]:
            self._files[None].append(line)

    def _helper(self, script: Path, directory: str) -> str:
        source = Source(f"{directory}/{script.name}", frozenset({("", script_file(script, private=self._private))}))
        self.helpers.append(source)
        return self._layout.name_of(source)


def _without_network(instruction: Shell | Exec) -> list[str]:
    return ["unshare -r -n"] if instruction.offline else []


def _export(variable: p.Variable) -> str:
    name, value = variable.name, shell.quote(variable.value)
    if variable.how == "set":
        return f"export {name}={value}"
    if variable.how == "prepend":
        return f'export {name}={value}"${{{name}:+{variable.separator}${name}}}"'
    return f'export {name}="${{{name}:+${name}{variable.separator}}}"{value}'


def _config(plan: p.Plan, program: Program) -> Iterator[str]:
    """Yield the closing sections, which say how the image starts."""
    steps = [step for step in program.from_base(program.stages[-1]) if isinstance(step, p.Env)]
    exports = [_export(v) for step in steps for v in step.variables if v.name not in environment.APPTAINER_KEEPS]
    yield from _section("%environment", [*exports, shell.export(environment.MARKER, "declared")])
    runtime = program.runtime
    if plan.entrypoint != "keep":
        yield from _section("%runscript", shell.runscript(runtime.entrypoint, runtime.cmd, runtime.workdir))
    elif runtime.cmd:
        kept = ["env", "SINGULARITY_NO_EVAL=1", KEPT_RUNSCRIPT]
        yield from _section("%runscript", shell.runscript(kept, runtime.cmd, runtime.workdir))


def _section(heading: str, lines: Iterable[str]) -> Iterator[str]:
    size = MAX_SECTION
    for line in lines:
        if size + len(line) > MAX_SECTION:
            yield from ("", heading)
            size = 0
        size += len(line) + 5
        yield f"    {line}" if line else ""


def _compression(copy: Copy) -> list[str]:
    """Return tar's option for an archive, since BusyBox's may not tell by itself."""
    assert isinstance(copy.source, Source)
    [(_, file)] = copy.source.files
    assert isinstance(file.content, Path)
    with file.content.open("rb") as stream:
        head = stream.read(6)
    options = {b"\x1f\x8b": "-z", b"BZh": "-j", b"\xfd7zXZ": "-J", b"\x28\xb5\x2f\xfd": "--zstd"}
    return [option for magic, option in options.items() if head.startswith(magic)]
