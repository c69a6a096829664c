"""Where an image's bytes are. All sizes are those of the files, unpacked, unless a field says otherwise."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from imgbuild.contents.packages import Package, reached_from
from imgbuild.size.contents import Contents

LEADING_SHARE = 0.02  # A directory is split into those of its parts that have at least this much of the whole.


@dataclass(frozen=True)
class StepSize:
    step: str
    size: int
    compressed: int  # About what it adds to a .sqsh or SIF.
    deleted_later: int  # A .sqsh or SIF does not have these bytes. The image in a registry does.


@dataclass(frozen=True)
class PackageSize:
    manager: str
    name: str
    version: str
    prefix: str
    size: int
    pulled_in_by: list[str]  # From the package that was asked for down to the one that needs it.


@dataclass(frozen=True)
class PathSize:
    path: str
    size: int


@dataclass(frozen=True)
class Deleted:
    step: str
    path: str
    size: int


@dataclass(frozen=True)
class Report:
    size: int
    files: int
    compressed: int  # The size of the .sqsh or SIF, or of all layers once they are compressed.
    steps: list[StepSize]
    packages: list[PackageSize]
    unpackaged: int
    directories: list[PathSize]
    deleted: list[Deleted]


def report(contents: Contents) -> Report:
    steps = [
        StepSize(
            step.text,
            size=sum(entry.size for entry in step.layer.listing),
            compressed=os.fstat(step.layer.file.fileno()).st_size,
            deleted_later=sum(contents.lost.get(number, {}).values()),
        )
        for number, step in enumerate(contents.steps)
    ]
    chains, sizes = dict(_chains(contents)), contents.sizes
    packages = [
        PackageSize(p.manager, p.name, p.version, p.prefix, sum(map(sizes.__getitem__, paths)), chains.get(p, []))
        for p, paths in contents.packages.items()
    ]
    deleted = [
        Deleted(steps[number].step, part.path, part.size)
        for number, files in contents.lost.items()
        for part in leading_paths(files, 0.2)
    ]
    return Report(
        size=(total := sum(sizes.values())),
        files=len(sizes),
        compressed=contents.stored or sum(step.compressed for step in steps),
        steps=steps,
        packages=sorted(packages, key=lambda package: -package.size),
        unpackaged=total - sum(package.size for package in packages),
        directories=leading_paths(sizes, LEADING_SHARE),
        deleted=sorted(deleted, key=lambda found: -found.size),
    )


def leading_paths(sizes: Mapping[str, int], share: float) -> list[PathSize]:
    """Return the deepest paths that hold a share of the bytes. A directory's size leaves out its listed parts."""
    least, found = sum(sizes.values()) * share, []
    levels: dict[int, Counter[str]] = {}
    for path, size in sizes.items():
        levels.setdefault(path.count("/"), Counter())[path] += size
    for depth in range(max(levels, default=0), -1, -1):
        for path, size in levels.get(depth, Counter()).items():
            if size and (size >= least or not depth):
                found.append(PathSize(path or "/", size))
            else:
                levels.setdefault(depth - 1, Counter())[path.rpartition("/")[0]] += size
    return sorted(found, key=lambda part: -part.size)


def _chains(contents: Contents) -> Iterator[tuple[Package, list[str]]]:
    """Yield the shortest way to each package from one that was asked for."""
    groups: dict[str, dict[str, Package]] = {}
    for package in contents.packages:
        groups.setdefault(package.prefix, {})[package.name] = package
    for group in groups.values():
        needed = {name for package in group.values() for name in package.needs}
        knows = any(package.automatic for package in group.values())
        asked = tuple(name for name, package in group.items() if not (package.automatic if knows else name in needed))
        needed_by = reached_from("", group | {"": Package("", "", "", needs=asked)})
        for name, package in group.items():
            chain: list[str] = []
            while name := needed_by.get(name, ""):
                chain.insert(0, name)
            yield package, chain
