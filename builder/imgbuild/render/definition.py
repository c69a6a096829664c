"""A plan as an Apptainer or Singularity definition file.

Apptainer copies all `%files` before `%post`, so they go to a staging folder and are put in place in the
recipe's order. It takes any line that starts with `%` or `Bootstrap:` for its own, so the user's text only
ever appears as quoted, indented arguments.
"""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import assert_never

from imgbuild import environment, shell
from imgbuild import plan as p
from imgbuild.oci.reference import parse_reference
from imgbuild.render.dockerfile import GENERATED
from imgbuild.render.lower import ROOT, STEP, Call, Instruction, Put, Script, Supplied, credit, licence_call

STAGING = f"{environment.HOME}/incoming"
BASE_RUNSCRIPT = "/.singularity.d/runscript"
KEPT_RUNSCRIPT = f"{environment.HOME}/base-runscript"
MARK = ": imgbuild step "
"""Starts a command that does nothing, but shows in the build's trace which step begins."""
MAX_SECTION = 24_000
"""Apptainer reads up to 64 KiB a section, and joins sections of one name."""


@dataclass(frozen=True)
class Definition:
    text: str
    origins: Sequence[p.Origin | None]
    """The step behind each number that follows MARK."""


def render_definition(plan: p.Plan, script: Script, supplied: Supplied) -> Definition:
    text = [
        f"{GENERATED} {plan.name}, variant {plan.variant}. Edit the recipe, not this file.",
        "# Build it from this folder, where %files looks:",
        "#",
        f"#   apptainer build --fakeroot {plan.name}-{plan.variant}.sif Singularity.def",
    ]
    origins: list[p.Origin | None] = []
    for stage in script.stages:
        instructions = list(stage.instructions)
        if stage is script.stages[-1]:
            # The base's runscript is the only record of its entrypoint.
            wrapper = ("--", "env", "SINGULARITY_NO_EVAL=1", BASE_RUNSCRIPT) if plan.entrypoint == "bake" else ()
            instructions.append(replace(script.bake, words=script.bake.words + wrapper))
            instructions += script.last
        text += ["", *_bootstrap(plan.pinned(stage.base or plan.base), supplied), f"Stage: {stage.name}"]
        if stage is script.stages[0]:
            text += _section("%arguments", (f"{licence.argument}=false" for licence in plan.licences))
            instructions[:0] = map(licence_call, plan.licences)
        if instructions:  # A stage that is only copied from needs no shell.
            text += _files(script, instructions, supplied)
            text += _post(plan, script, instructions, origins)
    return Definition("\n".join([*text, *_start(plan, script)]) + "\n", origins)


def _bootstrap(name: str, supplied: Supplied) -> list[str]:
    if archive := supplied.archives.get(name):
        return ["Bootstrap: docker-archive", f"From: {archive}"]
    base = parse_reference(name)
    if base.local:
        return ["Bootstrap: docker-daemon", f"From: {base.repository}:{base.tag or 'latest'}"]
    # Apptainer refuses a name that has both a tag and a digest.
    return ["Bootstrap: docker", f"From: {replace(base, tag='') if base.digest else name}"]


def _staged(number: int, put: Put) -> str:
    """What a pattern matches goes into a folder."""
    name = "" if put.stage and set(put.source) & set("*?") else posixpath.basename(put.source.rstrip("/"))
    return f"{STAGING}/{number}/{name}"


def _files(script: Script, instructions: Sequence[Instruction], supplied: Supplied) -> Iterator[str]:
    sections: dict[str | None, list[str]] = {None: [f"{put.source} {put.to}" for put in script.tools]}
    if supplied.secrets:
        # A build can bind only onto a folder that exists.
        sections[None].append(f"{script.tools[0].source} /run/secrets/.imgbuild")
    for number, put in enumerate(instructions):
        if isinstance(put, Put):
            sections.setdefault(put.stage, []).append(f"{put.source.rstrip('/') or '/'} {_staged(number, put)}")
    for stage, lines in sections.items():
        yield from _section(f"%files from {stage}" if stage else "%files", lines)


def _post(
    plan: p.Plan, script: Script, instructions: Sequence[Instruction], origins: list[p.Origin | None]
) -> Iterator[str]:
    commands = [shell.join(["chmod", "755", environment.HOME, *(put.to for put in script.tools)])]
    workdir, source = "/", ""
    for number, instruction in enumerate(instructions):
        if source != (source := credit(instruction.origin, plan)):
            commands += ["", f"# {source}"]
        if isinstance(instruction, Call | Put) and (not origins or origins[-1] != instruction.origin):
            origins.append(instruction.origin)
            commands.append(f"{MARK}{len(origins)}")
        match instruction:
            case Call():
                commands.append(_call(instruction, workdir))
            case Put():
                # Apptainer's copy follows the host's umask.
                default = [] if instruction.stage else ["u=rwX,go=rX"]
                mode = default if instruction.mode is None else [f"{instruction.mode:o}"]
                if instruction.owner:
                    commands.append(shell.join([STEP, "own", instruction.owner, _staged(number, instruction)]))
                commands.append(shell.join([STEP, "place", _staged(number, instruction), instruction.to, *mode]))
            case p.Env():
                commands += map(_export, instruction.variables)
            case p.Workdir():
                workdir = instruction.path
            case p.Labels():
                # Unlike %labels, this overrides the base's labels and takes any text.
                pairs = (shell.quote(f"{name} {text}") for name, text in instruction.labels)
                commands += (f"""printf '%s\\n' {pair} >>"$SINGULARITY_LABELS\"""" for pair in pairs)
            case _:
                assert_never(instruction)
    commands.append(f"PATH=/usr/bin:/bin:$PATH && rm -rf {STAGING}")
    if instructions[-1].origin is None and plan.entrypoint == "keep" and script.runtime.cmd:
        commands.append(f"cp {BASE_RUNSCRIPT} {KEPT_RUNSCRIPT}")
    yield from _section("%post", commands)


def _call(call: Call, workdir: str) -> str:
    words = list(call.words)
    if call.words[:2] == (STEP, "licence"):
        return f"{call.words[2]}='{{{{ {call.words[2]} }}}}' {shell.join(words)}"
    if call.words[:2] == (STEP, "run"):
        words[1:1] = [
            *(["--in", workdir] if workdir != "/" else []),
            *(["--as", call.user] if call.user != ROOT else []),
        ]
    elif call.words[0] != STEP and workdir != "/":
        words[:0] = [STEP, "--in", workdir, "exec"]
    if len(call.lines) <= 1:
        return shell.join([*words, *call.lines])
    # Always quoted: a bare word could start with "%".
    lines = (shell.quote(line) if shell.quote(line) != line else f"'{line}'" for line in call.lines)
    return " \\\n        ".join([shell.join(words), *lines])


def _export(variable: p.Variable) -> str:
    name, value = variable.name, shell.quote(variable.value)
    forms: Mapping[str, str] = {
        "set": value,
        "prepend": f'{value}"${{{name}:+:${name}}}"',
        "append": f'"${{{name}:+${name}:}}"{value}',
    }
    return f"export {name}={forms[variable.how]}"


def _start(plan: p.Plan, script: Script) -> Iterator[str]:
    steps = [step for step in script.stages[-1].instructions if isinstance(step, p.Env)]
    exports = [_export(v) for step in steps for v in step.variables if v.name not in environment.APPTAINER_KEEPS]
    yield from _section("%environment", [*exports, shell.export(environment.MARKER, "declared")])
    runtime = script.runtime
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
