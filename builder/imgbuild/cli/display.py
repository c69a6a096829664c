"""Progress on stderr: live on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from imgbuild.progress import Progress, Task

if TYPE_CHECKING:
    import rich.console

HEARTBEAT_SECONDS = 15


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.0f} {unit}"
        count /= 1000
    return f"{count:.2f} GB"


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else f"{seconds // 60:.0f} min {int(seconds % 60)} s"


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """A short row's last cell runs across the columns that are left."""
    count = len(rows[0])
    widths = [max(len(row[n]) for row in rows if len(row) == count or n < len(row) - 1) for n in range(count)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip()


def printable(text: str) -> str:
    """Text from an image, which must not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


class _Status(Task):
    """What is known of one running task."""

    def __init__(self, display: Lines, title: str, total: int | None) -> None:
        self.display = display
        self.title = title
        self.total = total
        self.started = time.monotonic()
        self.done = 0
        self.part = ""
        self.line = ""

    def detail(self, text: str) -> None:
        self.part, self.line = text, ""
        self.display.detail(text)

    def output(self, line: str) -> None:
        self.line = "".join(filter(str.isprintable, line.rpartition("\r")[2])).strip() or self.line

    def advance(self, count: int) -> None:
        self.done += count

    def __str__(self) -> str:
        amount = size(self.done) + (f" of {size(self.total)}" if self.total else "") if self.done else ""
        return "  ".join(filter(None, [duration(time.monotonic() - self.started), amount, self.line[:100]]))


class Lines(Progress):
    def say(self, text: str) -> None:
        print(f"{text}\n", end="", file=sys.stderr, flush=True)  # In one piece, as threads may be saying more.

    def note(self, text: str) -> None:
        self.say(text)

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def detail(self, text: str) -> None:
        self.say(f"  {text if len(text) <= 110 else f'{text[:107]}...'}")

    @contextlib.contextmanager
    def task(self, title: str, total: int | None = None) -> Iterator[Task]:
        status = _Status(self, title, total)
        with self.watching(status):
            yield status
        self.say(f"{title}: done in {duration(time.monotonic() - status.started)}")

    @contextlib.contextmanager
    def watching(self, status: _Status) -> Iterator[None]:
        self.say(f"{status.title} ...")
        ended = threading.Event()

        def heartbeat() -> None:
            while not ended.wait(HEARTBEAT_SECONDS):
                self.say(f"  running for {status}")

        threading.Thread(target=heartbeat, daemon=True).start()
        try:
            yield
        finally:
            ended.set()


class Terminal(Lines):
    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner

        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._running: list[_Status] = []
        self._lock = threading.Lock()
        self._spinner = Spinner("dots", style="cyan")
        self._live = Live(console=self._console, get_renderable=self._draw, transient=True, redirect_stdout=False)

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

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True, style="yellow" if text.startswith("warning:") else None)

    def detail(self, text: str) -> None:
        self._live.refresh()  # However short the step is.

    @contextlib.contextmanager
    def watching(self, status: _Status) -> Iterator[None]:
        with self._lock:
            self._running.append(status)
            self._live.start()
        try:
            yield
        finally:
            with self._lock:
                self._running.remove(status)
                if not self._running:
                    self._live.stop()


def display() -> Progress:
    return Terminal() if sys.stderr.isatty() else Lines()
