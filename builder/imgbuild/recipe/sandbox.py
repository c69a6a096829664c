"""Evaluates one expression in Jinja's sandbox, with limits on the size of the result."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jinja2
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from imgbuild import shell
from imgbuild.errors import Error, Place, bad_input, suggest
from imgbuild.recipe.words import MAX_TEXT, Names, Word, as_text

MAX_WIDTH = 10_000
# Filters and methods whose output grows with a numeric argument.
PADDING = ("batch", "center", "expandtabs", "format", "indent", "ljust", "rjust", "round", "slice", "to_bytes", "zfill")
MULTIPLYING = ("join", "replace")


def evaluate(expression: str, names: Mapping[str, Any], at: Place) -> Any:
    try:
        return _plain(_compile(expression, undefined_to_none=False)(**names))
    except Error:
        raise
    except jinja2.UndefinedError as error:
        summary, _, advice = str(error).partition("\n")
        if bare := re.fullmatch(r"'(\w+)' is undefined", summary):
            summary, advice = f'"{bare[1]}" is not defined', f"Quote text. The names here are {', '.join(names)}."
        raise bad_input(summary, at, advice) from error
    except Exception as error:  # Filters and methods raise whatever they like.
        raise bad_input(f'cannot evaluate "{expression[:200]}": {error}', at) from error


def _check_size(name: str, values: list[Any]) -> None:
    widths = [value for value in values if isinstance(value, int)]
    if name == "format":
        widths += (int(digits[:9]) for text in values[:1] for digits in re.findall(r"[%:][^\w%}]*(\d+)", str(text)))
    if name in PADDING and any(abs(width) > MAX_WIDTH for width in widths):
        raise ValueError(f"{name} is asked for more than the limit of {MAX_WIDTH:,}")
    sizes = sorted(len(value) for value in values if isinstance(value, str | list | tuple))
    if name in MULTIPLYING and len(sizes) > 1 and sizes[-1] * sizes[-2] > 100 * MAX_TEXT:
        raise ValueError(f"{name} could make more than the limit of {MAX_TEXT:,} characters")


def _limited(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def limited(*arguments: Any, **options: Any) -> Any:
        _check_size(name, [*arguments, *options.values()])
        return function(*arguments, **options)

    return limited


def _required(value: Any, name: str) -> Any:
    if not as_text(_plain(value), None):
        raise jinja2.UndefinedError(
            f"the var {name} must be set\nPass --set {name}=VALUE, or give it a value under vars."
        )
    return value


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(undefined=jinja2.StrictUndefined)
        self.globals.clear()
        self.filters["quote"] = lambda value: shell.quote(as_text(_plain(value), None))
        self.filters["required"] = _required
        for name in self.filters.keys() & {*PADDING, *MULTIPLYING}:
            self.filters[name] = _limited(name, self.filters[name])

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

    def call(self, context: Context, method: Any, /, *arguments: Any, **options: Any) -> Any:
        owner = getattr(getattr(method, "__wrapped__", method), "__self__", None)
        _check_size(getattr(method, "__name__", ""), [owner, *arguments, *options.values()])
        return super().call(context, method, *arguments, **options)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            if isinstance(left, str):
                _check_size("format", [left, *(right if isinstance(right, tuple) else ())])
            return left % right
        if operator == "**" or not all(isinstance(side, int | float) for side in (left, right)):
            raise TypeError('"*" takes numbers (`| int` makes one of text), and there is no "**"')
        return left * right


_compile = functools.cache(_Sandbox().compile_expression)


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
