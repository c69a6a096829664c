"""A recipe under construction, and its YAML text."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from imgbuild.engines.bootstrap import distribution_of
from imgbuild.engines.choose import STORES, stores
from imgbuild.engines.protocol import Store
from imgbuild.errors import Error, Place
from imgbuild.oci.image import Config
from imgbuild.oci.platform import Platform, native
from imgbuild.oci.reference import parse_reference
from imgbuild.recipe.document import Text
from imgbuild.shell.expansion import INHERITED, UNKNOWN

# Stand in for `${{` and `}}` in generated expressions, so that a `${{` in the source can be escaped.
OPEN, CLOSE = "\ue000", "\ue001"
EXPRESSION = re.compile(f"{OPEN}(.*?){CLOSE}")


def expression(text: str) -> str:
    return f"{OPEN}{text}{CLOSE}"


def var(name: str) -> str:
    return expression(f"vars.{name}")


def as_operand(text: str) -> str:
    """Return text with expressions in it as one operand, which is true unless it is empty."""
    parts = enumerate(EXPRESSION.split(text))  # Every second part is an expression.
    operands = [part if number % 2 else json.dumps(part, ensure_ascii=False) for number, part in parts if part]
    if len(operands) < 2 and not text.startswith(f"{OPEN}vars."):
        return f"({operands[0]})" if text.startswith(OPEN) and " " in operands[0] else "".join(operands) or '""'
    # A var alone would be false for "0" and "no" too.
    joined = (f"({one})" if " " in one else one for one in (operands if len(operands) > 1 else [*operands, '""']))
    return f"({' ~ '.join(joined)})"


def or_else(text: str, default: str) -> str:
    """Return text that is never empty, even if it is made of variables which the base may lack."""
    if EXPRESSION.sub("", text):
        return text
    return expression(f"{as_operand(text)} or {json.dumps(default)}") if "base.env." in text else text or default


def as_owner(text: str) -> str:
    """To Docker, a user or a group that is empty is root."""
    parts = re.split(f":(?![^{OPEN}]*{CLOSE})", text)
    return ":".join(or_else(part, "0") for part in parts)


@dataclass(frozen=True)
class Given:
    """What `build --file` knows, and `init --from` leaves open."""

    base: Callable[[str], Config] | None = None
    arguments: Mapping[str, str] = field(default_factory=dict)
    platform: Platform | None = None
    target: str = ""

    def config(self, name: str) -> Config | None:
        """Return a base's config. `init --from` asks no registry, and leaves what it cannot know to the build."""
        if self.base:
            return self.base(name)
        with contextlib.suppress(Error):
            reference = parse_reference(name)
            if config := next(filter(None, (engine.config(name) for engine in _engines())), None):
                return config
            if reference.path.startswith("library/") and (stock := distribution_of(reference, native())):
                return stock.config()
        return None


@functools.cache
def _engines() -> list[Store]:
    with contextlib.suppress(Error):
        return list(stores(STORES))
    return []


class Harmless(str):
    """The text of a remark on something that changes neither the image's files nor its variables."""


@dataclass(frozen=True)
class Remark:
    """A warning that the recipe differs from its source."""

    at: Place
    text: str

    @property
    def harmless(self) -> bool:
        return isinstance(self.text, Harmless)

    def __str__(self) -> str:
        return f"{self.at.file}:{self.at.line}: {self.text}"


class Step(dict[str, Any]):
    at: Place  # Where the source has it.


Steps = list[Step | Remark]
Translation = Iterable[dict[str, Any] | str]  # What part of the source becomes: steps, and the text of remarks.


@dataclass
class Draft:
    at: Place  # Stands for the source as a whole.
    base: str = ""
    vars: dict[str, str] = field(default_factory=dict)
    stages: dict[str, tuple[str, Steps]] = field(default_factory=dict)  # Each build stage's base and steps.
    steps: Steps = field(default_factory=list)
    keys: dict[str, Any] = field(default_factory=dict)  # The top-level keys that are written after `steps`.
    remarks: list[Remark] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)  # Comments that follow the steps.
    architecture: str = field(default_factory=lambda: native().architecture)  # What `arch` comes to by default.
    _defaults: dict[str, str] = field(default_factory=dict)  # What other expressions than a var come to by default.

    def add(self, steps: Steps, at: Place, translation: Translation) -> None:
        for item in translation:
            steps.append(step := Remark(at, item) if isinstance(item, str) else Step(item))
            if isinstance(step, Step):
                step.at = at
            elif step not in self.remarks:
                self.remarks.append(step)

    def value_of(self, text: str) -> str:
        """Replace each var in `text` by its default."""
        known = (
            {"arch": self.architecture} | self._defaults | {f"vars.{name}": value for name, value in self.vars.items()}
        )
        return EXPRESSION.sub(lambda match: self.value_of(known.get(match[1], "")), text)

    def choice(self, value: str, operator: str, other: str) -> str | None:
        """Return ${NAME:-other} or ${NAME:+other} as an expression, if only the build knows which it is."""
        if EXPRESSION.sub("", value) or UNKNOWN in other or INHERITED in other:
            return None
        first, second = as_operand(value), as_operand(other)
        text = f"{first} or {second}" if operator == "-" else f'{second} if {first} else ""'
        if_set, if_empty = (value, other) if operator == "-" else (other, "")
        self._defaults[text] = if_set if self.value_of(value) else if_empty
        return expression(text)

    def lines(self, name: str) -> Iterator[Text]:
        """Yield the recipe's lines, each with its place in the source."""
        return (line if isinstance(line, Text) else Text(line, self.at) for line in self._lines(name))

    def _lines(self, name: str) -> Iterator[str]:
        yield from _dump({"name": name, "base": self.base})
        if self.vars:
            yield from ("", *_dump({"vars": self.vars}))
        if self.stages:
            yield from ("", "stages:")
        for stage, (base, steps) in self.stages.items():
            yield from (f"  {stage}:", *_dump({} if base in ("", self.base) else {"base": base}, 4), *_steps(steps, 4))
        yield from ("", *_steps(self.steps, 0), *(f"  # {hint}" for hint in self.hints), "", *_dump(self.keys))


def _steps(steps: Steps, indent: int) -> Iterator[str]:
    if steps:
        yield " " * indent + "steps:"
    for step in steps:
        if isinstance(step, Remark):
            yield f"{' ' * indent}  # {''.join(filter(str.isprintable, str(step)))}"
        else:
            yield from (Text(line, step.at) for line in _dump([dict(step)], indent + 2))


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        text = EXPRESSION.sub(r"${{ \1 }}", text.replace("${{", "$${{"))
        curly = text.startswith(("\u2018", "\u201c"))
        # A block that ends in an empty line would take in the one that follows it.
        block = '"' if f"\n{text}".endswith("\n\n") else "|"
        return self.represent_scalar("tag:yaml.org,2002:str", text, block if "\n" in text else "'" if curly else None)

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        short = set(mapping) & {"from", "prepend", "append"} and len(str(mapping)) < 100
        return super().represent_mapping(tag, mapping, flow_style=bool(short))

    def represent_words(self, words: tuple[str, ...]) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", words, flow_style=True)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(tuple, _Dumper.represent_words)


def _dump(value: Any, indent: int = 0) -> Iterator[str]:
    text = yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20) if value else ""
    return (" " * indent + line if line else "" for line in text.removesuffix("...\n").split("\n")[:-1])
