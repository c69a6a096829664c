"""Work that several variants need, done by the first that asks while the others wait."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")


class Once(Generic[T]):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._results: dict[Hashable, Future[T]] = {}

    def get(self, key: Hashable, work: Callable[P, T], /, *arguments: P.args, **options: P.kwargs) -> T:
        """A failure is remembered too."""
        mine: Future[T] = Future()
        with self._lock:
            result = self._results.setdefault(key, mine)
        if result is mine:
            try:
                mine.set_result(work(*arguments, **options))
            except BaseException as error:
                mine.set_exception(error)
        return result.result()
