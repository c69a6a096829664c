"""Reads an image's two parts as the one filesystem that an overlay makes of them."""

import contextlib
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from imgbuild.convert.readback import Squashfs, open_converted
from imgbuild.oci.files import Files
from imgbuild.oci.merge import Node


@contextlib.contextmanager
def open_parts(lower: Path, top: Path | None) -> Iterator["Stacked"]:
    with contextlib.ExitStack() as stack:
        yield Stacked(*(stack.enter_context(open_converted(path)) for path in (lower, top) if path))


def _is_deletion(node: Node[Any]) -> bool:
    return node.entry.kind == stat.S_IFCHR and node.entry.device == (0, 0)


class Stacked(Files):
    """A node's content lists the parts that have it, each with its own node, from the bottom up."""

    def __init__(self, lower: Squashfs, top: Squashfs | None = None) -> None:
        self.lower, self._top, self.is_sif = lower, top, lower.is_sif
        super().__init__(Node(lower.root.entry, [(part, part.root) for part in (lower, top) if part]))
        self._files: dict[Node[Any], Node[Any]] = {}  # So that hard links stay one node.

    def children(self, directory: Node[Any]) -> dict[bytes, Node[Any]]:
        if (found := directory.children) is None or found:
            return found or {}
        for part, own in directory.content or ():
            for name, node in part.children(own).items():
                if part is self._top and _is_deletion(node):
                    found.pop(name, None)
                elif node.children is None:
                    found[name] = self._files.setdefault(node, Node(node.entry, [(part, node)]))
                else:
                    below = found[name].content if name in found and found[name].children is not None else None
                    found[name] = Node(node.entry, [*(below or ()), (part, node)])
        return found

    def chunks(self, file: Node[Any]) -> Iterator[bytes]:
        assert file.content
        [(part, node)] = file.content
        yield from part.chunks(node)

    def is_in_lower(self, file: Node[Any]) -> bool:
        return bool(file.content and file.content[-1][0] is self.lower)

    def removed(self) -> list[str]:
        return [path for path, node in self._top.walk() if _is_deletion(node)] if self._top else []

    def sif_object(self, name: str) -> bytes | None:
        return None if self._top else self.lower.sif_object(name)
