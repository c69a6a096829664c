"""The one error type: what went wrong, where, and what to do about it."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

FAILED = 1
USAGE = 2


@dataclass(frozen=True)
class Place:
    """A spot in a recipe or block. Lines and columns count from 1."""

    file: str
    line: int = 1
    column: int = 1
    width: int = 1
    source: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    def excerpt(self) -> list[str]:
        if not self.source.strip():
            return []
        number = str(self.line)
        pointer = " " * (self.column - 1) + "^" * max(self.width, 1)
        return [f"  {number} | {self.source.expandtabs(1)}", f"  {' ' * len(number)} | {pointer}"]


class Error(Exception):
    """A failure that is the user's to read. `status` is the exit status that it stands for."""

    def __init__(
        self,
        summary: str,
        *,
        at: Place | None = None,
        details: str = "",
        advice: str = "",
        status: int = FAILED,
    ) -> None:
        super().__init__(summary)
        self.summary = summary
        self.at = at
        self.details = details
        self.advice = advice
        self.status = status

    def __str__(self) -> str:
        head = [f"{self.at}: {self.summary}", *self.at.excerpt()] if self.at else [self.summary]
        return "\n".join(part for part in (*head, self.details, self.advice) if part)


def bad_input(summary: str, at: Place | None = None, advice: str = "") -> Error:
    """An error in a recipe or on the command line."""
    return Error(summary, at=at, advice=advice, status=USAGE)


def together(errors: Sequence[Error]) -> Error:
    """One error that reports several."""
    first, *others = errors
    if others:
        first.advice = "\n\n".join([first.advice, *map(str, others)]).removeprefix("\n" * (not first.advice))
    return first


def suggest(word: str, known: Iterable[str], label: str = "Known") -> str:
    """Advice for a misspelt name: the nearest known one, or else a list of them."""
    names = sorted(set(known))
    if close := difflib.get_close_matches(word, names, n=1):
        return f'Did you mean "{close[0]}"?'
    if not names:
        return ""
    return f"{label}: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."
