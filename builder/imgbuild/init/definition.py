"""An Apptainer or Singularity definition file as a recipe's steps."""

import posixpath
import re
import shlex
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from imgbuild.errors import Place, bad_input
from imgbuild.init.context import Context
from imgbuild.init.draft import Draft, Given, Harmless, Steps, Translation, expression, var
from imgbuild.init.instructions import is_code
from imgbuild.oci.image import Config
from imgbuild.plan import unused_name
from imgbuild.recipe.bases import FILE_ENDINGS
from imgbuild.shell.environment import split_environment
from imgbuild.shell.expansion import additions

RUNSCRIPT = "/usr/local/bin/runscript"
PROFILE = "/etc/profile.d/environment.sh"
AT_EVERY_START = "/etc/imgbuild/env.d/60-environment.sh"
BOOTSTRAPS = ("docker", "docker-daemon", "localimage", "oras")
LAST_STAGE_ONLY = ("environment", "labels", "runscript", "test")
# Apptainer applies sections in this order, wherever they are in the file.
ORDER = ("arguments", "files", "post", *LAST_STAGE_ONLY)
ARGUMENT = re.compile(r"\{\{\s*([A-Za-z_]\w*)\s*\}\}")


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
        for number, line in enumerate(self.lines, self.at.line + 1 if self.name else self.at.line):
            if is_code(line):
                yield Place(self.at.file, number, width=len(line), source=line), line.strip()


def is_definition(text: str) -> bool:
    return re.match(r"(?i)(\s*(#.*|(from|stage|registry|namespace):.*)\n)*\s*bootstrap:", text) is not None


def from_definition(name: str, text: str, context: Context, given: Given) -> Draft:
    draft = Draft(Place(name), vars=dict.fromkeys(ARGUMENT.findall(text), ""))
    stages = _split(name, text)
    defaults = (
        line.partition("=") for stage in stages for s in stage if s.name == "arguments" for _, line in s.entries()
    )
    known = {key.strip(): value.strip() for key, _, value in defaults} | dict(given.arguments)
    if given.platform and (missing := next((key for key in draft.vars if key not in known), None)):
        first = next(number for number, found in enumerate(text.split("\n"), 1) if missing in ARGUMENT.findall(found))
        raise bad_input(f"{missing} has no value", Place(name, first), f"Pass --build-arg {missing}=VALUE.")
    draft.vars |= {key: value for key, value in known.items() if key in draft.vars or key not in given.arguments}
    for key in [key for key in draft.vars if key not in known]:
        draft.hints.append(f"{key} has no default, so set that var: --set {key}=VALUE")
        for section in (section for stage in stages for section in stage):
            section.lines = [
                line.replace(var(key), expression(f'vars.{key} | required("{key}")')) for line in section.lines
            ]
    for number, (header, *sections) in enumerate(stages):
        steps: Steps = []
        base, stage = _header(header, steps, draft, context)
        for section in sorted(sections, key=lambda found: ORDER.index(found.name) if found.name in ORDER else 0):
            if section.name == "files":
                source_stage = section.options.removeprefix("from").strip()
                for at, line in section.entries():
                    draft.add(steps, at, _file(line, at, stage=source_stage, draft=draft, context=context))
            elif section.name == "arguments":
                continue
            elif section.text and (number == len(stages) - 1 or section.name not in LAST_STAGE_ONLY):
                draft.add(steps, section.at, _section(section, draft, base, given))
        draft.stages[stage or unused_name(f"stage{number}", re.findall(r"(?im)^stage: *(\S+)", text))] = base, steps
    draft.base, draft.steps = draft.stages.popitem()[1]
    draft.keys.setdefault("entrypoint", "keep")
    return draft


def _split(name: str, text: str) -> list[list[_Section]]:
    """Each stage's header, and then its sections."""
    stages = [[_Section(Place(name), "")]]
    for number, line in enumerate(text.split("\n"), 1):
        at = Place(name, number, width=len(line), source=line)
        line = ARGUMENT.sub(lambda found: var(found[1]), line)
        if re.match(r"(?i)bootstrap:", line) and len(stages[-1]) > 1:
            stages.append([_Section(at, "")])
        if heading := re.match(r"\s*%([a-z]+)\b(.*)", line):
            stages[-1].append(_Section(at, heading[1], heading[2].partition("#")[0].strip()))
        else:
            stages[-1][-1].lines.append(line)
    return stages


def _header(header: _Section, steps: Steps, draft: Draft, context: Context) -> tuple[str, str]:
    """Return a stage's base and name."""
    fields = {}
    for at, line in header.entries():
        key, _, value = (part.strip() for part in line.partition("#")[0].partition(":"))
        fields[key.lower()] = value
        if key.lower() == "bootstrap" and value not in BOOTSTRAPS:
            advice = "Build that base with Apptainer, and name its SIF with `Bootstrap: localimage`."
            raise bad_input(f'a recipe cannot get its base from "{value}"', at, advice)
        if key.lower() not in ("bootstrap", "from", "stage", "registry", "namespace"):
            draft.add(steps, at, [f"{key} is left out: recipes have none"])
    if not fields.get("from"):
        raise bad_input('this stage has no "From:"', header.at)
    if (kind := fields.get("bootstrap")) == "oras":
        return f"oras://{fields['from'].removeprefix('oras://')}", fields.get("stage", "")
    if kind == "localimage":
        if not draft.value_of(path := fields["from"]).endswith(FILE_ENDINGS):
            raise bad_input(f"a base's file must end with one of {', '.join(FILE_ENDINGS)}", header.at)
        inside = path if path.startswith("/") else posixpath.normpath(posixpath.join(context.from_recipe("."), path))
        return inside, fields.get("stage", "")
    parts = (fields.get(key, "").removeprefix("//") for key in ("registry", "namespace", "from"))
    return "/".join(filter(None, parts)), fields.get("stage", "")


def _section(section: _Section, draft: Draft, base: str, given: Given) -> Translation:
    text, interpreter = section.text, section.options.removeprefix("-c").strip()
    match section.name:
        case "post":
            if re.search(r"\$\{?(APPTAINER|SINGULARITY)_ENVIRONMENT", text):
                draft.keys["bake"] = True
                text = f"APPTAINER_ENVIRONMENT={PROFILE} SINGULARITY_ENVIRONMENT={PROFILE}\n{text}"
            if re.search(r"\$\{?(APPTAINER|SINGULARITY)_LABELS", text):
                yield Harmless("labels that %post writes are left out: add a `labels` step, and take them out of it")
                text = f"APPTAINER_LABELS=/dev/null SINGULARITY_LABELS=/dev/null\n{text}"
            if re.search(r"sh\b", interpreter or "sh"):
                text = f"umask 002  # as in `apptainer build`\n{text}"
            yield {"run": f"{text}\n", "shell": (*(interpreter or "/bin/sh -e").split(), "-c")}
        case "environment":
            yield from _environment(text, draft, given.config(draft.value_of(base)))
        case "labels":
            pairs = ([*line.split(None, 1), ""] for _, line in section.entries())
            yield {"labels": {pair[0]: pair[1] for pair in pairs}}
        case "runscript":
            script = text if text.startswith("#!") else f"#!{interpreter or '/bin/sh'}\n{text}"
            yield {"file": {"path": RUNSCRIPT, "mode": "0755", "content": f"{script}\n"}}
            draft.keys["entrypoint"] = (RUNSCRIPT,)
        case "test":
            draft.keys.setdefault("checks", []).append({"run": f"{text}\n"})
        case "help" | "startscript":
            yield Harmless(f"%{section.name} is left out: recipes have none")
        case _:
            yield f"%{section.name} is left out: recipes have none"


def _file(line: str, at: Place, *, stage: str, draft: Draft, context: Context) -> Translation:
    try:
        source, *rest = shlex.split(line, comments=True)
    except ValueError as error:
        raise bad_input(f"cannot read this line: {error}", at) from error
    to = posixpath.join("/", rest[0] if rest else source)
    # Unlike `copy`, %files puts a directory itself, and not what it holds, into a directory that exists.
    inside, last = to.endswith("/"), posixpath.basename(source.rstrip("/"))
    if stage:
        has_name = bool(rest) and last not in ("", ".") and not set(source) & set("*?")
        target = posixpath.join(to, last) if has_name and inside else to
        yield {
            "copy": {"stage": stage, "from": source, "to": target} | ({"name": last} if has_name and not inside else {})
        }
    elif source.startswith(("/", "~", "$", "../")):
        yield f"{source} is left out: `copy` reads only from beside the recipe"
    else:
        written = context.from_recipe(source)
        actual = draft.value_of(written)
        if not (found := context.matches(actual)):
            yield f"{source} matches nothing, so it is left out"
        for path in found:
            name = written if path == actual else path
            keys = {"to": to}
            if not rest:
                keys["to"] = f"/{posixpath.dirname(source)}/{PurePath(path).name}"
            elif last != "." and (inside or len(found) > 1):
                keys["to"] = posixpath.join(to, posixpath.basename(name))
            elif last != "." and not context.file(path):
                keys["name"] = posixpath.basename(name)
            yield from context.steps(name, path, [path], keys)


def _environment(text: str, draft: Draft, base: Config | None) -> Translation:
    parts = split_environment(text, (base.runtime.env if base else {}).get)
    steps: list[dict[str, Any]] = [{}]
    for name, value in (pair for values in parts.assignments for pair in values.items()):
        steps += [{}] if name in steps[-1] else []
        if (added := additions(value)) != {}:
            steps[-1][name] = added or value
    yield from ({"env": step} for step in steps if step)
    if parts.activation:
        draft.keys["bake"] = True
        yield {"file": {"path": PROFILE.replace(".sh", "-own.sh"), "content": f"{parts.activation}\n"}}
    if parts.dynamic:
        yield Harmless("part of %environment runs at every start; under Docker, only a login shell runs it")
        yield {"file": {"path": AT_EVERY_START, "content": parts.at_every_start(parts.dynamic)}}
