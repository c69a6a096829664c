"""`${{ }}` expressions, each evaluated alone in Jinja's sandbox. All other text passes untouched."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jinja2
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from imgbuild import shell
from imgbuild.errors import Error, Place, bad_input, suggest
from imgbuild.recipe.document import Items, Node, Text

TRUTH = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
MAX_TEXT = 1 << 20
_OPENING = re.compile(r"\$?\$\{\{")
_TOKEN = re.compile(r""" "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | [{}] """, re.VERBOSE | re.DOTALL)


class Word(str):
    """Text in an expression. `false`, `no`, `off` and `0` count as false, as their writer expects."""

    def __bool__(self) -> bool:
        return TRUTH.get(self.lower(), len(self) > 0)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, bool):
            return TRUTH.get(self.lower()) is other
        if isinstance(other, float):
            raise TypeError(f'"{self}" is text, so quote the number that it is compared with')
        return str.__eq__(self, str(other) if isinstance(other, int) else other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    def _unordered(self, other: object) -> bool:
        raise TypeError(f'"{self}" is text, in which "10" comes before "9"; compare it after `| int` or `| float`')

    __lt__ = __le__ = __gt__ = __ge__ = _unordered
    __hash__ = str.__hash__


class Names(Mapping[str, Any]):
    """`vars`, `matrix` or `params`. Values are worked out on first use, so they may refer to each other."""

    def __init__(self, label: str, keys: Mapping[Any, Any], compute: Callable[[str], Any]) -> None:
        self.label = label
        self._keys = keys
        self._compute = functools.cache(compute)

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        return self._compute(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def getattr(self, obj: Any, attribute: str) -> Any:
        # A variable may be called `items` or `values`.
        if isinstance(obj, Names) or (isinstance(obj, Mapping) and attribute in obj):
            return self.getitem(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if not isinstance(obj, Names):
            return super().getitem(obj, argument)
        if argument in obj:
            return obj[argument]
        hyphened = [f'Write {obj.label}["{name}"].' for name in obj if name.startswith(f"{argument}-")]
        advice = hyphened[0] if hyphened else suggest(str(argument), obj)
        return self.undefined(f"{obj.label}.{argument} is not defined\n{advice}")

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" or not all(isinstance(side, int | float) for side in (left, right)):
            raise TypeError('"*" takes numbers (`| int` makes one of text), and there is no "**"')
        return left * right


@functools.cache
def _compile(expression: str) -> Callable[..., Any]:
    sandbox = _Sandbox(undefined=jinja2.StrictUndefined)
    sandbox.globals.clear()
    sandbox.filters["quote"] = lambda value: shell.quote(as_text(_plain(value), None))
    return sandbox.compile_expression(expression, undefined_to_none=False)


@dataclass(frozen=True)
class Scope:
    """The names that expressions can see."""

    names: Mapping[str, Any]

    def value(self, node: Node) -> Any:
        """Expand a node. Text that is one whole expression keeps that expression's type."""
        if isinstance(node, Items):
            return [self.value(item) for item in node]
        if not isinstance(node, Text):
            return {str(key): self.value(item) for key, item in node.items()}
        parts = list(self._parts(node))
        whole = parts[0] if len(parts) == 1 else "".join(as_text(part, node.at) for part in parts)
        if isinstance(whole, str) and len(whole) > MAX_TEXT:
            raise bad_input(f"this expands past the limit of {MAX_TEXT:,} characters", node.at)
        return Word(whole) if isinstance(whole, str) else whole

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
        try:
            return _plain(_compile(expression.strip())(**self.names))
        except Error:
            raise
        except jinja2.UndefinedError as error:
            summary, _, advice = str(error).partition("\n")
            if bare := re.fullmatch(r"'(\w+)' is undefined", summary):
                known = ", ".join(self.names)
                summary, advice = f'"{bare[1]}" is not defined', f"Quote text. The names here are {known}."
            raise bad_input(summary, at, advice) from error
        except Exception as error:  # Filters and methods raise whatever they like.
            raise bad_input(f'cannot evaluate "{expression.strip()}": {error}', at) from error


def _closing(text: Text, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if depth == 0 and text.startswith("}}", token.start()):
            return token.start()
        depth += {"{": 1, "}": -1}.get(token[0], 0)
    raise bad_input('"${{" is never closed', text.at, 'End it with "}}", or write "$${{" for the text itself.')


def _plain(value: Any) -> Any:
    """Let only text, numbers, lists and mappings out of an expression."""
    if isinstance(value, jinja2.Undefined):
        value._fail_with_undefined_error()
    if isinstance(value, str):
        return Word(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [_plain(item) for item in value]
    raise TypeError("the result is not text, a number or a list")


def as_text(value: Any, at: Place | None) -> str:
    if isinstance(value, list):
        return " ".join(as_text(item, at) for item in value)
    if isinstance(value, dict):
        raise bad_input("this is a mapping, where text is needed", at)
    if isinstance(value, bool):
        return "true" if value else "false"
    return "" if value is None else str(value)
