"""The values that expressions work with."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from imgbuild.errors import Place, bad_input

BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
MAX_TEXT = 1 << 20


class Word(str):
    """A string in an expression. Unlike a `str`, it is false if it reads `false`, `no`, `off` or `0`."""

    def __bool__(self) -> bool:
        return BOOLEANS.get(self.lower(), len(self) > 0)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, bool):
            return BOOLEANS.get(self.lower()) is other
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
    """`vars`, `matrix` or `params`. Values are computed on first use, so they may refer to each other."""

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


def as_text(value: Any, at: Place | None) -> str:
    if isinstance(value, list):
        return " ".join(as_text(item, at) for item in value)
    if isinstance(value, dict):
        raise bad_input("this is a mapping, where text is needed", at)
    if isinstance(value, bool):
        return "true" if value else "false"
    return "" if value is None else str(value)
