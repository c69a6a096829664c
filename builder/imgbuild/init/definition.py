"""An Apptainer or Singularity definition file as a recipe's steps."""

import posixpath
import re
import shlex
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from imgbuild.errors import Place, bad_input
from imgbuild.init.copies import Context
from imgbuild.init.draft import Draft, Steps, var
from imgbuild.shell.expansion import UNKNOWN, expand

RUNSCRIPT = "/usr/local/bin/runscript"
PROFILE = "/etc/profile.d/environment.sh"
ORDER = ("arguments", "files", "post", "environment", "labels", "runscript", "test")
"""As Apptainer carries them out, wherever they stand."""
USUAL_DIRECTORIES = ("/", "/opt", "/usr/local", "/usr/local/bin", "/usr/local/src", "/usr/src", "/home", "/mnt", "/srv")
ASSIGNMENT = re.compile(r"""(?:export\s+)?([A-Za-z_]\w*)=((?:"[^"]*"|'[^']*'|[^\s;&|])*)\s*(?:#.*)?""")
INHERITED = "\0inherited\0"


@dataclass
class _Section:
    at: Place
    name: str
    options: str = ""
    lines: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return textwrap.dedent("\n".join(self.lines)).strip("\n")

    def entries(self) -> Iterator[tuple[Place, str]]:
        for number, line in enumerate(self.lines, self.at.line + (self.name != "")):
            if line.strip() and not line.lstrip().startswith("#"):
                yield Place(self.at.file, number, 1, len(line), line), line.strip()


def is_definition(text: str) -> bool:
    return re.match(r"(?i)(\s*(#.*|(from|stage|registry|namespace):.*)\n)*\s*bootstrap:", text) is not None


def from_definition(name: str, text: str, context: Context) -> Draft:
    draft = Draft()
    for undeclared in re.findall(r"\{\{\s*([A-Za-z_]\w*)\s*\}\}", text):
        draft.vars[undeclared] = ""
    stages = _split(name, re.sub(r"\{\{\s*([A-Za-z_]\w*)\s*\}\}", lambda found: var(found[1]), text))
    for number, (header, *sections) in enumerate(stages):
        steps: Steps = []
        base, stage = _header(header, steps, draft)
        for section in sorted(sections, key=lambda found: ORDER.index(found.name) if found.name in ORDER else 0):
            if number == len(stages) - 1 or section.name not in ORDER[3:]:
                for at, made in _section(section, draft, context):
                    if isinstance(made, str):
                        draft.remark(steps, at, made)
                    else:
                        steps.append(made)
        draft.stages[stage or f"stage{number}"] = base, steps
    base, draft.steps = draft.stages.popitem()[1]  # type: ignore[assignment]
    draft.base = base
    draft.stages = {name: (None if own == base else own, steps) for name, (own, steps) in draft.stages.items()}
    draft.keys.setdefault("entrypoint", "keep")
    return draft


def _split(name: str, text: str) -> list[list[_Section]]:
    """Each stage's header, and then its sections."""
    stages = [[_Section(Place(name), "")]]
    for number, line in enumerate(text.split("\n"), 1):
        at = Place(name, number, 1, len(line), line)
        if re.match(r"(?i)bootstrap:", line) and len(stages[-1]) > 1:
            stages.append([_Section(at, "")])
        if heading := re.match(r"\s*%([a-z]+)\b(.*)", line):
            stages[-1].append(_Section(at, heading[1], heading[2].partition("#")[0].strip()))
        else:
            stages[-1][-1].lines.append(line)
    return stages


def _header(header: _Section, steps: Steps, draft: Draft) -> tuple[str, str]:
    fields = {}
    for at, line in header.entries():
        key, _, value = (part.strip() for part in line.partition("#")[0].partition(":"))
        fields[key.lower()] = value
        if key.lower() == "bootstrap" and value not in ("docker", "docker-daemon"):
            advice = "Name an image in a registry instead, with `Bootstrap: docker`."
            raise bad_input(f'a recipe\'s base is an image with layers, and "{value}" gives none', at, advice)
        if key.lower() not in ("bootstrap", "from", "stage", "registry", "namespace"):
            draft.remark(steps, at, f"{key} is left out: recipes have none")
    if not fields.get("from"):
        raise bad_input('this stage has no "From:"', header.at)
    parts = (fields.get(key, "").removeprefix("//") for key in ("registry", "namespace", "from"))
    return "/".join(filter(None, parts)), fields.get("stage", "")


def _section(section: _Section, draft: Draft, context: Context) -> Iterator[tuple[Place, dict[str, Any] | str]]:
    at, text = section.at, section.text
    interpreter = section.options.removeprefix("-c").split() or ["/bin/sh", "-e"]
    match section.name:
        case _ if not text:
            return
        case "arguments":
            for _, line in section.entries():
                name, _, default = (part.strip() for part in line.partition("="))
                draft.vars[name] = default
        case "files":
            for place, line in section.entries():
                yield from ((place, made) for made in _file(line, place, section.options, draft, context))
        case "post":
            if re.search(r"\$\{?(APPTAINER|SINGULARITY)_ENVIRONMENT", text):
                draft.keys["bake"] = True
                text = f"APPTAINER_ENVIRONMENT={PROFILE} SINGULARITY_ENVIRONMENT={PROFILE}\n{text}"
            if re.search(r"\$\{?(APPTAINER|SINGULARITY)_LABELS", text):
                yield at, "labels that %post writes are left out: add a `labels` step, and take them out of the script"
                text = f"APPTAINER_LABELS=/dev/null SINGULARITY_LABELS=/dev/null\n{text}"
            yield at, {"run": f"{text}\n", "shell": (*interpreter, "-c")}
        case "environment":
            if (variables := _environment(section)) is None:
                draft.keys["bake"] = True
                yield at, {"file": {"path": PROFILE.replace(".sh", "-own.sh"), "content": f"{text}\n"}}
            yield from ((at, {"env": variable}) for variable in variables or ())
        case "labels":
            pairs = ([*line.split(None, 1), ""] for _, line in section.entries())
            yield at, {"labels": {pair[0]: pair[1] for pair in pairs}}
        case "runscript":
            script = (
                text
                if text.startswith("#!")
                else f"#!{section.options.removeprefix('-c').strip() or '/bin/sh'}\n{text}"
            )
            yield at, {"file": {"path": RUNSCRIPT, "mode": "0755", "content": f"{script}\n"}}
            draft.keys["entrypoint"] = (RUNSCRIPT,)
        case "test":
            draft.keys.setdefault("checks", []).append({"run": f"{text}\n"})
        case _:
            yield at, f"%{section.name} is left out: recipes have none"


def _file(line: str, at: Place, options: str, draft: Draft, context: Context) -> Iterator[dict[str, Any] | str]:
    try:
        source, *rest = shlex.split(line, comments=True)
    except ValueError as error:
        raise bad_input(f"cannot read this line: {error}", at) from error
    to = posixpath.join("/", rest[0] if rest else source)
    # Unlike `copy`, %files puts a directory itself, and not what it holds, into a directory that exists.
    inside = to.endswith("/") or to in USUAL_DIRECTORIES
    if stage := options.removeprefix("from").strip():
        keeps_name = inside and bool(rest) and not set(source) & set("*?")
        target = posixpath.join(to, posixpath.basename(source.rstrip("/"))) if keeps_name else to
        yield {"copy": {"stage": stage, "from": source, "to": target}}
    elif source.startswith(("/", "~", "$", "../")):
        yield f"{source} is left out: `copy` reads only from beside the recipe"
    else:
        written = context.written(source)
        found = context.matches(draft.value_of(written))
        yield from [f"{source} matches nothing, so it is left out"] * (not found)
        for path in found:
            name = written if path.as_posix() == draft.value_of(written) else path.as_posix()
            target = posixpath.join(to, posixpath.basename(name)) if rest and (inside or len(found) > 1) else to
            yield from context.steps(
                name, path.as_posix(), {"to": target if rest else f"/{posixpath.dirname(source)}/{path.name}"}
            )


def _environment(section: _Section) -> list[dict[str, Any]] | None:
    """Plain assignments as the values of `env` steps. None if there is more to it, which baking must then find out."""
    steps: list[dict[str, Any]] = [{}]
    known: dict[str, str] = {}
    for _, line in section.entries():
        if re.fullmatch(r"export(\s+\w+)+", line):
            continue
        if not (match := ASSIGNMENT.fullmatch(line)):
            return None
        value = expand(match[2], lambda name: INHERITED if name == match[1] else known.get(name, UNKNOWN))
        before, inherited, after = value.partition(INHERITED)
        if UNKNOWN in before + after or (
            inherited and not (re.fullmatch(r"(.+:)?", before) and after[:1] in ("", ":"))
        ):
            return None
        if match[1] in steps[-1]:
            steps.append({})
        if inherited:
            parts = {"prepend": before[:-1], "append": after[1:]}
            steps[-1] |= {match[1]: {how: text for how, text in parts.items() if text}} if before or after else {}
            known.pop(match[1], None)
        else:
            steps[-1][match[1]] = known[match[1]] = value
    return [step for step in steps if step]
