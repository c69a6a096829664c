"""The packages and files in which two images differ. Times and owners do not count."""

import hashlib
import stat
from dataclasses import dataclass
from typing import Any

from imgbuild.oci.merge import Node
from imgbuild.size.contents import Contents


@dataclass(frozen=True)
class PackageChange:
    manager: str
    name: str
    prefix: str
    version: str | None  # None if the image lacks it.
    other_version: str | None
    growth: int


@dataclass(frozen=True)
class FileChange:
    path: str
    change: str  # added, removed, changed or mode
    growth: int


@dataclass(frozen=True)
class Difference:
    size: int
    other_size: int
    packages: list[PackageChange]
    files: list[FileChange]


def difference(image: Contents, other: Contents) -> Difference:
    ours, theirs = _versions(image), _versions(other)
    packages = []
    for key in sorted(ours.keys() | theirs.keys()):
        (version, size), (other_version, other_size) = ours.get(key, (None, 0)), theirs.get(key, (None, 0))
        if version != other_version:
            packages.append(PackageChange(*key, version, other_version, size - other_size))
    files = [
        FileChange(path, change, _size(image.nodes.get(path)) - _size(other.nodes.get(path)))
        for path in sorted(image.nodes.keys() | other.nodes.keys())
        if (change := _change(image, other, path))
    ]
    return Difference(
        size=sum(image.sizes.values()),
        other_size=sum(other.sizes.values()),
        packages=sorted(packages, key=lambda found: -abs(found.growth)),
        files=sorted(files, key=lambda found: -abs(found.growth)),
    )


def _versions(contents: Contents) -> dict[tuple[str, str, str], tuple[str | None, int]]:
    return {
        (package.manager, package.name, package.prefix): (package.version, sum(map(contents.sizes.__getitem__, paths)))
        for package, paths in contents.packages.items()
    }


def _size(node: Node[Any] | None) -> int:
    return node.entry.size if node else 0


def _change(image: Contents, other: Contents, path: str) -> str | None:
    new, old = image.nodes.get(path), other.nodes.get(path)
    if not new or not old:
        if any(node and node.children for node in (new, old)):
            return None  # What the directory holds is listed.
        return "added" if new else "removed"
    if (new.entry.kind, new.entry.size, new.entry.target) != (old.entry.kind, old.entry.size, old.entry.target):
        return "changed"
    if new.entry.kind == stat.S_IFREG and not _same_place(new, old) and _digest(image, new) != _digest(other, old):
        return "changed"
    return "mode" if new.entry.mode != old.entry.mode and new.entry.kind != stat.S_IFLNK else None


def _same_place(new: Node[Any], old: Node[Any]) -> bool:
    """What comes from a layer that both images have need not be read."""
    match new.content, old.content:
        case (ours, place), (theirs, other_place):
            return bool(ours.diff_id == theirs.diff_id and place == other_place)
    return False


def _digest(contents: Contents, file: Node[Any]) -> bytes:
    hashed = hashlib.sha256()
    for chunk in contents.files.chunks(file):
        hashed.update(chunk)
    return hashed.digest()
