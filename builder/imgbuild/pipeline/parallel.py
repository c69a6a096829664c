"""Variants side by side, each with its name before what it says."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from imgbuild.progress import Progress, Task
from imgbuild.system import process

T = TypeVar("T")


def side_by_side(work: Mapping[str, Callable[[Progress], T]], jobs: int, progress: Progress) -> Iterator[T]:
    """The results come in the order of the work."""
    if min(jobs, len(work)) <= 1:
        yield from (do(progress) for do in work.values())
        return
    stopped = threading.Event()
    with ThreadPoolExecutor(jobs) as pool:
        try:
            futures = [pool.submit(do, _Named(name, progress, stopped)) for name, do in work.items()]
            yield from (future.result() for future in futures)
        except BaseException:
            stopped.set()
            with process.stopping():
                pool.shutdown(cancel_futures=True)
            raise


class _Named(Progress, Task):
    """Also stops its thread's own long work, such as an upload, once `stopped` is set."""

    def __init__(self, name: str, progress: Progress, stopped: threading.Event, task: Task | None = None) -> None:
        self._name, self._progress, self._stopped, self._task = name, progress, stopped, task or Task()

    def note(self, text: str) -> None:
        self._progress.note(f"[{self._name}] {text}")

    def warn(self, text: str) -> None:
        self._progress.warn(f"[{self._name}] {text}")

    @contextlib.contextmanager
    def task(self, title: str, total: int | None = None) -> Iterator[Task]:
        self.advance(0)
        with self._progress.task(f"[{self._name}] {title}", total) as task:
            yield _Named(self._name, self._progress, self._stopped, task)

    def detail(self, text: str) -> None:
        self._task.detail(f"[{self._name}] {text}")

    def output(self, line: str) -> None:
        self._task.output(line)

    def advance(self, size: int) -> None:
        if self._stopped.is_set():
            raise KeyboardInterrupt
        self._task.advance(size)
