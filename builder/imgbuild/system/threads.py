"""Thread pools that can be cancelled, and that make do with fewer threads where the machine refuses more."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from typing import ParamSpec, TypeVar

from imgbuild.system import limits

POLL_SECONDS = 0.05
# After Ctrl-C, how long a pool waits for its threads. One that is blocked on the network is then left behind.
LAST_WAIT_SECONDS = 0.7

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

_current = threading.local()


class Pool(Executor):
    """Leaving its `with` block by an exception cancels its work, and that of the pools which its threads have made.

    With no thread, the caller of `submit` does the work.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle, self._growing = threading.Semaphore(0), threading.Lock()
        self._parent: Pool | None = getattr(_current, "pool", None)
        self._cancelled = False

    @property
    def cancelled(self) -> bool:
        return self._cancelled or (self._parent is not None and self._parent.cancelled)

    def submit(self, function: Callable[P, T], /, *arguments: P.args, **options: P.kwargs) -> Future[T]:
        checkpoint()
        future: Future[T] = Future()

        def job(caught: type[BaseException] = BaseException) -> None:
            try:
                if future.set_running_or_notify_cancel():
                    checkpoint()
                    future.set_result(function(*arguments, **options))
            except caught as error:
                future.set_exception(error)

        with self._growing:
            if len(self._threads) < self._size and not self._idle.acquire(blocking=False):
                self._threads += filter(None, [start(self._work)])
        if self._threads:
            self._jobs.put(job)
        else:
            job(Exception)
        return future

    def _work(self) -> None:
        _current.pool = self
        while job := self._jobs.get():
            job()
            del job
            self._idle.release()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._cancelled = kind is not None
        for _thread in self._threads:
            self._jobs.put(None)
        deadline = time.monotonic() + LAST_WAIT_SECONDS
        try:
            for thread in self._threads:
                thread.join(max(deadline - time.monotonic(), 0) if kind is KeyboardInterrupt else None)
        finally:
            self._cancelled = True


def pool(wanted: int = limits.MAX_WORKERS) -> Pool:
    """Return a pool of at most `wanted` threads that compute. Where only one may, it has none."""
    allowed = limits.workers()
    return Pool(min(wanted, allowed) if allowed > 1 else 0)


def each(function: Callable[[T], R], items: Iterable[T], *, at_once: int) -> list[R]:
    """Like `map`, side by side. The first failure cancels the rest."""
    if len(items := list(items)) <= 1 or at_once <= 1:
        return list(map(function, items))
    with Pool(at_once) as threads:
        futures = [threads.submit(function, item) for item in items]
        pending = set(futures)
        while pending:
            pending -= (done := first_done(pending))
            for future in filter(done.__contains__, futures):
                future.result()
        return [future.result() for future in futures]


def first_done(futures: Collection[Future[R]]) -> set[Future[R]]:
    """Wait until one is done. The waits are short, since a signal that goes to another thread ends none."""
    while futures and not (done := wait(futures, POLL_SECONDS, FIRST_COMPLETED).done):
        pass
    return done if futures else set()


def start(function: Callable[[], object]) -> threading.Thread | None:
    """Start a thread that does not hold up the process's exit. Return None if the machine has no room for one."""
    with contextlib.suppress(RuntimeError):
        if limits.within_ulimits() > 1:
            (thread := threading.Thread(target=function, daemon=True)).start()
            return thread
    return None


def checkpoint() -> None:
    """Raise KeyboardInterrupt if this thread's work has been cancelled. Only the main thread gets the real one."""
    if (own := getattr(_current, "pool", None)) and own.cancelled:
        raise KeyboardInterrupt


def sleep(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        checkpoint()
        time.sleep(min(left, POLL_SECONDS))
