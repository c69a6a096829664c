"""The rule home-settings: what programs read from the home of the image's user, which is not a job's home."""

import hashlib
import posixpath
from collections.abc import Iterator
from typing import Any

from imgbuild.doctor.finding import ADAPT, Finding, listed
from imgbuild.doctor.hazards.hazard import MAX_TRIED, Hazard, Repairs, Try, size_of, tree_at, with_bits
from imgbuild.doctor.homes import is_private
from imgbuild.doctor.image import ExaminedImage
from imgbuild.doctor.startup import Startup
from imgbuild.environment import HOME_LABEL, HOME_SETTINGS, rules
from imgbuild.oci.merge import Node

SHARED = (".config", ".local/share", ".local/state", ".local/etc")  # Each program has an entry of its own in these.
MAX_BYTES, MAX_FILES = 4 << 20, 500  # Of one entry. A larger one is software or data.

Settings = dict[str, dict[str, Node[Any]]]  # For each entry, its files; all by their paths in the home.


def _settings(image: ExaminedImage) -> Settings:
    home, found = image.files.realpath(image.home).rstrip("/"), {}
    entries = [name for name in image.files.names(f"{home}/") if rules.is_setting(name) and name not in SHARED]
    entries += (f"{directory}/{name}" for directory in SHARED for name in image.files.names(f"{home}/{directory}"))
    for entry in entries:
        nodes = tree_at(image, f"{home}/{entry}")
        if len(nodes) <= MAX_FILES and size_of(nodes) <= MAX_BYTES:
            public = {path: node for path, node in nodes.items() if not is_private(image, path, node)}
            public = {
                path: node
                for path, node in public.items()
                if path == f"{home}/{entry}" or posixpath.dirname(path) in public
            }
            if size_of(public) and not _is_from_skeleton(image, entry, f"{home}/{entry}"):
                found[entry] = {path.removeprefix(f"{home}/"): node for path, node in public.items()}
    return found


def _is_from_skeleton(image: ExaminedImage, entry: str, path: str) -> bool:
    return image.files.is_file(path) and image.files.read(path) == image.files.read(f"/etc/skel/{entry}")


def _lacking(image: ExaminedImage) -> Settings:
    """Return the settings whose copy in HOME_SETTINGS is missing or out of date."""
    home = image.home.rstrip("/")

    def is_there(name: str) -> bool:
        return image.files.read(f"{home}/{name}", MAX_BYTES) == image.files.read(f"{HOME_SETTINGS}/{name}", MAX_BYTES)

    return {entry: nodes for entry, nodes in _settings(image).items() if not all(map(is_there, nodes))}


def _findings(image: ExaminedImage, startup: Startup) -> Iterator[Finding]:
    if paths := tuple(posixpath.join(image.home, entry) for entry in _lacking(image)):
        message = f"A job has another HOME, so programs do not read {listed(paths)}."
        fix = f"After {ADAPT}, the home of each `job`, `submit` and `run` starts with them."
        yield Finding("home-settings", "warning", message, fix=fix, evidence=paths)


def _repair(repairs: Repairs) -> None:
    if not (lacking := _lacking(repairs.image)):
        return
    for name, node in (pair for nodes in lacking.values() for pair in nodes.items()):
        repairs.put(f"{HOME_SETTINGS}/{name}", node.entry._replace(mode=with_bits(node, 0o444)), node.content)
    files, hashed = repairs.image.files, hashlib.sha256()
    for path in sorted(tree_at(repairs.image, HOME_SETTINGS)):
        hashed.update(repr((path, files.read(path, MAX_BYTES))).encode())
    repairs.configure(labels={**repairs.image.runtime.labels, HOME_LABEL: hashed.hexdigest()[:16]})
    repairs.notes.append(f"Each job's home starts with {listed(lacking)}")


def _checks(image: ExaminedImage, startup: Startup) -> list[Try]:
    lacking = _lacking(image)
    names = [(entry, name) for entry, nodes in _settings(image).items() for name in nodes if nodes[name].entry.size]
    return [Try("read", f"~/{name}", "all" if entry in lacking else "jobs") for entry, name in names][:MAX_TRIED]


HAZARD = Hazard(_findings, _repair, _checks)
