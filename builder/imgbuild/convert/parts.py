"""An image as a large lower part, which is an earlier version's whole file, and a small squashfs of what differs.

The top is an overlay's layer: it has each changed file with its parents, and a character device 0:0 for each deletion.
"""

import contextlib
import itertools
import operator
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from imgbuild.convert import metadata
from imgbuild.convert.blocks import Inode
from imgbuild.convert.codec import CODECS
from imgbuild.convert.extents import Target
from imgbuild.convert.kept import kept_file
from imgbuild.convert.layers import open_packed
from imgbuild.convert.merged import packed_layers, tree_of
from imgbuild.convert.outputs import Outputs, settings_for
from imgbuild.convert.squashfs import write_squashfs
from imgbuild.errors import Error
from imgbuild.oci.image import Config, Image, parse_config
from imgbuild.oci.merge import Node, hold_the_same
from imgbuild.oci.tar import Entry
from imgbuild.progress import Progress
from imgbuild.system import atomic, cache

MAX_REMOVED = 1000  # A job's script lists them.


@dataclass(frozen=True)
class Parts:
    lower: Path
    top: Path | None = None


class _NeedsWholeFile(Exception):
    pass


def remember_lower(file: Path, config: Config, compression: str) -> None:
    """Note which image a whole file in the cache has, so that later versions can be its tops."""
    if not cache.read_record("outputs", _key(file)):
        record = {"id": config.digest, "config": config.data.decode(), "settings": _settings(config, compression)}
        with contextlib.suppress(Error):
            cache.write_record("outputs", _key(file), record | {"spent": 0})


def top_for(lower: Path, image: Image, name: str, compression: str, progress: Progress) -> Parts | None:
    """Return the image as a top on `lower`. None if it needs a whole file, as when the tops add up to half of that."""
    if not isinstance(record := cache.read_record("outputs", _key(lower)), dict):
        return None
    old = parse_config(record["config"].encode())
    if record["settings"] != _settings(old, compression):
        return None
    if record["id"] == image.config.digest:
        return Parts(lower)

    def write(outputs: Outputs) -> None:
        assert outputs.sqsh
        with contextlib.ExitStack() as stack:
            top, size, removed = _difference(*_trees(old, image, compression, stack, progress))
            if record["spent"] + size > lower.stat().st_size // 2 or removed > MAX_REMOVED:
                raise _NeedsWholeFile
            metadata.warn_of_unsupported_variables(image.config.runtime, progress)
            _check_contents(top)
            with atomic.replace(outputs.sqsh, 0o666) as file:
                written = write_squashfs(top, [Target(file, 0)], settings_for(image.config, outputs), lambda _: None)
        with contextlib.suppress(Error):
            cache.write_record("outputs", _key(lower), record | {"spent": record["spent"] + written})

    version = f"{lower.name} {image.config.digest}"
    try:
        return Parts(
            lower,
            kept_file(f"top of {name} {lower.suffix}", version, kind="sqsh", compression=compression, write=write),
        )
    except _NeedsWholeFile:
        return None


def _key(file: Path) -> str:
    return f"lower part {file.name}"


def _settings(config: Config, compression: str) -> str:
    settings = settings_for(config, Outputs(compression=compression))
    return f"{settings.codec.name} {settings.max_mtime}"


def _trees(
    old: Config, image: Image, compression: str, stack: contextlib.ExitStack, progress: Progress
) -> Iterator[Inode]:
    """Yield the old image's tree, then the new one's. Of cached layers, only the indexes are read."""
    codec, ours = CODECS[compression], set(image.config.diff_ids)
    loaders = {diff_id: open_packed(diff_id, codec, stack, thorough=False) for diff_id in set(old.diff_ids) - ours}
    if not all(loaders.values()):
        raise _NeedsWholeFile
    packs, _ = packed_layers(image, codec, Path(tempfile.gettempdir()), stack, progress, thorough=False)
    packs |= {diff_id: load() for diff_id, load in loaders.items() if load}
    shared = sum(itertools.takewhile(bool, map(operator.eq, old.diff_ids, image.config.diff_ids)))
    new = tree_of([packs[diff_id] for diff_id in old.diff_ids[:shared]], progress.warn)
    for config, tree in ((old, new.copy(lambda warning: None)), (image.config, new)):
        for diff_id in config.diff_ids[shared:]:
            tree.apply_listed(packs[diff_id])
        metadata.add_metadata(tree, config, settings_for(config, Outputs()).time)
        yield tree.root


def _difference(old: Inode, new: Inode) -> tuple[Inode, int, int]:
    """Return the top, the size of its files, and how many deletions it has."""
    size = removed = 0
    top: Inode = Node(new.entry)
    pending = [(old.children or {}, new, top)]
    unchanged: list[tuple[dict[bytes, Inode], bytes]] = []
    while pending:
        before, directory, copy = pending.pop()
        after, differing = directory.children, copy.children
        assert after is not None and differing is not None
        for name in before.keys() - after.keys():
            differing[name], removed = Node(Entry(b"", stat.S_IFCHR, 0)), removed + 1
        for name, node in after.items():
            earlier = before.get(name)
            if earlier and hold_the_same(earlier, node) and _is_same(earlier, node):
                continue
            if node.children is not None:
                differing[name] = Node(node.entry)
                pending.append(((earlier and earlier.children) or {}, node, differing[name]))
                if earlier and _is_same(earlier, node):
                    unchanged.append((differing, name))
            elif not (earlier and _is_same(earlier, node)):
                differing[name], size = node, size + node.entry.size
    for parent, name in reversed(unchanged):  # Children come after their parents.
        if not parent[name].children:
            del parent[name]
    return top, size, removed


def _is_same(one: Inode, other: Inode) -> bool:
    """Of two entries, neither the path nor the owner counts: the files in a squashfs are all root's."""
    if one is other:
        return True
    first, second = one.entry, other.entry
    return first[1:3] + first[5:] == second[1:3] + second[5:] and (not first.size or _content(one) == _content(other))


def _content(file: Inode) -> object:
    return content[0].digest(content[1]) if isinstance(content := file.content, tuple) else content


def _check_contents(top: Inode) -> None:
    """Read the files that come from unchecked layers, since copying their blocks would not notice damage."""
    pending = [top]
    while pending:
        node = pending.pop()
        pending += (node.children or {}).values()
        if isinstance(content := node.content, tuple) and not content[0].is_checked:
            for _ in content[0].chunks(content[1], node.entry.size):
                pass
