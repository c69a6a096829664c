"""A Dockerfile's instructions as a recipe's steps."""

import copy
import functools
import itertools
import json
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from imgbuild import shell
from imgbuild.errors import Error, Place, bad_input, suggest
from imgbuild.init.context import Context
from imgbuild.init.copies import CopyTranslator
from imgbuild.init.draft import (
    EXPRESSION,
    OPEN,
    Draft,
    Given,
    Harmless,
    Remark,
    Steps,
    Translation,
    as_owner,
    expression,
    or_else,
    var,
)
from imgbuild.init.instructions import Instruction, escape_character, instructions
from imgbuild.init.runs import BASES_SHELL, SH, export, run_steps
from imgbuild.oci.platform import native
from imgbuild.oci.reference import parse_reference
from imgbuild.plan import unused_name
from imgbuild.recipe.values import names_a_directory
from imgbuild.shell.expansion import INHERITED, UNKNOWN, Dialect, additions, expand

ARCH = expression("arch")
NO_EXPANSION = "it needs an expansion that recipes do not have"
PREDEFINED = {
    f"{side}{part}": value
    for side in ("TARGET", "BUILD")
    for part, value in {"ARCH": ARCH, "OS": "linux", "PLATFORM": f"linux/{ARCH}", "VARIANT": ""}.items()
}
# Neither enroot nor Apptainer has a use for them, so recipes have no key for them.
UNSUPPORTED = ("EXPOSE", "HEALTHCHECK", "STOPSIGNAL")
# A recipe's stage needs a base, so one from scratch becomes this directory of the image's base.
SCRATCH = "/from-scratch"


@dataclass
class _DockerStage:
    base: str
    at: Place | None = None  # Its FROM. An image that only `COPY --from` names has none.
    env_is_complete: bool = False
    env: dict[str, str] = field(default_factory=dict)
    args: dict[str, str] = field(default_factory=dict)  # As in BuildKit, the later of an ARG and an ENV wins.
    exports: dict[str, str] = field(default_factory=dict)  # For each ARG, the line that gives it to a RUN.
    volumes: list[str] = field(default_factory=list)
    steps: Steps = field(default_factory=list)
    shell: tuple[str, ...] = SH
    entrypoint: tuple[str, ...] | None = None
    cmd: tuple[str, ...] | None = None
    own_cmd: bool = False
    triggers: list[str] = field(default_factory=list)  # What follows each ONBUILD.
    copies_from: list[str] = field(default_factory=list)


def from_dockerfile(name: str, text: str, context: Context, given: Given) -> Draft:
    found = list(instructions(name, text))
    names = [one.words[-1].lower() for one in found if one.keyword == "FROM" and len(one.words) == 3]
    if (target := given.target.lower()) and target not in names:
        raise bad_input(f'{name} has no stage "{given.target}"', advice=suggest(target, names, "Its stages are"))
    draft = Draft(Place(name), architecture=(given.platform or native()).architecture)
    importer = _Importer(draft, context, given, escape_character(text), names)
    for instruction in found:
        if instruction.keyword == "FROM" and target in importer.stages:
            break
        importer.add(instruction)
    if not importer.stages:
        raise bad_input(f"{name} has no FROM, so it is not a Dockerfile", advice="A definition starts with Bootstrap:")
    return importer.finish()


class _Importer:
    def __init__(self, draft: Draft, context: Context, given: Given, escape: str, names: Sequence[str]) -> None:
        self.draft, self._given, self._names = draft, given, names
        self._at = draft.at
        self.stages: dict[str, _DockerStage] = {}
        self._copies = CopyTranslator(
            context,
            self.draft,
            expand=self._expand,
            expand_heredoc=functools.partial(self._expand, quotes=False),
            source_stage=self._source_stage,
        )
        self._escape = escape
        self._global = self._stage = _DockerStage("", env_is_complete=True, args=dict(PREDEFINED))
        if given.platform:
            self._global.args |= {"BUILDARCH": native().architecture, "BUILDPLATFORM": str(native())}
        self._without_default: set[str] = set()  # The vars of ARGs that were declared without a default.

    def add(self, instruction: Instruction) -> None:
        stage, keyword, at, text = self._stage, instruction.keyword, instruction.at, instruction.text
        self._at = at
        handlers: dict[str, Callable[[Instruction], Translation]] = {
            "FROM": self._from,
            "ARG": self._arg,
            "ENV": self._env,
            "LABEL": lambda _: [
                {"labels": {self._expand(name): self._expand(word) for name, word in instruction.pairs}}
            ],
            "MAINTAINER": lambda _: [{"labels": {"org.opencontainers.image.authors": text}}],
            "WORKDIR": lambda _: [{"workdir": or_else(self._expand(text), ".")}],
            "USER": lambda _: [{"user": as_owner(self._expand(text))}],
            "RUN": lambda _: run_steps(
                instruction,
                stage.shell,
                stage.exports.values(),
                self._copies,
                has_bash_env=bool(self._value("BASH_ENV")),
            ),
            "ONBUILD": self._onbuild,
            "VOLUME": self._volume,
            **dict.fromkeys(("COPY", "ADD"), lambda _: self._copies.steps(instruction)),
            **dict.fromkeys(("SHELL", "ENTRYPOINT", "CMD"), self._command),
            **dict.fromkeys(UNSUPPORTED, lambda _: [Harmless(f"{keyword} is left out: recipes have none")]),
        }
        if keyword not in handlers:
            raise bad_input(f'unknown instruction "{keyword}"', at, suggest(keyword, handlers))
        if not text:
            raise bad_input(f"{keyword} needs an argument", at)
        if not self.stages and keyword not in ("FROM", "ARG"):
            raise bad_input("FROM must come first", at)
        translation = list(handlers[keyword](instruction))  # After FROM, self._stage is the new stage.
        left_out = f"{keyword} is left out: {NO_EXPANSION}"
        kept = (left_out if isinstance(item, dict) and _has_unknown(item) else item for item in translation)
        self.draft.add(self._stage.steps, at, map(self._in_scratch, kept))
        if keyword == "FROM":
            triggers, self._stage.triggers = self._stage.triggers, []
            for trigger in (found for line in triggers for found in instructions(at.file, line)):
                self.add(replace(trigger, at=at))

    def _onbuild(self, instruction: Instruction) -> Translation:
        if instruction.words[0].upper() in ("ONBUILD", "FROM", "MAINTAINER"):
            raise bad_input(f"{instruction.words[0]} cannot follow ONBUILD", instruction.at)
        self._stage.triggers.append(instruction.text)
        yield Harmless("ONBUILD applies to later stages, and is not stored in the image")

    def _in_scratch(self, step: dict[str, Any] | str) -> dict[str, Any] | str:
        """Move the paths that a step has in a stage from scratch to below SCRATCH."""
        if isinstance(step, str):
            return step
        for source in (step.get("copy", {}), *step.get("mounts", ())):
            if "stage" in source and self.stages[source["stage"]].base == "scratch":
                source["from"] = _below_scratch(f"/{source['from']}", "/")
        if self._stage.base == "scratch":
            if "run" in step:
                return "RUN is left out: a stage from scratch has no shell, which every step needs"
            places = {"workdir": step, "path": step.get("file", {}), "to": step.get("copy") or step.get("fetch", {})}
            for key, holder in places.items():
                if key in holder and holder[key].startswith(("/", OPEN)):
                    holder[key] = _below_scratch(holder[key], self.draft.value_of(holder[key]))
        return step

    def finish(self) -> Draft:
        *_, (last, image) = self.stages.items()
        if image.base == "scratch":
            raise bad_input("a recipe cannot start from scratch: its base needs a shell", image.at)
        wanted = list(image.copies_from)
        for name in wanted:
            wanted += [other for other in self.stages[name].copies_from if other not in wanted]
        for name, stage in self.stages.items():
            if name in wanted:
                self.draft.stages[name] = image.base if stage.base == "scratch" else stage.base, stage.steps
            elif stage.at and name != last and not any(_extends(other, stage) for other in self.stages.values()):
                self.draft.add(image.steps, stage.at, [Harmless(f"the stage {name} is left out: nothing uses it")])
        kept = [step for stage in (self._global, image, *map(self.stages.__getitem__, wanted)) for step in stage.steps]
        remarks = self.draft.remarks
        self.draft.remarks = [said if said in kept else Remark(said.at, Harmless(said.text)) for said in remarks]
        self.draft.base, self.draft.steps = image.base, image.steps
        self.draft.keys["entrypoint"] = "keep" if image.entrypoint is None else image.entrypoint or "strip"
        if image.cmd:
            self.draft.keys["cmd"] = image.cmd
        return self.draft

    def _value(self, name: str) -> str | None:
        """Return a variable's value. What only the base's config can tell is left to the build."""
        stage = self._stage
        unknown = None if stage.env_is_complete else expression(f"base.env.{name}")
        return stage.args.get(name, stage.env.get(name, unknown))

    def _expand(self, word: str, *, assigned: str = "", quotes: bool = True) -> str:
        """Fill in a word's variables. The one being `assigned` becomes INHERITED, if it is sure to have a value."""

        def lookup(name: str) -> str | None:
            value = self._value(name)
            is_set = value and (name == "PATH" or EXPRESSION.sub("", value))
            return INHERITED if name == assigned and is_set and name not in self._stage.args else value

        def settled(value: str) -> str:
            """Return the final value, or UNKNOWN. Only `build --file` knows that no --set will change a var."""
            is_open = INHERITED in value or (EXPRESSION.search(value) and not self._given.base)
            return UNKNOWN if is_open else self.draft.value_of(value)

        try:
            return expand(word, lookup, Dialect(self._escape, quotes, self.draft.choice, settled))
        except ValueError as error:
            raise bad_input(str(error), self._at) from None

    def _from(self, instruction: Instruction) -> Translation:
        self._stage, words = self._global, instruction.words
        if len(words) != 1 and (len(words) != 3 or words[1].upper() != "AS"):
            raise bad_input("FROM takes an image, or IMAGE AS NAME", instruction.at)
        base, platforms = self._expand(words[0]), [self._expand(word) for _, word in instruction.flags]
        actual = self.draft.value_of(base)
        if needed := self._needed_for(base):
            for name in needed:
                base = base.replace(var(name), expression(f'vars.{name} | required("{name}")'))
        stage, first_steps = _DockerStage(base), list[dict[str, Any]]()
        if parent := self.stages.get(actual.lower()):
            stage = copy.deepcopy(parent)
            stage.own_cmd = False
            if ARCH in base and not self._given.platform:
                yield f"this is translated for {self.draft.architecture} alone, which takes the stage {actual}"
        elif base == "scratch":
            stage.env_is_complete, first_steps = True, [{"workdir": "/"}]
        elif not needed and (config := self._given.config(actual)):
            runtime, settings = config.runtime, json.loads(config.data).get("config") or {}
            stage.env_is_complete, stage.env = True, dict(runtime.env)
            stage.shell = tuple(settings.get("Shell") or SH)
            stage.triggers = config.triggers
            self.draft.keys |= {"onbuild": "skip"} if config.triggers else {}
            first_steps += [{"workdir": runtime.workdir}] if runtime.workdir not in ("", "/") else []
            first_steps += [{"user": runtime.user}] if runtime.user not in ("", "0", "root") else []
        else:
            stage.shell = BASES_SHELL
            first_steps += [{"workdir": expression('base.workdir or "/"')}, {"user": expression('base.user or "0"')}]
        name = words[2].lower() if len(words) == 3 else self._unused_name(f"stage{len(self.stages)}")
        if name in self.stages:
            raise bad_input(f'two stages are called "{name}"', instruction.at)
        self._stage = self.stages[name] = stage
        stage.at = instruction.at
        yield from first_steps
        yield from (Harmless(f"ARG {name} has no default, so set that var: --set {name}=VALUE") for name in needed)
        if any(not self._is_our_platform(platform) for platform in platforms):
            yield "--platform is left out: `imgbuild build --platform` chooses it, for every stage"

    def _unused_name(self, stem: str) -> str:
        return unused_name(stem, [*self._names, *self.stages])

    def _needed_for(self, base: str) -> list[str]:
        """Return the vars without a default that `base` needs in order to be a valid image name."""
        names = [name for name in self._without_default if var(name) in base]
        try:
            parse_reference(self.draft.value_of(base))
        except Error:
            if names and self._given.base:
                raise bad_input(f"{names[0]} has no value", self._at, f"Pass --build-arg {names[0]}=VALUE.") from None
            return sorted(names)
        return []

    def _volume(self, instruction: Instruction) -> Translation:
        self._stage.volumes += map(self._expand, instruction.exec_form or instruction.text.split())
        yield {"labels": {"imgbuild.writable": " ".join(self._stage.volumes)}}

    def _is_our_platform(self, text: str) -> bool:
        ours = self._given.platform
        return ours is not None and self.draft.value_of(text.replace(ARCH, ours.architecture)) == str(ours)

    def _arg(self, instruction: Instruction) -> Translation:
        stage = self._stage
        # Docker takes a comment's words for more names, which nothing sets.
        words = itertools.takewhile(lambda word: not word.startswith("#"), instruction.words)
        for name, has_default, word in (word.partition("=") for word in words):
            if name in self._given.arguments and shell.NAME.fullmatch(name):
                self.draft.vars[name], value = self._given.arguments[name], var(name)
            elif not has_default and name in self._global.args:
                value = self._global.args[name]
            elif not has_default and name.lower().endswith("_proxy"):
                continue  # imgbuild passes these in at build time.
            elif not shell.NAME.fullmatch(name) or UNKNOWN in (value := self._expand(word)):
                yield f"ARG {name} is left out: a recipe cannot work it out"
                continue
            elif not any("base.env." in text for text in EXPRESSION.findall(value)):  # A var would read another base.
                key = name
                while self.draft.vars.setdefault(key, value) != value:
                    key += "_"
                self._without_default |= set() if has_default else {key}
                value = var(key)
            may_be_unset = value in map(var, self._without_default)
            stage.exports[name] = export(name, value, may_be_unset=may_be_unset)
            if may_be_unset and (earlier := self._value(name)) and earlier != value:
                value = self.draft.choice(value, "-", earlier) or value
            stage.args[name] = value

    def _env(self, instruction: Instruction) -> Translation:
        # Within one ENV, a reference sees the value from before it.
        changes: dict[str, str | dict[str, str]] = {}
        values, stage = {}, self._stage
        for name, word in instruction.pairs:
            name = self._expand(name)
            values[name], added = self._expand(word), additions(self._expand(word, assigned=name))
            if not shell.NAME.fullmatch(name):
                yield f"{name} is left out: enroot and Apptainer cannot set such a name"
            elif UNKNOWN in values[name]:
                yield f"{name} is left out: {NO_EXPANSION}"
            else:
                changes[name] = values[name] if added is None else added
        stage.env |= values
        for name in values:
            stage.args.pop(name, None)
            stage.exports.pop(name, None)
        if changes := {name: change for name, change in changes.items() if change != {}}:
            yield {"env": changes}

    def _command(self, instruction: Instruction) -> Translation:
        stage, given = self._stage, instruction.exec_form
        words = (*stage.shell, instruction.text) if given is None else tuple(given)
        if instruction.keyword == "SHELL":
            if not given:
                raise bad_input('SHELL takes a list, such as ["/bin/bash", "-c"]', instruction.at)
            stage.shell = words
        elif instruction.keyword == "ENTRYPOINT":
            stage.entrypoint = words if any(words) else ()
            if not stage.own_cmd:
                stage.cmd = None
        else:
            stage.cmd, stage.own_cmd = words, True
            if not words:
                yield Harmless("an empty CMD is left out: an image needs a command")

    def _source_stage(self, written: str) -> str:
        name = self.draft.value_of(written).lower()
        numbered = [other for other, stage in self.stages.items() if stage.at]
        if name.isdecimal():
            if int(name) >= len(numbered):
                raise bad_input(f"there is no stage {name}", self._at)
            name = numbered[int(name)]
        elif name not in numbered:
            same = (other for other, stage in self.stages.items() if not stage.at and stage.base == written)
            name = next(same, "") or self._unused_name("image-" + re.sub(r"[^a-z0-9]+", "-", name)[-40:].strip("-"))
            self.stages = {name: _DockerStage(written), **self.stages}
        if name not in self._stage.copies_from and self.stages[name] is not self._stage:
            self._stage.copies_from.append(name)
        return name


def _below_scratch(path: str, actual: str) -> str:
    if not actual.startswith("/"):
        return path
    return SCRATCH + posixpath.normpath(f"/{path.lstrip('/')}") + "/" * names_a_directory(path)


def _has_unknown(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_has_unknown, [*value, *value.values()]))
    if isinstance(value, list):
        return any(map(_has_unknown, value))
    return isinstance(value, str) and UNKNOWN in value


def _extends(stage: _DockerStage, other: _DockerStage) -> bool:
    return stage is not other and stage.base == other.base and stage.steps[: len(other.steps)] == other.steps
