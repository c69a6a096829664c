"""`${{ }}` expressions, evaluated one by one. The text around them is left as it is."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from imgbuild.errors import Place, bad_input
from imgbuild.recipe.document import Items, Node, Text
from imgbuild.recipe.words import MAX_TEXT, Word, as_text

_ONE_NAME = re.compile(r"\s*(vars|params|matrix)\.([A-Za-z_]\w*)\s*")
_OPENING = re.compile(r"\$?\$\{\{")
_TOKEN = re.compile(r""" "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | [{}] """, re.VERBOSE | re.DOTALL)


@dataclass(frozen=True)
class Scope:
    """The names that expressions can see."""

    names: Mapping[str, Any]

    def value(self, node: Node) -> Any:
        """Expand a node. Text that is one whole expression keeps that expression's type."""
        if isinstance(node, Text):
            parts = _within_limit(self._parts(node), node)
            whole = parts[0] if len(parts) == 1 else "".join(as_text(part, node.at) for part in parts)
            return Word(whole) if isinstance(whole, str) else whole
        values = _within_limit(map(self.value, node if isinstance(node, Items) else node.values()), node)
        return values if isinstance(node, Items) else dict(zip(map(str, node), values, strict=True))

    def text(self, node: Text) -> str:
        return as_text(self.value(node), node.at)

    def holds(self, condition: Text | None) -> bool:
        """Evaluate a `when`, written with or without `${{ }}`."""
        if condition is None:
            return True
        if "${{" not in condition:
            return bool(self._evaluate(condition, condition.at))
        parts = list(self._parts(Text(condition.strip(), condition.at)))
        if len(parts) > 1:
            advice = 'Write it without ${{ }}, as in: when: matrix.gl == "glvnd"'
            raise bad_input("a condition is one expression, with no text around it", condition.at, advice)
        return bool(parts[0])

    def _parts(self, text: Text) -> Iterator[Any]:
        position = 0
        while opening := _OPENING.search(text, position):
            if opening.start() > position:
                yield text[position : opening.start()]
            if opening[0] == "$${{":
                yield "${{"
                position = opening.end()
            else:
                end = _closing(text, opening.end())
                yield self._evaluate(text[opening.end() : end], text.at)
                position = end + 2
        if position < len(text):
            yield text[position:]

    def _evaluate(self, expression: str, at: Place) -> Any:
        # Most expressions are one name, for which Jinja need not even be imported.
        if (simple := _ONE_NAME.fullmatch(expression)) and simple[2] in (names := self.names.get(simple[1], ())):
            return names[simple[2]]
        from imgbuild.recipe.sandbox import evaluate

        return evaluate(expression.strip(), self.names, at)


def _closing(text: Text, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if depth == 0 and text.startswith("}}", token.start()):
            return token.start()
        depth += {"{": 1, "}": -1}.get(token[0], 0)
    raise bad_input('"${{" is never closed', text.at, 'End it with "}}", or write "$${{" for the text itself.')


def _within_limit(values: Iterable[Any], node: Node) -> list[Any]:
    kept, size = [], 0
    for value in values:
        kept.append(value)
        if (size := size + _size(value)) > MAX_TEXT:
            raise bad_input(f"this expands past the limit of {MAX_TEXT:,} characters", node.at)
    return kept


def _size(value: Any) -> int:
    if isinstance(value, list | dict):
        return 1 + sum(map(_size, value.values() if isinstance(value, dict) else value))
    return 1 + len(value) if isinstance(value, str) else 1
