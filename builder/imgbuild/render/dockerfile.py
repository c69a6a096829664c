"""A plan as a Dockerfile that Docker 20.10 and buildah 1.28 can build: no heredocs, no `# syntax=` line."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import assert_never

from imgbuild import environment, shell
from imgbuild import plan as p
from imgbuild.errors import Place, bad_input
from imgbuild.oci.image import RuntimeConfig
from imgbuild.render import plain
from imgbuild.render.instructions import ROOT, Command, Copy, Exec, Instruction, Program, Shell
from imgbuild.render.layout import Layout, introduction
from imgbuild.render.lower import licence_check

CONTROL = re.compile(r"[\x00-\x1f]")
CONTINUED = " \\\n    "
PLAIN_SHELL = ("/bin/sh", "-c")
BASH_SHELL = ("/bin/sh", "-c", f'exec {plain.BASH_OR_SH} -c "$0"')
BASH_NOTICE = "Only bash reads BASH_ENV, so use it if the image has it."
HADOLINT = """\
For hadolint: building needs root, a `cd` ends with its step, and packages are the base's current ones.
hadolint global ignore=DL3002,DL3003,DL3008"""


@dataclass(frozen=True)
class Line:
    """One instruction of a Dockerfile, and the step that it came from."""

    text: str
    origin: p.Origin | None = None


@dataclass(frozen=True)
class Dockerfile:
    text: str
    # Each stage's instructions after its FROM, so that a builder's step numbers lead back to the recipe.
    stages: Mapping[str, tuple[Line, ...]]


def render_dockerfile(plan: p.Plan, program: Program, layout: Layout, base: RuntimeConfig | None) -> Dockerfile:
    """Render a lowered plan. `base` is the config of its base, if that is known."""
    bake = program.bake
    if plan.entrypoint == "bake" and base and base.entrypoint:
        bake = replace(bake, argv=(*bake.argv, "--", *base.entrypoint))
    licences = [
        Line(text)
        for licence in plan.licences
        for text in (f"ARG {licence.argument}=false", _run([licence_check(licence)]))
    ]
    stages = {"base": (*_reset(plan.base, program), *licences)}
    text = [*_header(plan, layout, base), f"ARG BASE={plan.pinned(plan.base)}", ""]
    text += ["# Steps start as root in /, whatever the base says.", "FROM ${BASE} AS base"]
    text += (line.text for line in stages["base"])
    for stage in program.stages:
        is_image = stage is program.stages[-1]
        start = _reset(stage.base, program) if stage.base and stage.instructions and not stage.parent else []
        instructions = [*stage.instructions, bake, *program.after_bake] if is_image else stage.instructions
        inherited = [found for part in program.lineage(stage)[:-1] for found in part.instructions]
        lines = list(_lines(instructions, inherited, program, layout))
        lines += map(Line, _config(plan, program)) if is_image else ()
        stages[stage.name] = (*start, *lines)
        text += ["", f"FROM {stage.parent or (plan.pinned(stage.base) if stage.base else 'base')} AS {stage.name}"]
        text += (line.text for line in start)
        for number, line in enumerate(lines):
            if not program.private:
                text += introduction(line.origin, lines[number - 1].origin if number else None, first=not number)
            text.append(line.text)
    return Dockerfile("\n".join(text) + "\n", stages)


def render_finish(
    image: str, variables: Mapping[str, str], labels: Mapping[str, str], cmd: Sequence[str]
) -> tuple[str, dict[str, str]]:
    """Return a Dockerfile that only changes an image's config, and its build arguments.

    ENV has no way to write a line break, so a value with one comes in as an argument.
    """
    arguments, pairs = {}, []
    for name, value in {**variables, environment.MARKER: "baked" if variables else "declared"}.items():
        if CONTROL.search(value):
            arguments[f"imgbuild_{name}"] = value
            pairs.append(f'{name}="${{imgbuild_{name}}}"')
        else:
            pairs.append(f'{name}="{_escape(value)}"')
    lines = [f"FROM {image}", *(f"ARG {name}" for name in arguments)]
    lines += (f"ENV {pair}" for pair in pairs if len(pair) > 1000)
    lines.append("ENV " + CONTINUED.join(pair for pair in pairs if len(pair) <= 1000))
    lines += [f"CMD {_json(cmd)}"] if cmd else []
    return "\n".join([*lines, _label(labels.items())]) + "\n", arguments


def _header(plan: p.Plan, layout: Layout, base: RuntimeConfig | None) -> Iterator[str]:
    file = f"-f {layout.directory}Dockerfile " if layout.directory else ""
    yield from layout.header(plan, f"docker build {file}-t {plan.name}:{plan.variant} .")
    yield "#"
    for licence in plan.licences:
        yield f"# It builds only if you accept this licence, with --build-arg {licence.argument}=true:"
        yield f"# {licence.terms}"
        yield "#"
    for name, source in plan.base_files:
        shown = source if "://" in source else os.path.relpath(source, plan.recipe.parent)
        yield from plain.comment(f"First load its base: imgbuild convert {shell.quote(shown)} --tag {name}")
        yield "#"
    if plan.captured is not None:
        yield "# The last ENV holds what the start-up files set, as imgbuild.lock has recorded it."
        if lost := [name for name, value in plan.captured if CONTROL.search(value)]:
            yield f"# ENV cannot hold a line break, so these reach only shells, enroot and Apptainer: {' '.join(lost)}"
    elif plan.bake.enabled:
        yield "# What start-up files such as .bashrc set goes into /etc/profile.d. To have it as ENV lines too,"
        yield "# run `imgbuild lock` and generate again, or use `imgbuild build`."
    if plan.entrypoint == "bake" and base is None:
        yield "# A Dockerfile cannot see its base's entrypoint, so this one removes it without baking what it"
        yield "# sets. `imgbuild build` and Singularity.def do bake it."
    if plan.skips_triggers:
        yield "# A Dockerfile cannot skip its base's ONBUILD instructions, as the recipe asks. `imgbuild build` does."
    yield from ("#", *plain.comment(HADOLINT))


def _reset(base: str, program: Program) -> list[Line]:
    lines = [Line(f"USER {ROOT}"), Line("WORKDIR /")]
    return lines if program.private or plain.is_stock(base) else [*lines, Line(f"SHELL {_json(PLAIN_SHELL)}")]


def _needed_user(instruction: Instruction) -> str | None:
    if isinstance(instruction, Shell | Exec):
        return instruction.user
    return ROOT if isinstance(instruction, p.Workdir) else None


def _lines(
    instructions: Sequence[Instruction], inherited: Sequence[Instruction], program: Program, layout: Layout
) -> Iterator[Line]:
    """`inherited` are the instructions of the stages that this one continues."""
    user = [ROOT, *filter(None, map(_needed_user, inherited))][-1]
    in_bash = any(isinstance(found, Shell) and found.reads_bash_env for found in inherited)
    if not in_bash and (in_bash := any(isinstance(found, Shell) and found.reads_bash_env for found in instructions)):
        origin = instructions[0].origin and replace(instructions[0].origin, at=Place(""), comment=BASH_NOTICE)
        yield Line(f"SHELL {_json(BASH_SHELL)}", origin)
    for instruction in instructions:
        origin = instruction.origin
        if (needed := _needed_user(instruction)) and needed != user:
            user = needed
            yield Line(f"USER {user}", origin)
        if in_bash and origin is None:  # Baking must not take what BASH_ENV sets for part of the image's ENV.
            in_bash = False
            yield Line(f"SHELL {_json(PLAIN_SHELL)}")
        match instruction:
            case Shell():
                yield Line(_run(instruction.commands, _flags(instruction)), origin)
            case Exec():
                yield Line(_exec(instruction) if program.private else _run([plain.rows(instruction.argv)]), origin)
            case Copy():
                yield Line(_copy(instruction, layout.source_of(instruction)), origin)
            case p.Env():
                yield from (Line(text, origin) for text in _env(instruction.variables, comments=not program.private))
            case p.Workdir():
                yield Line(f"WORKDIR {_word(instruction.path)}", origin)
            case p.Labels():
                yield Line(_label(instruction.labels), origin)
            case _:
                assert_never(instruction)


def _config(plan: p.Plan, program: Program) -> Iterator[str]:
    """Yield the closing instructions, which say how the image starts."""
    runtime = program.runtime
    captured = [f'{name}="{_escape(value)}"' for name, value in plan.captured or () if not CONTROL.search(value)]
    complete = captured and len(captured) == len(plan.captured or ())
    yield f"ENV {environment.MARKER}={'baked' if complete else 'declared'}"
    if captured:
        yield "ENV " + CONTINUED.join(captured)
    if runtime.workdir != "/" and not plan.workdir:
        yield f"WORKDIR {_word(runtime.workdir)}"
    if runtime.user != ROOT:
        yield f"USER {runtime.user}"
    if plan.entrypoint != "keep":
        # A health check belongs to the service that the base's entrypoint started.
        yield from ("HEALTHCHECK NONE", f"ENTRYPOINT {_json(runtime.entrypoint)}")
    if runtime.cmd or plan.entrypoint != "keep":
        yield f"CMD {_json(runtime.cmd)}"


def _run(commands: Iterable[Command], flags: Iterable[str] = ()) -> str:
    script = " \\\n && ".join(f"{CONTINUED}    ".join(rows) for rows in commands)
    return "RUN " + CONTINUED.join([*flags, script])


def _flags(instruction: Shell | Exec) -> list[str]:
    return [*map(_mount, instruction.mounts), *["--network=none"] * instruction.offline]


def _mount(mount: p.Mount) -> str:
    settings = f"mode={mount.effective_mode:04o}" + (",uid={},gid={}".format(*mount.owner) if mount.owner else "")
    if mount.stage:
        how = f"bind,from={mount.stage},source={mount.source}{',rw' if mount.writable else ''}"
    elif mount.secret or mount.ssh:
        how = f"{'ssh' if mount.ssh else 'secret'},id={mount.secret or mount.ssh},{settings}"
    else:
        how = f"cache,id={mount.cache},{settings},sharing=locked" if mount.cache else "tmpfs"
    return f"--mount=type={how},target={mount.to}"


def _exec(instruction: Exec) -> str:
    """Use the exec form, in which no builder and no SHELL of the base reads the user's text."""
    flags = [*(f"--mount=type=secret,id={name},mode=0444" for name in instruction.secrets), *_flags(instruction)]
    return " ".join(["RUN", *flags, "[" + f",{CONTINUED}".join(map(_json, instruction.argv)) + "]"])


def _copy(copy: Copy, source: str) -> str:
    if copy.ignore:
        at = copy.origin.own_place if copy.origin else None
        raise bad_input("only --engine builtin can leave files out of a copy from a stage", at)
    flags = ["ADD" if copy.unpack else "COPY", *([f"--from={copy.stage}"] if copy.stage else [])]
    if copy.owner:
        flags.append(f"--chown={copy.owner}")
    if copy.mode is not None:
        flags.append(f"--chmod={copy.mode:o}")
    if _is_plain(source + copy.to):
        return " ".join([*flags, source, copy.to])
    return " ".join([*flags, _json([source, re.sub(r"""[\\$"']""", r"\\\g<0>", copy.to)])])


def _label(labels: Iterable[tuple[str, str]]) -> str:
    return "LABEL " + CONTINUED.join(f'{name}="{_escape(text)}"' for name, text in labels)


def _env(variables: Iterable[p.Variable], *, comments: bool) -> Iterator[str]:
    groups: list[list[p.Variable]] = []
    for variable in variables:
        # Within one ENV, a reference sees the value from before it.
        if not groups or (comments and variable.comment) or any(other.name == variable.name for other in groups[-1]):
            groups.append([])
        groups[-1].append(variable)
    for group in groups:
        above = plain.comment(group[0].comment) if comments else []
        yield "\n".join([*above, "ENV " + CONTINUED.join(map(_assignment, group))])


def _assignment(variable: p.Variable) -> str:
    name, value = variable.name, _escape(variable.value)
    if variable.how == "set":
        return f"{name}={_word(variable.value)}"
    if variable.how == "prepend":
        return f'{name}="{value}${{{name}:+{variable.separator}${name}}}"'
    return f'{name}="${{{name}:+${name}{variable.separator}}}{value}"'


def _is_plain(text: str) -> bool:
    return re.fullmatch(r"[\w/.+@,=:-]+", text, re.ASCII) is not None


def _word(text: str) -> str:
    return text if _is_plain(text) else f'"{_escape(text)}"'


def _escape(text: str) -> str:
    """Escape text for the inside of a Dockerfile's double quotes."""
    return re.sub(r'[\\$"]', r"\\\g<0>", text)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
