"""Work that several threads need, and that only one should do."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")


class Once(Generic[T]):
    """Does the work for each key once. The first thread that asks does it, and the others wait."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._results: dict[Hashable, Future[T]] = {}

    def get(self, key: Hashable, work: Callable[P, T], /, *arguments: P.args, **options: P.kwargs) -> T:
        """Return the key's result, or raise its remembered exception."""
        mine: Future[T] = Future()
        with self._lock:
            result = self._results.setdefault(key, mine)
        if result is mine:
            try:
                mine.set_result(work(*arguments, **options))
            except BaseException as error:
                mine.set_exception(error)
        return result.result()

    def forget(self, key: Hashable) -> None:
        self._results.pop(key, None)
