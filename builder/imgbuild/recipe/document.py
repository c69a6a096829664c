"""YAML read as text, lists and mappings that remember where they were written.

No scalar is ever interpreted here: `4.10`, `no` and `007` stay as they were typed.
"""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from typing import Self

import yaml

from imgbuild.errors import Error, Place, bad_input, shown

MAX_BYTES = 1 << 20
MAX_DEPTH = 50
MAX_NODES = 100_000


class Text(str):
    at: Place

    def __new__(cls, value: str, at: Place) -> Self:
        text = super().__new__(cls, value)
        text.at = at
        return text


class Items(list["Node"]):
    at: Place


class Table(dict[Text, "Node"]):
    at: Place


Node = Text | Items | Table


def read_document(path: Path) -> Node:
    return _Reader(shown(path), read_text(path)).read()


def read_text(path: Path) -> str:
    name = shown(path)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise bad_input(f"cannot read {name}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise bad_input(f"{name} is over the limit of {MAX_BYTES >> 20} MiB")
    return _decode(data, name)


def _decode(data: bytes, name: str) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        at = Place(name, data.count(b"\n", 0, error.start) + 1)
        raise bad_input("this is not UTF-8 text", at, "Save the file as UTF-8.") from error
    return re.sub(r"\r\n?", "\n", text)


class _Reader:
    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.text = text
        self.nodes = 0

    def read(self) -> Node:
        try:
            root = yaml.compose(self.text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from error
        except yaml.reader.ReaderError as error:
            summary = f"the control character U+{ord(self.text[error.position]):04X} is not allowed"
            raise bad_input(summary, self._place(error.position), "Save the file as UTF-8 text.") from error
        except RecursionError:
            raise bad_input(f"{self.name} is nested deeper than the limit of {MAX_DEPTH} levels") from None
        if root is None:
            raise bad_input(f"{self.name} is empty", advice="`imgbuild init` writes a recipe to start from.")
        return self._convert(root, 0)

    def _place(self, start: int, end: int = 0) -> Place:
        first = self.text.rfind("\n", 0, start) + 1
        last = self.text.find("\n", start)
        last = len(self.text) if last < 0 else last
        line = self.text.count("\n", 0, start) + 1
        return Place(self.name, line, start - first + 1, min(end, last) - start, self.text[first:last])

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> Error:
        at = self._place(error.problem_mark.index if error.problem_mark else 0)
        problem = " ".join(filter(None, [error.context, error.problem]))
        if r"'\t'" in problem:
            return bad_input("YAML does not allow a tab here", at, "Indent with spaces.")
        if re.search(r"[\[{].*\$\{\{", at.source):
            advice = 'Inside [ ] and { }, quote a value that holds an expression: "${{ vars.name }}".'
        elif re.search("[\u2018\u2019\u201c\u201d]", at.source):
            advice = "This line has curly quotes, which YAML does not take for quotes. Use \" or '."
        elif "mapping values" in problem:
            advice = 'Check the indentation, and quote a value that holds ": ".'
        else:
            advice = ""
        return bad_input(f"this is not valid YAML: {problem}", at, advice)

    def _convert(self, node: yaml.Node, depth: int) -> Node:
        at = self._place(node.start_mark.index, node.end_mark.index)
        self.nodes += 1
        if self.nodes > MAX_NODES:
            raise bad_input(f"with aliases expanded, the file is over the limit of {MAX_NODES:,} values", at)
        if depth > MAX_DEPTH:
            raise bad_input(f"this is nested deeper than the limit of {MAX_DEPTH} levels", at)
        # YAML would drop the "!" of `run: ! grep ...` without a word.
        if not node.tag.startswith("tag:yaml.org,2002:") or self.text.startswith("! ", node.start_mark.index):
            raise bad_input('YAML takes this "!" for the start of a tag', at, 'Quote a value that starts with "!".')
        if isinstance(node, yaml.ScalarNode):
            return self._text(node, at)
        if isinstance(node, yaml.SequenceNode):
            items = Items(self._convert(item, depth + 1) for item in node.value)
            items.at = at
            return items
        return self._table(node, at, depth)

    def _text(self, node: yaml.ScalarNode, at: Place) -> Text:
        if re.search("[\0\ud800-\udfff]", node.value):
            raise bad_input("a value cannot hold a NUL or half of a surrogate pair", at)
        if not node.style and re.fullmatch("[\u2018\u201c].*[\u2019\u201d]", node.value):
            advice = "Use straight quotes. To keep the curly ones, put straight ones around them."
            raise bad_input("this value is in curly quotes, which would become part of it", at, advice)
        return Text(node.value, at)

    def _table(self, node: yaml.Node, at: Place, depth: int) -> Table:
        table = Table()
        table.at = at
        merged: list[Node] = []
        after_text = False
        for key_node, value_node in node.value:
            if after_text and not re.match(r"\s*:", self.text[key_node.end_mark.index :][:80]):
                at = self._place(key_node.start_mark.index, key_node.end_mark.index)
                raise bad_input(
                    "YAML takes this for a key of its own", at, "Inside { }, quote a value that holds a comma."
                )
            after_text = bool(
                getattr(node, "flow_style", False) and value_node.value and isinstance(value_node, yaml.ScalarNode)
            )
            key, value = self._convert(key_node, depth + 1), self._convert(value_node, depth + 1)
            if not isinstance(key, Text):
                raise bad_input("a key must be text", key.at, 'Quote a value that starts with "{".')
            if key_node.tag == "tag:yaml.org,2002:merge":
                merged += value if isinstance(value, Items) else [value]
            elif key in table:
                first = next(other for other in table if other == key)
                raise bad_input(f'"{key}" is set twice, on lines {first.at.line} and {key.at.line}', key.at)
            else:
                table[key] = value
        for defaults in merged:
            if not isinstance(defaults, Table):
                raise bad_input('"<<" takes a mapping, or a list of mappings', defaults.at)
            for key, value in defaults.items():
                table.setdefault(key, value)
        return table
