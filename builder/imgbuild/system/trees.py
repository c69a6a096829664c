"""Walking trees that may be deeper than Python's limit on recursion."""

import contextlib
import os
from collections.abc import Iterator
from typing import TypeAlias, TypeVar, Union

T = TypeVar("T")
Nested: TypeAlias = Iterator[Union[T, "Nested[T]"]]


def flattened(top: Nested[T]) -> Iterator[T]:
    """Run a generator that says `yield inner` where it would say `yield from inner`."""
    stack = [top]
    while stack:
        for item in stack[-1]:
            if isinstance(item, Iterator):
                stack.append(item)
                break
            yield item
        else:
            stack.pop()


def directories(top: str) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    """Yield each directory that we may read, with what it holds. No link is followed."""
    pending = [top]
    while pending:
        with contextlib.suppress(OSError):
            entries = list(os.scandir(directory := pending.pop()))
            yield directory, entries
            pending += (entry.path for entry in entries if entry.is_dir(follow_symlinks=False))
