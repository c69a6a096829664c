"""Progress reporting. These base classes are silent; the command line's subclasses print."""

import contextlib
from collections.abc import Iterator


class Task:
    def detail(self, text: str) -> None:
        """Name the part of the task that begins now."""

    def output(self, line: str) -> None:
        """Pass on a line that a program printed."""

    def advance(self, size: int) -> None:
        """Count bytes done."""


class Progress:
    """Receives messages and progress. Subclass it to show them."""

    def note(self, text: str) -> None:
        """Say something that the user should know."""

    def warn(self, text: str) -> None:
        """Say something that the user may have to act on."""

    @contextlib.contextmanager
    def task(self, title: str, total: int | None = None) -> Iterator[Task]:
        """Wrap one long step. `total` is its size in bytes, if known."""
        yield Task()


class Within(Progress):
    """Counts the bytes of all tasks towards one that is running already."""

    def __init__(self, task: Task) -> None:
        self._task = task

    @contextlib.contextmanager
    def task(self, title: str, total: int | None = None) -> Iterator[Task]:
        yield self._task


SILENT = Progress()
