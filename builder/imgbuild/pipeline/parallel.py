"""Building variants in parallel threads."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TypeVar

from imgbuild.progress import Progress, Task
from imgbuild.system import process

T = TypeVar("T")


def in_parallel(work: Mapping[str, Callable[[Progress], T]], jobs: int, progress: Progress) -> Iterator[T]:
    """Run up to `jobs` items at a time, and yield their results in the order of `work`."""
    if min(jobs, len(work)) <= 1:
        yield from (do(progress) for do in work.values())
        return
    stopped = threading.Event()
    with ThreadPoolExecutor(jobs) as pool:
        try:
            futures = [pool.submit(do, _Prefixed(name, progress, stopped)) for name, do in work.items()]
            yield from (future.result() for future in futures)
        except BaseException:
            stopped.set()
            with process.stopping():
                pool.shutdown(cancel_futures=True)
            raise


@dataclass(frozen=True)
class _Prefixed(Progress, Task):
    """Prefixes messages with a variant's name. Once `stopped` is set, it interrupts long work such as an upload."""

    name: str
    progress: Progress
    stopped: threading.Event
    current: Task = field(default_factory=Task)

    def note(self, text: str) -> None:
        self.progress.note(f"[{self.name}] {text}")

    def warn(self, text: str) -> None:
        self.progress.warn(f"[{self.name}] {text}")

    @contextlib.contextmanager
    def task(self, title: str, total: int | None = None) -> Iterator[Task]:
        self.advance(0)  # Raises if stopped.
        with self.progress.task(f"[{self.name}] {title}", total) as task:
            yield replace(self, current=task)

    def detail(self, text: str) -> None:
        self.current.detail(f"[{self.name}] {text}")

    def output(self, line: str) -> None:
        self.current.output(line)

    def advance(self, size: int) -> None:
        if self.stopped.is_set():
            raise KeyboardInterrupt
        self.current.advance(size)
