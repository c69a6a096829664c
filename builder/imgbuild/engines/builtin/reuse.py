"""The parts of a copy that need not be stored again. The rest becomes one more layer."""

import hashlib
import posixpath
import stat
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from imgbuild.convert.codec import Codec
from imgbuild.convert.layers import Packed
from imgbuild.engines.builtin.images import StoredLayer
from imgbuild.engines.builtin.snapshot import Snapshot
from imgbuild.oci.files import Files
from imgbuild.oci.merge import Node
from imgbuild.oci.tar import HARD_LINK
from imgbuild.render.copies import LARGE_FILE

# Docker takes 127 layers.
MAX_GRAFTS, MAX_LARGE_FILES, SHARDS = 25, 8, 8
MANY_FILES = 2000

Placed = Mapping[str, Node[Any]]  # By their paths in the image, parents first.


def grafts(placed: Placed, stage: Snapshot, codec: Codec) -> dict[StoredLayer, list[str]]:
    """Return the stage's layers that are copied whole and to the same place, each with the paths of its files."""
    start, found = stage.base_count, {}
    for layer, packed in zip(stage.layers[start:], stage.packed(start), strict=True):
        if packed.codec is codec and _is_copied_whole(packed, placed):
            found[layer] = [_path(entry.path) for entry in packed.listing if entry.kind != stat.S_IFDIR]
    found = {layer: paths for layer, paths in found.items() if paths}
    return found if len(found) <= MAX_GRAFTS else {}


def _path(name: bytes) -> str:
    return "/" + name.decode(errors="surrogateescape").rstrip("/")


def _is_copied_whole(packed: Packed, placed: Placed) -> bool:
    """A layer with a file that has been deleted or replaced since would carry it into the image."""
    for row, entry in enumerate(packed.listing):
        if (node := placed.get(_path(entry.path))) is None:
            return False
        if entry.kind == HARD_LINK:
            is_same = node is placed.get(_path(entry.target))
        elif entry.kind == stat.S_IFDIR:
            is_same = node.children is not None
        else:
            is_same = node.entry[1:] == entry[1:] and node.content == packed.content(row)
        if not is_same:
            return False
    return True


def shards(placed: Placed) -> Iterator[tuple[str, Placed]]:
    """Yield groups of the context's files that an edit elsewhere leaves alone, each as (cache identity, nodes)."""
    for paths in _groups(placed):
        hashed = hashlib.sha256()
        for path in paths:
            hashed.update(ascii((path, placed[path].entry[1:], _digest(placed[path]))).encode())
        yield hashed.hexdigest(), {path: placed[path] for path in (*sorted(_parents(paths)), *paths)}


def _groups(placed: Placed) -> list[list[str]]:
    linked = {node for node, names in Counter(placed.values()).items() if names > 1}
    files = [path for path, node in placed.items() if node.entry.kind == stat.S_IFREG and node not in linked]
    large = sorted((p for p in files if placed[p].entry.size >= LARGE_FILE), key=lambda p: -placed[p].entry.size)
    groups = defaultdict[object, list[str]](list, {path: [path] for path in large[:MAX_LARGE_FILES]})
    for path in files if len(files) > MANY_FILES else ():
        if path not in groups:
            groups[zlib.crc32(ascii(posixpath.dirname(path)).encode()) % SHARDS].append(path)
    return sorted(map(sorted, groups.values()))


def rest(placed: Placed, stored: Collection[str], files: Files) -> Placed:
    """Return what `files` still lacks once the `stored` paths are there, with its parents."""

    def is_there(path: str, node: Node[Any]) -> bool:
        present = files.at(path) if node.children is not None else None
        return path in stored or bool(present and present.entry[1:] == node.entry[1:])

    wanted = {path for path, node in placed.items() if not is_there(path, node)}
    wanted |= _parents(wanted)
    return {path: node for path, node in placed.items() if path in wanted}


def _parents(paths: Iterable[str]) -> set[str]:
    directories = map(PurePosixPath, set(map(posixpath.dirname, paths)))
    return {str(one) for path in directories for one in (path, *path.parents)} - {"/"}


def _digest(file: Node[Any]) -> str:
    assert file.content
    return str(file.content[1])
