"""What `doctor` reports, `adapt` and a build repair, and `verify` tries."""

import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from imgbuild.convert.merged import MergedFiles
from imgbuild.doctor.finding import Finding
from imgbuild.doctor.image import ExaminedImage
from imgbuild.doctor.startup import Startup
from imgbuild.oci.merge import Node
from imgbuild.oci.tar import Entry

MAX_TRIED = 20  # How many paths `verify` reads for one hazard.


class Try(NamedTuple):
    """What `verify` does with a path. "~/" stands for the home that the command gets."""

    action: Literal["read", "write"]
    path: str
    # Where it must work: on every route, on those that can write to volumes, or only on those that start a job.
    routes: Literal["all", "volumes", "jobs"] = "all"


@dataclass
class Repairs:
    """An image while it is repaired. Its files change in memory, and `changed` has the paths for the new layer."""

    image: ExaminedImage
    startup: Startup
    time: int
    may_open: Callable[[str], bool] = lambda path: True  # Whether a path's mode is ours to change.
    changed: set[str] = field(default_factory=set)
    opened: list[str] = field(default_factory=list)  # The directories in which something has become world-readable.
    notes: list[str] = field(default_factory=list)

    def put(self, path: str, entry: Entry, content: Any = None) -> None:
        """Add or replace a path. `content` is bytes, or the `content` of an existing node."""
        assert isinstance(self.image.files, MergedFiles)
        size = len(content) if isinstance(content, bytes) else entry.size
        self.image.files.tree.apply([entry._replace(path=path.encode(errors="surrogateescape"), size=size)], [content])
        self.changed.add(path)

    def make_directory(self, path: str, mode: int) -> None:
        self.put(path, Entry(b"", stat.S_IFDIR, mode, mtime=self.time))

    def set_modes(self, nodes: Mapping[str, Node[Any]], change: Callable[[Node[Any]], int]) -> None:
        for path, node in nodes.items():
            self.put(path, node.entry._replace(mode=change(node)), node.content)

    def configure(self, **fields: Any) -> None:
        self.image = replace(self.image, runtime=replace(self.image.runtime, **fields))


@dataclass(frozen=True)
class Hazard:
    findings: Callable[[ExaminedImage, Startup], Iterator[Finding]]
    repair: Callable[[Repairs], None]
    checks: Callable[[ExaminedImage, Startup], Iterable[Try]]


def with_bits(node: Node[Any], bits: int) -> int:
    """Return its mode with these bits, and as after `chmod a+X`."""
    return node.entry.mode | bits | (0o111 if node.entry.mode & 0o111 or node.children is not None else 0)


def tree_at(image: ExaminedImage, path: str) -> dict[str, Node[Any]]:
    """Return a file, or a directory and all that it holds, parents first."""
    if (top := image.files.at(path)) is None:
        return {}
    return {path: top, **dict(image.files.walk(path) if top.children is not None else ())}


def size_of(nodes: Mapping[str, Node[Any]]) -> int:
    return sum(node.entry.size for node in nodes.values())
