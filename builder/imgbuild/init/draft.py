"""A recipe while it is put together, and its YAML text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from imgbuild.errors import Place

OPEN, CLOSE = "\ue000", "\ue001"
"""Enclose an expression of ours, so that the user's own `${{` can be told from it."""
EXPRESSION = re.compile(f"{OPEN}(.*?){CLOSE}")


def var(name: str, filters: str = "") -> str:
    return f"{OPEN}vars.{name}{filters}{CLOSE}"


@dataclass(frozen=True)
class Remark:
    """What a recipe does not do as its source does."""

    at: Place
    text: str

    def __str__(self) -> str:
        return f"{self.at.file}:{self.at.line}: {self.text}"


Steps = list[dict[str, Any] | Remark]


@dataclass
class Draft:
    base: str = ""
    vars: dict[str, str] = field(default_factory=dict)
    stages: dict[str, tuple[str | None, Steps]] = field(default_factory=dict)
    """Each one's base, if it has another than the image, and its steps."""
    steps: Steps = field(default_factory=list)
    keys: dict[str, Any] = field(default_factory=dict)
    """Those that follow the steps."""
    remarks: list[Remark] = field(default_factory=list)

    def remark(self, steps: Steps, at: Place, text: str) -> None:
        if (remark := Remark(at, text)) not in self.remarks:
            self.remarks.append(remark)
        steps.append(remark)

    def value_of(self, text: str) -> str:
        """Text as it is while each var has its default."""

        def filled(match: re.Match[str]) -> str:
            return self.value_of(self.vars.get(match[1].removeprefix("vars."), ""))

        return EXPRESSION.sub(filled, text)

    def lines(self, name: str) -> Iterator[str]:
        yield from _dump({"name": name, "base": self.base})
        if self.vars:
            yield from ("", *_dump({"vars": self.vars}))
        if self.stages:
            yield from ("", "stages:")
        for stage, (base, steps) in self.stages.items():
            yield from (f"  {stage}:", *_dump({"base": base} if base else {}, 4), *_steps(steps, 4))
        yield from ("", *_steps(self.steps, 0), "", *_dump(self.keys))


def _steps(steps: Steps, indent: int) -> Iterator[str]:
    if steps:
        yield " " * indent + "steps:"
    for step in steps:
        if isinstance(step, Remark):
            yield f"{' ' * indent}  # {''.join(filter(str.isprintable, str(step)))}"
        else:
            yield from _dump([step], indent + 2)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        text = EXPRESSION.sub(r"${{ \1 }}", text.replace("${{", "$${{"))
        curly = text.startswith(("\u2018", "\u201c"))
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else "'" if curly else None)

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        short = set(mapping) & {"from", "prepend", "append"} and len(str(mapping)) < 100
        return super().represent_mapping(tag, mapping, bool(short))

    def represent_words(self, words: tuple[str, ...]) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", words, flow_style=True)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(tuple, _Dumper.represent_words)


def _dump(value: Any, indent: int = 0) -> Iterator[str]:
    text = yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20) if value else ""
    return (" " * indent + line if line else "" for line in text.removesuffix("...\n").split("\n")[:-1])
