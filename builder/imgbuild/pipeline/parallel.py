"""Building variants in parallel threads."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from imgbuild.progress import Progress, Task
from imgbuild.system import process, threads

T = TypeVar("T")


def in_parallel(work: Mapping[str, Callable[[Progress], T]], jobs: int, progress: Progress) -> Iterator[T]:
    """Run up to `jobs` items at a time, and yield their results in the order of `work`."""
    if min(jobs, len(work)) <= 1:
        yield from (do(progress) for do in work.values())
        return
    with process.stopped_on_error(threads.Pool(jobs)) as pool:
        futures = [pool.submit(do, _Prefixed(name, progress)) for name, do in work.items()]
        yield from (future.result() for future in futures)


@dataclass(frozen=True)
class _Prefixed(Progress, Task):
    """Prefixes messages with a variant's name."""

    name: str
    progress: Progress
    current: Task = field(default_factory=Task)

    def note(self, text: str) -> None:
        self.progress.note(f"[{self.name}] {text}")

    def warn(self, text: str) -> None:
        self.progress.warn(f"[{self.name}] {text}")

    @contextlib.contextmanager
    def task(self, title: str, total: int | None = None) -> Iterator[Task]:
        threads.checkpoint()
        with self.progress.task(f"[{self.name}] {title}", total) as task:
            yield replace(self, current=task)

    def detail(self, text: str) -> None:
        self.current.detail(f"[{self.name}] {text}")

    def output(self, line: str) -> None:
        self.current.output(line)

    def advance(self, size: int) -> None:
        self.current.advance(size)
