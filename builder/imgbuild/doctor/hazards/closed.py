"""The rule closed-files: software that only its owner may read, where a job owns none of the image's files."""

from collections.abc import Iterator, Mapping
from typing import Any

from imgbuild.doctor.finding import ADAPT, EVERY_RUNTIME, Finding, listed
from imgbuild.doctor.hazards.hazard import MAX_TRIED, Hazard, Repairs, Try, size_of, with_bits
from imgbuild.doctor.homes import exposed_by, unreadable, used_elsewhere, used_paths
from imgbuild.doctor.image import ExaminedImage
from imgbuild.doctor.startup import Startup
from imgbuild.oci.merge import Node

MAX_CHMOD_BYTES = 64 << 20  # To change a file's mode, a layer must hold the whole file again.


def closed_paths(image: ExaminedImage, startup: Startup) -> list[str]:
    return [path for place, paths in used_paths(image, startup).items() for path in unreadable(image, place, paths)]


def add_mode_bits(repairs: Repairs, place: str, closed: Mapping[str, Node[Any]], bits: int) -> bool:
    """Add `bits` to the modes in `closed`; over MAX_CHMOD_BYTES, only to directories. Return whether any changed."""
    ours = {path: node for path, node in closed.items() if repairs.may_open(path)}
    fits, files = size_of(ours) <= MAX_CHMOD_BYTES, repairs.image.files
    ours = {path: node for path, node in ours.items() if node.children is not None or (fits and files.is_file(path))}
    repairs.set_modes(ours, lambda node: with_bits(node, bits))
    repairs.set_modes(exposed_by(repairs.image, place, ours) if ours else {}, lambda node: node.entry.mode & 0o700)
    return bool(ours)


def _findings(image: ExaminedImage, startup: Startup) -> Iterator[Finding]:
    """Unreadable files in a home directory are left to the rule home-files."""
    by_place = (unreadable(image, place, paths) for place, paths in used_elsewhere(image, startup).items())
    if closed := {path: node for nodes in by_place for path, node in nodes.items()}:
        message = f"On a cluster you own none of the image's files, and cannot read or run {listed(closed)}."
        evidence = tuple(f"{path} has mode {node.entry.mode:o}" for path, node in list(closed.items())[:3])
        fix = f"{ADAPT} makes them readable, unless they are large; then run `chmod -R a+rX` in a build."
        yield Finding("closed-files", "warning", message, fix=fix, evidence=evidence, runtimes=EVERY_RUNTIME)


def _repair(repairs: Repairs) -> None:
    for place, paths in used_paths(repairs.image, repairs.startup).items():
        if add_mode_bits(repairs, place, unreadable(repairs.image, place, paths), 0o444):
            repairs.opened.append(place)


def _checks(image: ExaminedImage, startup: Startup) -> list[Try]:
    return [Try("read", path) for path in closed_paths(image, startup)[:MAX_TRIED]]


HAZARD = Hazard(_findings, _repair, _checks)
