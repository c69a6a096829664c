"""Progress on stderr: live on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from imgbuild.errors import hidden
from imgbuild.progress import Progress, Task
from imgbuild.system import threads

if TYPE_CHECKING:
    import rich.console

HEARTBEAT_SECONDS = 15
REFRESH_SECONDS = 0.25


def size(count: float) -> str:
    """Format a number of bytes."""
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.0f} {unit}"
        count /= 1000
    return f"{count:.2f} GB"


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else f"{seconds // 60:.0f} min {int(seconds % 60)} s"


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Align rows in columns. A short row's last cell spans the remaining columns."""
    count = len(rows[0])
    widths = [max(len(row[n]) for row in rows if len(row) == count or n < len(row) - 1) for n in range(count)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip()


def printable(text: str) -> str:
    """Blank out control characters, so that text from an image cannot send escape sequences."""
    return "".join(character if character.isprintable() else " " for character in text)


@dataclass(eq=False)
class _Status(Task):
    """The state of one running task."""

    display: Lines
    title: str
    total: int | None
    started: float = field(default_factory=time.monotonic)
    done: int = 0
    part: str = ""
    line: str = ""

    def detail(self, text: str) -> None:
        self.part, self.line = text, ""
        self.display.detail(text)

    def output(self, line: str) -> None:
        self.line = "".join(filter(str.isprintable, line.rpartition("\r")[2])).strip() or self.line

    def advance(self, count: int) -> None:
        self.done += count

    def __str__(self) -> str:
        parts = [duration(time.monotonic() - self.started)]
        if self.done:
            parts.append(f"{size(self.done)} of {size(self.total)}" if self.total else size(self.done))
        return "  ".join(filter(None, [*parts, self.line[:100]]))


class Lines(Progress):
    """Plain lines, with a heartbeat during long tasks."""

    def note(self, text: str) -> None:
        print(f"{hidden(text)}\n", end="", file=sys.stderr, flush=True)  # One write, so that threads do not interleave.

    def warn(self, text: str) -> None:
        self.note(f"warning: {text}")

    def detail(self, text: str) -> None:
        self.note(f"  {text if len(text) <= 110 else f'{text[:107]}...'}")

    @contextlib.contextmanager
    def task(self, title: str, total: int | None = None) -> Iterator[Task]:
        status = _Status(self, title, total)
        with self.watching(status):
            yield status
        self.note(f"{title}: done in {duration(time.monotonic() - status.started)}")

    @contextlib.contextmanager
    def watching(self, status: _Status) -> Iterator[None]:
        self.note(f"{status.title} ...")
        ended = threading.Event()

        def heartbeat() -> None:
            while not ended.wait(HEARTBEAT_SECONDS):
                self.note(f"  running for {status}")

        threads.start(heartbeat)
        try:
            yield
        finally:
            ended.set()


class Terminal(Lines):
    """A live spinner for each running task."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner

        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._running: list[_Status] = []
        self._lock, self._refreshing = threading.Lock(), False
        self._spinner = Spinner("dots", style="cyan")
        self._live = Live(
            console=self._console, get_renderable=self._draw, transient=True, redirect_stdout=False, auto_refresh=False
        )

    def _draw(self) -> rich.console.RenderableType:
        from rich.console import Group
        from rich.text import Text

        rows = []
        for status in list(self._running):
            frame = self._spinner.render(time.monotonic())
            assert isinstance(frame, Text)
            rows.append(Text.assemble(frame, f" {status.title}  ", (status.part, "cyan")))
            rows.append(Text(f"  {status}", style="dim"))
        for row in rows:
            row.no_wrap, row.overflow = True, "ellipsis"
        return Group(*rows)

    def note(self, text: str) -> None:
        if text.startswith(("  running ", "  cached ")):
            self._console.print(hidden(text), no_wrap=True, overflow="ellipsis")
        else:
            self._console.print(hidden(text), soft_wrap=True, style="yellow" if text.startswith("warning:") else None)

    def detail(self, text: str) -> None:
        self._live.refresh()  # Show even a step that ends before the next refresh.

    @contextlib.contextmanager
    def watching(self, status: _Status) -> Iterator[None]:
        with self._lock:
            self._running.append(status)
            self._live.start(refresh=True)
            self._refreshing = self._refreshing or threads.start(self._refresh) is not None
        try:
            yield
        finally:
            with self._lock:
                self._running.remove(status)
                if not self._running:
                    self._live.stop()

    def _refresh(self) -> None:
        """rich would start such a thread itself, and fail on a machine that allows none."""
        while True:
            time.sleep(REFRESH_SECONDS)
            with self._lock:
                if self._running:
                    self._live.refresh()


def display() -> Progress:
    return Terminal() if sys.stderr.isatty() else Lines()
