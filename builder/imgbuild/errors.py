"""The one error type: what went wrong, where, and what to do about it."""

import contextlib
import copy
import difflib
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TypeVar

FAILED = 1
USAGE = 2
MAX_PROBLEMS = 50
MAX_EXCERPT = 200

T = TypeVar("T")

# In a URL: the user and password, and the query, which is the secret of a signed URL.
_URL_SECRETS = re.compile(r"(?<=://)[^/\s'\"]+(?=@(?!sha256:))|(?<=\?)[\w.%-]+=[^\s'\",}]*")
_masks: list[tuple[str, str]] = []


def hide(password: str, followed_by: str = "") -> None:
    """Keep a password out of every later message and log."""
    masks = {*_masks, (password + followed_by, "*" * len(password) + followed_by)}
    _masks[:] = sorted(masks, key=lambda pair: -len(pair[0]))


def hidden(text: str) -> str:
    """Mask the credentials in a text. It keeps its length, so that a column still points to the same place."""
    for password, mask in _masks:
        text = text.replace(password, mask)
    return _URL_SECRETS.sub(lambda secret: "*" * len(secret[0]), text) if "://" in text else text


@dataclass(frozen=True)
class Place:
    """A position in a recipe or block. Lines and columns count from 1."""

    file: str
    line: int = 1
    column: int = 1
    width: int = 1
    source: str = ""
    comment: str = ""  # The YAML comment directly above it.

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    def excerpt(self) -> list[str]:
        """Return the source line and a line of carets under it. A long line is cut around the column."""
        if not self.source.strip():
            return []
        number = str(self.line)
        start = max(self.column - 1 - MAX_EXCERPT // 2, 0) if len(self.source) > MAX_EXCERPT else 0
        source = hidden(self.source)[start : start + MAX_EXCERPT]
        pointer = (" " * (self.column - 1 - start) + "^" * max(self.width, 1))[:MAX_EXCERPT]
        return [f"  {number} | {source.expandtabs(1)}", f"  {' ' * len(number)} | {pointer}"]


@dataclass(eq=False, repr=False)
class Error(Exception):
    """A failure to show to the user, without a traceback. `status` is the exit status."""

    summary: str
    _: KW_ONLY
    at: Place | None = None
    details: str = ""
    advice: str = ""
    status: int = FAILED

    def __post_init__(self) -> None:
        super().__init__(self.summary)
        self.parts: list[Error] = []  # If several errors are reported as one: all of them.

    def __str__(self) -> str:
        if self.parts:
            return "\n\n".join(map(str, self.parts))
        head = [f"{self.at}: {self.summary}", *self.at.excerpt()] if self.at else [self.summary]
        return hidden("\n".join(part for part in (*head, self.details, self.advice) if part))


class Damaged(Error):
    """A layer or a download is not what its digest says."""


class Stale(Error):
    """A download has gone on from an earlier run's file, and the result is damaged. That file has been removed."""


def afresh_if_stale(use: Callable[[], T]) -> T:
    """Call `use`, which reads a download, and call it again if what an earlier run had left was damaged."""
    with contextlib.suppress(Stale):
        return use()
    return use()


def shown(path: Path) -> str:
    """A path as messages print it: relative, when it lies under the current directory."""
    return os.path.relpath(path) if path.absolute().is_relative_to(Path.cwd()) else str(path)


def bad_input(summary: str, at: Place | None = None, advice: str = "") -> Error:
    """An error in a recipe or on the command line."""
    return Error(summary, at=at, advice=advice, status=USAGE)


class Problems:
    """The errors in a recipe, collected so that one run reports them all."""

    def __init__(self) -> None:
        self.errors: list[Error] = []

    def add(self, error: Error) -> None:
        for single in error.parts or [error]:
            if len(self.errors) < MAX_PROBLEMS and all(str(single) != str(known) for known in self.errors):
                self.errors.append(single)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Collect an Error that the block raises, and continue after the block."""
        try:
            yield
        except Error as error:
            self.add(error)

    def report(self) -> None:
        """Raise them as one, in the order of their lines."""
        ordered = sorted(self.errors, key=lambda error: (error.at.file, error.at.line) if error.at else ("", 0))
        if ordered:
            first = copy.copy(ordered[0])
            first.parts = ordered
            raise first


def check_choice(what: str, name: str, known: Collection[str]) -> None:
    """Raise a usage error, with a suggestion, unless `name` is known."""
    if name not in known:
        raise bad_input(f'unknown {what} "{name}"', advice=suggest(name, known, "Choices"))


def suggest(word: str, known: Iterable[str], label: str = "Known") -> str:
    """Advice for a misspelt name: the nearest known one, or else a list of them."""
    names = sorted(set(known))
    if close := difflib.get_close_matches(word, names, n=1):
        return f'Did you mean "{close[0]}"?'
    if not names:
        return ""
    return f"{label}: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."
