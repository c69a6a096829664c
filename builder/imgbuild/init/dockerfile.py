"""A Dockerfile's instructions as a recipe's steps."""

import copy
import re
from collections.abc import Callable

from imgbuild import shell
from imgbuild.errors import Place, bad_input, suggest
from imgbuild.init.adds import Adder
from imgbuild.init.copies import Context
from imgbuild.init.draft import CLOSE, OPEN, Draft, var
from imgbuild.init.instructions import Instruction, instructions
from imgbuild.init.runs import run_steps
from imgbuild.init.stage import Made, Stage
from imgbuild.oci.image import RuntimeConfig
from imgbuild.shell.expansion import UNKNOWN, expand

ARCH = f"{OPEN}arch{CLOSE}"
PREDEFINED = {
    f"{side}{part}": value
    for side in ("TARGET", "BUILD")
    for part, value in {"ARCH": ARCH, "OS": "linux", "PLATFORM": f"linux/{ARCH}", "VARIANT": ""}.items()
}
NO_SUCH_THING = ("EXPOSE", "VOLUME", "HEALTHCHECK", "STOPSIGNAL", "ONBUILD")
"""Neither enroot nor Apptainer has a use for them, so recipes have no key for them."""
INHERITED = "\0inherited\0"

BaseLookup = Callable[[str], RuntimeConfig | None]


def from_dockerfile(name: str, text: str, context: Context, look_up: BaseLookup) -> Draft:
    importer = _Importer(context, look_up)
    for instruction in instructions(name, text):
        importer.add(instruction)
    if not importer.stages:
        raise bad_input(f"{name} has no FROM, so it is not a Dockerfile", advice="A definition starts with Bootstrap:")
    return importer.finish()


class _Importer:
    def __init__(self, context: Context, look_up: BaseLookup) -> None:
        self.draft = Draft()
        self.stages: dict[str, Stage] = {}
        self._adder = Adder(context, self.draft, self._expand, self._source_stage)
        self._look_up = look_up
        self._starts: dict[str, Place] = {}
        self._outside = self._stage = Stage("", True, {}, args=dict(PREDEFINED))
        self._unknown: list[str] = []

    def add(self, instruction: Instruction) -> None:
        handlers: dict[str, Callable[[Instruction], Made]] = {
            "FROM": self._from,
            "ARG": self._arg,
            "ENV": self._env,
            "LABEL": self._label,
            "MAINTAINER": lambda found: iter([{"labels": {"org.opencontainers.image.authors": found.text}}]),
            "WORKDIR": lambda found: iter([{"workdir": self._expand(found.text, found)}]),
            "USER": lambda found: iter([{"user": self._expand(found.text, found)}]),
            "RUN": lambda found: run_steps(found, self._stage),
            **dict.fromkeys(("COPY", "ADD"), lambda found: self._adder.steps(found, self._stage)),
            **dict.fromkeys(("SHELL", "ENTRYPOINT", "CMD"), self._start),
            **dict.fromkeys(NO_SUCH_THING, lambda found: iter([f"{found.keyword} is left out: recipes have none"])),
        }
        keyword, at = instruction.keyword, instruction.at
        if keyword not in handlers:
            raise bad_input(f'unknown instruction "{keyword}"', at, suggest(keyword, handlers))
        if not instruction.text or (not self.stages and keyword not in ("FROM", "ARG")):
            raise bad_input(f"{keyword} needs an argument" if not instruction.text else "FROM must come first", at)
        self._unknown.clear()
        for made in list(handlers[keyword](instruction)):
            if isinstance(made, str):
                self.draft.remark(self._stage.steps, at, made)
            elif _has_unknown(made):
                self.draft.remark(self._stage.steps, at, f"{keyword} is left out: {self._why_unknown()}")
            else:
                self._stage.steps.append(made)

    def _why_unknown(self) -> str:
        if self._unknown:
            return f"${self._unknown[0]} comes from the base; pull that into an engine, and import again"
        return "it needs an expansion that recipes do not have"

    def finish(self) -> Draft:
        *_, (last, image) = self.stages.items()
        if image.base == "scratch":
            raise bad_input("a recipe cannot start from scratch: its base needs a shell", self._starts[last])
        wanted = list(image.needs)
        for name in wanted:
            wanted += self.stages[name].needs
        for name, stage in self.stages.items():
            if name in wanted:
                own_base = stage.base not in (image.base, "scratch")
                self.draft.stages[name] = stage.base if own_base else None, stage.steps
            elif name != last and not any(
                other is not stage and _extends(other, stage) for other in self.stages.values()
            ):
                self.draft.remark(image.steps, self._starts[name], f"the stage {name} is left out: nothing uses it")
        self.draft.base, self.draft.steps = image.base, image.steps
        self.draft.keys["entrypoint"] = "keep" if image.entrypoint is None else image.entrypoint or "strip"
        if image.cmd:
            self.draft.keys["cmd"] = image.cmd
        return self.draft

    def _lookup(self, name: str) -> str | None:
        stage = self._stage
        if (value := stage.env.get(name, stage.args.get(name))) is None and not stage.known:
            self._unknown.append(name)
            return UNKNOWN
        return value

    def _expand(self, word: str, instruction: Instruction, own: str = "") -> str:
        def lookup(name: str) -> str | None:
            if name == own and (name in self._stage.env or not self._stage.known):
                return INHERITED
            value = self._lookup(name)
            # ${NAME:-default} is decided now, by the var's default.
            decided = value and re.search(rf"\$\{{{name}:?[-+]", word) and not self.draft.value_of(value)
            return None if decided else value

        return expand(word, lookup, instruction.escape, commands=False)

    def _from(self, instruction: Instruction) -> Made:
        self._stage, words = self._outside, instruction.words
        if len(words) != 1 and (len(words) != 3 or words[1].upper() != "AS"):
            raise bad_input("FROM takes an image, or IMAGE AS NAME", instruction.at)
        base = self._expand(words[0], instruction)
        if parent := self.stages.get(self.draft.value_of(base).lower()):
            stage = copy.deepcopy(parent)
            stage.own_cmd = False
        elif runtime := RuntimeConfig() if base == "scratch" else self._look_up(self.draft.value_of(base)):
            stage = Stage(base, True, dict(runtime.env))
            stage.steps += [{"workdir": runtime.workdir}] * (runtime.workdir not in ("", "/"))
            stage.steps += [{"user": runtime.user}] * (runtime.user not in ("", "0", "root"))
        else:
            stage = Stage(base, False, {})
            yield f"no engine here has {self.draft.value_of(base)}; if it sets USER or WORKDIR, add them as first steps"
        name = words[2].lower() if len(words) == 3 else f"stage{len(self.stages)}"
        self._stage = self.stages[name] = stage
        self._starts[name] = instruction.at
        if instruction.flags:
            yield "--platform is left out: `imgbuild build --platform` chooses it, for every stage"

    def _arg(self, instruction: Instruction) -> Made:
        for name, has_default, word in (word.partition("=") for word in instruction.words):
            if not has_default and name in self._outside.args:
                self._stage.args[name] = self._outside.args[name]
            elif not has_default and name.lower().endswith("_proxy"):
                continue  # Steps borrow these from the host.
            elif not shell.NAME.fullmatch(name) or UNKNOWN in (default := self._expand(word, instruction)):
                yield f"ARG {name} is left out: a recipe cannot work it out"
            else:
                key = name
                while self.draft.vars.setdefault(key, default) != default:
                    key += "_"
                self._stage.args[name] = var(key)

    def _pairs(self, instruction: Instruction) -> list[tuple[str, str]]:
        words = instruction.words
        if "=" not in words[0] and len(words) > 1:
            return [(words[0], instruction.text[len(words[0]) :].strip())]
        if not all("=" in word for word in words):
            raise bad_input(f"{instruction.keyword} takes NAME=VALUE", instruction.at)
        return [(name, word) for name, _, word in (word.partition("=") for word in words)]

    def _env(self, instruction: Instruction) -> Made:
        # Within one ENV, a reference sees the value from before it.
        changes, values = {}, {}
        for name, word in self._pairs(instruction):
            name = self._expand(name, instruction)
            self._unknown.clear()
            values[name], relative = self._expand(word, instruction), self._expand(word, instruction, own=name)
            before, inherited, after = relative.partition(INHERITED)
            adds = re.fullmatch(r"([^:\0]+:)*", before) and re.fullmatch(r"(:[^:\0]+)*", after)
            if not shell.NAME.fullmatch(name):
                yield f"{name} is left out: enroot and Apptainer cannot set such a name"
            elif inherited and adds:
                parts = {"prepend": before[:-1], "append": after[1:]}
                changes[name] = {how: text for how, text in parts.items() if text}
            elif UNKNOWN in values[name]:
                yield f"{name} is left out: {self._why_unknown()}"
            else:
                changes[name] = values[name]  # type: ignore[assignment]
        self._stage.env |= values
        if changes := {name: change for name, change in changes.items() if change != {}}:
            yield {"env": changes}

    def _label(self, instruction: Instruction) -> Made:
        pairs = self._pairs(instruction)
        yield {"labels": {self._expand(name, instruction): self._expand(word, instruction) for name, word in pairs}}

    def _start(self, instruction: Instruction) -> Made:
        stage, given = self._stage, instruction.exec_form
        words = (*stage.shell, instruction.text) if given is None else tuple(given)
        if instruction.keyword == "SHELL":
            if not given:
                raise bad_input('SHELL takes a list, such as ["/bin/bash", "-c"]', instruction.at)
            stage.shell = words
        elif instruction.keyword == "ENTRYPOINT":
            stage.entrypoint, stage.cmd = tuple(words if any(words) else ()), stage.cmd if stage.own_cmd else None
        else:
            stage.cmd, stage.own_cmd = words, True
            if not words:
                yield "an empty CMD is left out: an image needs a command"

    def _source_stage(self, written: str) -> str:
        name = self.draft.value_of(written).lower()
        if name.isdigit() and int(name) < len(self.stages):
            name = [other for other in self.stages if other in self._starts][int(name)]
        elif name not in self.stages:
            name = "image-" + re.sub(r"[^a-z0-9]+", "-", name)[-40:].strip("-")
            self.stages = {name: Stage(written, False, {}), **self.stages}
        if name not in self._stage.needs and self.stages[name] is not self._stage:
            self._stage.needs.append(name)
        return name


def _has_unknown(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_has_unknown, [*value, *value.values()]))
    return isinstance(value, str) and UNKNOWN in value


def _extends(stage: Stage, other: Stage) -> bool:
    return stage.base == other.base and stage.steps[: len(other.steps)] == other.steps
