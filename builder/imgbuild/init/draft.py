"""A recipe under construction, and its YAML text."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from imgbuild.errors import Place
from imgbuild.oci.image import Config
from imgbuild.oci.platform import Platform
from imgbuild.recipe.document import Text

# Stand in for `${{` and `}}` in generated expressions, so that a `${{` in the source can be escaped.
OPEN, CLOSE = "\ue000", "\ue001"
EXPRESSION = re.compile(f"{OPEN}(.*?){CLOSE}")
INHERITED = "\0inherited\0"  # Stands in for a variable's earlier value, as in PATH=/opt/bin:$PATH.


def var(name: str) -> str:
    return f"{OPEN}vars.{name}{CLOSE}"


def additions(value: str) -> dict[str, str]:
    """The `prepend` and `append` of an `env` step, for a value such as BEFORE:INHERITED:AFTER."""
    before, _, after = value.partition(INHERITED)
    return {how: text for how, text in (("prepend", before[:-1]), ("append", after[1:])) if text}


@dataclass(frozen=True)
class Given:
    """What `build --file` knows, and `init --from` leaves open."""

    base: Callable[[str], Config] | None = None
    arguments: Mapping[str, str] = field(default_factory=dict)
    platform: Platform | None = None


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

    def add(self, steps: Steps, at: Place, translation: Translation) -> None:
        for item in translation:
            steps.append(step := Remark(at, item) if isinstance(item, str) else Step(item))
            if isinstance(step, Step):
                step.at = at
            elif step not in self.remarks:
                self.remarks.append(step)

    def value_of(self, text: str) -> str:
        """Replace each var in `text` by its default."""
        return EXPRESSION.sub(lambda match: self.value_of(self.vars.get(match[1].removeprefix("vars."), "")), text)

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
        yield from ("", *_steps(self.steps, 0), "", *_dump(self.keys))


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
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else "'" if curly else None)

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
