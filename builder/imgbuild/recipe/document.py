"""Reads YAML into strings, lists and mappings that keep their position in the file, as `at`.

No scalar is ever interpreted here: `4.10`, `no` and `007` stay as they were typed.
"""

import bisect
import codecs
import contextlib
import itertools
import re
import unicodedata
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Self

import yaml

from imgbuild.errors import Error, Place, Problems, bad_input, shown

MAX_BYTES = 1 << 20
MAX_DEPTH = 50
MAX_NODES = 100_000
INVISIBLE = re.compile("[\u00a0\u2007\u202f\u200b\u3000\ufeff]")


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


def read_document(path: Path, generated: Sequence[Text] = ()) -> tuple[Node, Problems]:
    """Return the root node and any non-fatal errors, which the caller reports along with its own.

    `generated` lines are read in place of the file, and each has the place that it was made from.
    """
    text = "".join(f"{line}\n" for line in generated) or read_text(path)
    reader = _Reader(shown(path), text, [line.at for line in generated])
    return reader.read(), reader.problems


def drop_faulty(node: Node, faults: Container[Place | None]) -> bool:
    """Remove the keys at `faults`, and the steps and checks that have a fault. Return whether `node` is faulty."""
    if isinstance(node, Items):
        return node.at in faults or any([drop_faulty(item, faults) for item in node])  # noqa: C419  All are visited.
    if isinstance(node, Text):
        return node.at in faults
    faulty = node.at in faults
    for key, value in list(node.items()):
        if key.at in faults:
            faulty = True
            del node[key]
        elif key in ("steps", "checks") and isinstance(value, Items):
            value[:] = [item for item in value if not drop_faulty(item, faults)]
        else:
            faulty |= drop_faulty(value, faults)
    return faulty


def read_text(path: Path, limit: int = MAX_BYTES, *, any_bytes: bool = False) -> str:
    """Read a small file of the user's, and normalise its line endings.

    With `any_bytes`, for one that is only searched, what cannot be decoded is replaced.
    """
    name = shown(path)
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise bad_input(f"cannot read {name}: {error.strerror}") from error
    if len(data) > limit:
        raise bad_input(f"{name} is over the limit of {limit >> 20} MiB")
    try:
        text = data.decode(encoding_of(data), "replace" if any_bytes else "strict")
    except UnicodeDecodeError as error:
        at = Place(name, data.count(b"\n", 0, error.start) + 1)
        raise bad_input("this is not UTF-8 text", at, "Save the file as UTF-8.") from error
    return re.sub(r"\r\n?", "\n", text)


def encoding_of(head: bytes) -> str:
    """That of a byte-order mark; or of a `coding:` comment in the first two lines, as for Python and pip; or UTF-8."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    named = re.match(rb"(?:.*\n)??#.*?coding[:=][ \t]*([-\w.]+)", head[:1024])
    with contextlib.suppress(LookupError, UnicodeError):
        if named and b"#".decode(named[1].decode()) == "#":
            return named[1].decode()
    return "utf-8-sig"


def _invisible_advice(character: str, line: int) -> str:
    return f"Line {line} has a {unicodedata.name(character)}, as text from web pages does. Type a plain space there."


class _Reader:
    def __init__(self, name: str, text: str, places: Sequence[Place]) -> None:
        self.name = name
        self.places = places
        self.text = text
        self.node_count = 0
        self.lines = text.split("\n")
        self.line_starts = [0, *itertools.accumulate(len(line) + 1 for line in self.lines[:-1])]
        self.problems = Problems()

    def read(self) -> Node:
        try:
            root = self._compose()
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from error
        except yaml.reader.ReaderError as error:
            summary = f"the control character U+{ord(self.text[error.position]):04X} is not allowed"
            raise bad_input(summary, self._place(error.position), "Save the file as UTF-8 text.") from error
        except RecursionError:
            raise bad_input(f"{self.name} is nested deeper than the limit of {MAX_DEPTH} levels") from None
        if root is None:
            advice = "" if "environment" in self.name else "`imgbuild init` writes a recipe to start from."
            raise bad_input(f"{self.name} is empty", advice=advice)
        return self._convert(root, 0)

    def _compose(self) -> yaml.Node | None:
        # libyaml is ten times as quick. But its offsets count bytes, not characters, and its errors are vaguer.
        if yaml.__with_libyaml__ and self.text.isascii() and "\t" not in self.text:
            with contextlib.suppress(yaml.YAMLError):
                depth = 0
                for event in yaml.parse(self.text, yaml.CSafeLoader):
                    if isinstance(event, yaml.CollectionStartEvent):
                        depth += 1
                    elif isinstance(event, yaml.CollectionEndEvent):
                        depth -= 1
                    if depth > 2 * MAX_DEPTH:
                        raise RecursionError  # libyaml would overflow the C stack.
                return yaml.compose(self.text, yaml.CSafeLoader)
        return yaml.compose(self.text, yaml.SafeLoader)

    def _place(self, start: int, end: int = 0) -> Place:
        line = bisect.bisect(self.line_starts, start)
        if self.places:
            return self.places[min(line, len(self.places)) - 1]
        first, source = self.line_starts[line - 1], self.lines[line - 1]
        comment = "" if source[: start - first].strip(" -") else self._comment_above(line)
        return Place(self.name, line, start - first + 1, min(end, first + len(source)) - start, source, comment)

    def _comment_above(self, line: int) -> str:
        # A comment that is indented further is part of the text above. One that starts with "- " is a disabled step.
        indent = len(self.lines[line - 1]) - len(self.lines[line - 1].lstrip(" "))
        above = (re.fullmatch(rf" {{0,{indent}}}# ?(?!- )(?! - )(.*)", self.lines[n]) for n in range(line - 2, -1, -1))
        return "\n".join(reversed([match[1] for match in itertools.takewhile(bool, above) if match]))

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> Error:
        at = self._place(error.problem_mark.index if error.problem_mark else 0)
        problem = " ".join(filter(None, [error.context, error.problem]))
        if r"'\t'" in problem:
            return bad_input("YAML does not allow a tab here", at, "Indent with spaces.")
        if at.source.lstrip().startswith("```"):
            advice = "Remove the ``` lines: they belong to the page that this was copied from."
        elif odd := INVISIBLE.search(self.text):
            advice = _invisible_advice(odd[0], self._place(odd.start()).line)
        elif re.search(r"[\[{].*\$\{\{", at.source):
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
        self.node_count += 1
        if self.node_count > MAX_NODES:
            raise bad_input(f"with aliases expanded, the file is over the limit of {MAX_NODES:,} values", at)
        if depth > MAX_DEPTH:
            raise bad_input(f"this is nested deeper than the limit of {MAX_DEPTH} levels", at)
        # YAML would silently drop the "!" of `run: ! grep ...`.
        if not node.tag.startswith("tag:yaml.org,2002:") or self.text.startswith("! ", node.start_mark.index):
            raise bad_input('YAML takes this "!" for the start of a tag', at, 'Quote a value that starts with "!".')
        if isinstance(node, yaml.ScalarNode):
            return self._text(node, at)
        if isinstance(node, yaml.SequenceNode):
            items = Items(self._convert(item, depth + 1) for item in node.value)
            items.at = at
            return items
        assert isinstance(node, yaml.MappingNode)
        return self._table(node, at, depth)

    def _text(self, node: yaml.ScalarNode, at: Place) -> Text:
        if re.search("[\0\ud800-\udfff]", node.value):
            raise bad_input("a value cannot hold a NUL or half of a surrogate pair", at)
        if not node.style and re.fullmatch("[\u2018\u201c].*[\u2019\u201d]", node.value):
            advice = "Use straight quotes. To keep the curly ones, put straight ones around them."
            self.problems.add(bad_input("this value is in curly quotes, which would become part of it", at, advice))
        return Text(node.value, at)

    def _table(self, node: yaml.MappingNode, at: Place, depth: int) -> Table:
        table = Table()
        table.at = at
        merged: list[Node] = []
        after_flow_scalar = False
        for key_node, value_node in node.value:
            # YAML reads {run: echo a, b} as two keys, the second of which has no ":".
            key_end = key_node.end_mark.index
            if after_flow_scalar and not re.match(r"\s*:", self.text[key_end : key_end + 80]):
                at = self._place(key_node.start_mark.index, key_end)
                advice = "Inside { }, quote a value that holds a comma."
                raise bad_input("YAML takes this for a key of its own", at, advice)
            after_flow_scalar = bool(node.flow_style and value_node.value and isinstance(value_node, yaml.ScalarNode))
            key, value = self._convert(key_node, depth + 1), self._convert(value_node, depth + 1)
            if not isinstance(key, Text):
                raise bad_input("a key must be text", key.at, 'Quote a value that starts with "{".')
            if (odd := INVISIBLE.search(key)) and not key_node.style:
                raise bad_input("this key holds an invisible character", key.at, _invisible_advice(odd[0], key.at.line))
            if key_node.tag == "tag:yaml.org,2002:merge":
                merged += value if isinstance(value, Items) else [value]
            elif key in table:
                first = next(other.at.line for other in table if other == key)
                self.problems.add(bad_input(f'"{key}" is set twice, on lines {first} and {key.at.line}', key.at))
            else:
                table[key] = value
        for defaults in merged:
            if not isinstance(defaults, Table):
                raise bad_input('"<<" takes a mapping, or a list of mappings', defaults.at)
            for key, value in defaults.items():
                table.setdefault(key, value)
        return table
