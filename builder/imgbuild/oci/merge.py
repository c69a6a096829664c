"""Layers merged into one tree, in memory: whiteouts, hard links and writes through symbolic links."""

import stat
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

from imgbuild.errors import Error
from imgbuild.oci.listing import MAX_NAME, WHITEOUT, Listing, Span
from imgbuild.oci.tar import HARD_LINK, Entry

OPAQUE = b".wh..wh..opq"
MAX_DEPTH = 2048
MAX_LINKS = 40
MAX_IMPLIED = 1_000_000

Content = TypeVar("Content")
Content_co = TypeVar("Content_co", covariant=True)


class Node(Generic[Content]):
    """An inode. Hard links are one node under several names."""

    __slots__ = ("children", "content", "entry", "number")
    number: int  # Set by the squashfs writer.

    def __init__(self, entry: Entry, content: Content | None = None) -> None:
        self.entry = entry
        self.content = content
        self.children: dict[bytes, Node[Content]] | None = {} if entry.kind == stat.S_IFDIR else None


class ListedLayer(Protocol[Content_co]):
    @property
    def listing(self) -> Listing: ...

    def content(self, row: int) -> Content_co | None: ...


class _ListedFile(Node[Content]):
    """A plain file, which is most of a tree. It makes its entry only when asked."""

    __slots__ = ("_layer", "_row")

    def __init__(self, layer: ListedLayer[Content], row: int) -> None:
        self._layer, self._row, self.children = layer, row, None

    @property
    def entry(self) -> Entry:  # type: ignore[override]
        return self._layer.listing.entry(self._row)

    @property
    def content(self) -> Content | None:  # type: ignore[override]
        return self._layer.content(self._row)


Directory = dict[bytes, Node[Content]]


class _ListedDirectory(Node[Content]):
    """A directory that reads its span when it is first looked into. So a tree costs what is used of it."""

    __slots__ = ("unread",)
    _reading = threading.RLock()  # A span may list a directory twice.

    def __init__(self, entry: Entry, layer: ListedLayer[Content], span: Span, prefix: int) -> None:
        """`prefix` is the length of what the span's paths have before this directory's names."""
        self.entry, self.content = entry, None
        self.unread: tuple[ListedLayer[Content], Span, int] | None = layer, span, prefix

    def __getattr__(self, name: str) -> Directory[Content] | None:
        """Python calls this only while `children` is not set."""
        if name != "children":
            raise AttributeError(name)
        with self._reading:
            if self.unread:
                self.add_to(read := Node[Content](self.entry))
                self.children, self.unread = read.children, None
        return self.children

    def add_to(self, directory: Node[Content]) -> None:
        assert self.unread
        tree: Tree[Content] = Tree(lambda warning: None, directory)
        tree.add_all(_nodes(*self.unread, lazily=True))


def _unread(node: Node[Content]) -> tuple[ListedLayer[Content], Span, int] | None:
    return node.unread if type(node) is _ListedDirectory else None


def hold_the_same(one: Node[Content], other: Node[Content]) -> bool:
    """Whether two directories are known to, without a look into either."""
    return bool(unread := _unread(one)) and unread == _unread(other)


def _nodes(
    layer: ListedLayer[Content], span: Span | None, prefix: int, *, lazily: bool
) -> Iterator[tuple[bytes, Node[Content]]]:
    for row, path, entry in layer.listing.with_paths(span, skips_spans=lazily):
        if entry is None:
            yield path[prefix:], _ListedFile(layer, row)
        elif lazily and (inner := layer.listing.spans.get(row)):
            yield path[prefix:], _ListedDirectory(entry, layer, inner, len(path.removesuffix(b"/")) + 1)
        else:
            yield path[prefix:], Node(entry, layer.content(row))


class Tree(Generic[Content]):
    def __init__(self, warn: Callable[[str], None], root: Node[Content] | None = None) -> None:
        self.root: Node[Content] = root or Node(Entry(b"", stat.S_IFDIR))
        self._warn = warn
        self._warned_links: set[bytes] = set()
        self._implied_count = self._links_followed = 0

    def apply(self, entries: Sequence[Entry], contents: Iterable[Content | None]) -> None:
        """Put a layer on top."""
        self._apply_whiteouts([(entry.path, entry) for entry in entries])
        self.add_all((entry.path, Node(entry, content)) for entry, content in zip(entries, contents, strict=True))

    def apply_listed(self, layer: ListedLayer[Content], *, lazily: bool = True) -> None:
        """Unless it is done `lazily`, the tree no longer needs the listing's paths afterwards."""
        if layer.listing.has_whiteouts:
            rows = layer.listing.with_paths(None, skips_spans=False)
            self._apply_whiteouts([(path, entry) for _, path, entry in rows if entry or WHITEOUT in path])
        self.add_all(_nodes(layer, None, 0, lazily=lazily))

    def _apply_whiteouts(self, entries: Sequence[tuple[bytes, Entry | None]]) -> None:
        """They hide only lower layers' files, so they are applied first."""
        if whiteouts := [path for path, _ in entries if WHITEOUT in path]:
            directories = {_split(path) for path, entry in entries if entry and entry.kind == stat.S_IFDIR}
            for path in whiteouts:
                self._hide(_split(path), directories)

    def add_all(self, nodes: Iterable[tuple[bytes, Node[Content]]]) -> None:
        known: dict[bytes, Directory[Content]] = {}  # By their paths, as the layer spells them.
        for path, node in nodes:
            parent, _, name = path.removesuffix(b"/").rpartition(b"/")
            if (directory := known.get(parent)) is None or name in (b"", b".", b".."):
                parts = _split(path)
                # The root's own entry is skipped: builders leave it unwritable, which stops enroot.
                if not parts or any(part.startswith(WHITEOUT) for part in parts):
                    continue
                links = self._links_followed
                directory = self._walk(parts[:-1], create=path)
                assert directory is not None
                is_direct = links == self._links_followed
                if not is_direct and (unread := _unread(node)):  # Its own entries may change where the link leads.
                    self.add_all([(path, Node(node.entry)), *_nodes(*unread[:2], 0, lazily=False)])
                    known.clear()
                    continue
                if is_direct and name == parts[-1]:
                    known[parent] = directory
                name = parts[-1]
            if name.startswith(WHITEOUT):
                continue
            present = directory.get(name)
            if (
                present
                and present.entry.kind != stat.S_IFREG
                and (_unread(node) or None in (present.children, node.children))
            ):
                known.clear()  # A path may have led through what is replaced.
            self._add(directory, name, path, node)

    def copy(self, warn: Callable[[str], None]) -> "Tree[Content]":
        """Return a tree with directories of its own, and the same files."""
        other: Tree[Content] = Tree(warn)
        pending = [(self.root, other.root)]
        while pending:
            original, copy = pending.pop()
            copy.children = children = dict(original.children or {})
            for name, node in list(children.items()):
                if unread := _unread(node):
                    children[name] = _ListedDirectory(node.entry, *unread)
                elif node.children is not None:
                    children[name] = Node(node.entry)
                    pending.append((node, children[name]))
        return other

    def find(self, path: bytes) -> Node[Content] | None:
        """Return the node at a path, without following a symbolic link at its end."""
        *parents, name = _split(path) or (b"",)
        return (self._walk(parents) or {}).get(name)

    def _add(self, directory: Directory[Content], name: bytes, path: bytes, node: Node[Content]) -> None:
        if len(name) > MAX_NAME or 0 in name:
            raise Error(f"{_shown(path)} has a name with a NUL, or over the limit of {MAX_NAME} bytes")
        if type(node) is _ListedFile:
            directory[name] = node
        elif (entry := node.entry).kind == HARD_LINK:
            target = self.find(entry.target)
            if target is None or target.children is not None:
                raise Error(f"{_shown(path)} is a hard link to {_shown(entry.target)}, which is no file")
            directory[name] = target
        elif entry.kind == stat.S_IFDIR and (present := directory.get(name)) and present.children is not None:
            present.entry = entry
            if isinstance(node, _ListedDirectory):
                node.add_to(present)
        else:
            directory[name] = node

    def _hide(self, parts: tuple[bytes, ...], own_directories: set[tuple[bytes, ...]]) -> None:
        if not parts or not parts[-1].startswith(WHITEOUT):
            return
        # If this layer replaces a symbolic link with a directory, its whiteouts must not follow the old link.
        for depth in range(1, len(parts)):
            if parts[:depth] in own_directories:
                node = (self._walk(parts[: depth - 1]) or {}).get(parts[depth - 1])
                if node is None or node.children is None:
                    return
        directory = self._walk(parts[:-1]) or {}
        if parts[-1] == OPAQUE:
            directory.clear()
        else:
            directory.pop(parts[-1][len(WHITEOUT) :], None)

    def _walk(self, parts: Iterable[bytes], create: bytes | None = None) -> Directory[Content] | None:
        """Follow a path as in a chroot. Given `create`, an entry's path, create its missing parent directories."""
        trail = [self.root]
        pending, links = list(parts)[::-1], 0
        while pending:
            part, directory = pending.pop(), trail[-1].children
            assert directory is not None
            if part == b"..":
                del trail[max(len(trail) - 1, 1) :]
            elif part in (b"", b"."):
                continue
            elif (node := directory.get(part)) and node.children is None and node.entry.kind == stat.S_IFLNK:
                if (links := links + 1) > MAX_LINKS:
                    if create is None:
                        return None
                    raise Error(f"{_shown(create)} lies behind a loop of symbolic links")
                if create is not None:
                    self._links_followed += 1
                    self._warn_of_link(create, node.entry)
                if node.entry.target.startswith(b"/"):
                    del trail[1:]
                pending += node.entry.target.split(b"/")[::-1]
            elif node and node.children is not None:
                trail.append(node)
            elif create is None:
                return None
            else:
                self._implied_count += 1
                if self._implied_count > MAX_IMPLIED:
                    limit = f"{MAX_IMPLIED:,} directories that no entry names"
                    raise Error(f"{_shown(create)} is over the limit of {limit}")
                self._add(directory, part, create, Node(Entry(b"", stat.S_IFDIR)))
                trail.append(directory[part])
        return trail[-1].children

    def _warn_of_link(self, path: bytes, link: Entry) -> None:
        if link.path not in self._warned_links:
            self._warned_links.add(link.path)
            self._warn(
                f"a layer writes {_shown(path)} through the symbolic link {_shown(link.path)}; "
                "the link is followed here, while Docker's overlay driver hides it"
            )


def _split(path: bytes) -> tuple[bytes, ...]:
    """Split an entry's path. `..` cannot leave the root."""
    parts: list[bytes] = []
    for part in path.split(b"/"):
        if part == b"..":
            del parts[-1:]
        elif part not in (b"", b"."):
            parts.append(part)
    if len(parts) > MAX_DEPTH:
        raise Error(f"{_shown(path)} is deeper than the limit of {MAX_DEPTH:,} directories")
    return tuple(parts)


def _shown(path: bytes) -> str:
    return "/" + path.removeprefix(b"./").lstrip(b"/")[:200].decode(errors="backslashreplace")
