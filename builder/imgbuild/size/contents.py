"""An image's files, each with the step that wrote it and the package that owns it."""

import contextlib
import functools
import json
import posixpath
import re
import stat
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from imgbuild.contents.packages import Package, packages_in
from imgbuild.convert.codec import CODECS
from imgbuild.convert.layers import Packed, pack_layers
from imgbuild.convert.merged import MergedFiles
from imgbuild.convert.readback import open_converted
from imgbuild.errors import hidden
from imgbuild.oci.files import Files
from imgbuild.oci.image import Image
from imgbuild.oci.merge import Node, Tree
from imgbuild.progress import Progress
from imgbuild.registry.credentials import Access
from imgbuild.sources import file_kind, open_source
from imgbuild.system import cache

# What builders and imgbuild put around a step's own text.
_WRAPPING = re.compile(
    r"^(RUN )?(\|\d+ (\w+=\S* )*)?(/bin/sh -c (#\(nop\) *)?)?"
    r"(/bin/sh /run/secrets/imgbuild-host (mounted=\S+ )*(recipe|program|system) )?"
    r"| # buildkit$|--mount=\S+ "
)


@dataclass(frozen=True)
class Step:
    text: str
    layer: Packed


@dataclass
class Contents:
    files: Files
    steps: Sequence[Step] = ()  # A .sqsh or SIF has none.
    stored: int | None = None  # The size of a .sqsh or SIF.
    # For each step, the files that it has written and that a later step has deleted or replaced, with their sizes.
    lost: dict[int, dict[str, int]] = field(default_factory=dict)

    @functools.cached_property
    def nodes(self) -> dict[str, Node[Any]]:
        return dict(self.files.walk())

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """The size of each file. One with several names counts once."""
        names = {node: path for path, node in sorted(self.nodes.items(), reverse=True) if node.children is None}
        return {path: node.entry.size for node, path in names.items() if node.entry.kind == stat.S_IFREG}

    @functools.cached_property
    def packages(self) -> dict[Package, list[str]]:
        """Each package, with the real paths of its files."""
        real = functools.cache(self.files.realpath)
        found, owners = list(packages_in(self.files)), {}
        for package in found:
            for directory, name in map(posixpath.split, package.files):
                owners[posixpath.join(real(directory), name)] = package
        paths: dict[Package, list[str]] = {package: [] for package in found}
        for path in self.sizes:
            source = re.sub(r"/__pycache__/([^/.]+)\.[^/]+\.pyc$", r"/\1.py", path) if path.endswith(".pyc") else path
            if owner := owners.get(path) or owners.get(source):
                paths[owner].append(path)
        return paths


@contextlib.contextmanager
def open_contents(source: str, platform: str | None, access: Access, progress: Progress) -> Iterator[Contents]:
    with contextlib.ExitStack() as stack:
        if file_kind(source):
            yield Contents(stack.enter_context(open_converted(Path(source))), stored=Path(source).stat().st_size)
            return
        stack.enter_context(cache.pruned_afterwards(progress))
        image = stack.enter_context(open_source(source, platform, progress, access))
        packs, _ = pack_layers(image.layers, CODECS["gzip"], Path(tempfile.gettempdir()), stack, progress)
        steps = [Step(text, packs[layer.diff_id]) for text, layer in zip(_texts(image), image.layers, strict=False)]
        tree: Tree[Any] = Tree(progress.warn)
        for step in steps:
            tree.apply_listed(step.layer)
        contents = Contents(MergedFiles(tree), steps)
        contents.lost = dict(_lost(contents))
        yield contents


def _texts(image: Image) -> Iterator[str]:
    history = json.loads(image.config.data).get("history")
    steps = [step for step in history if isinstance(step, dict)] if isinstance(history, list) else []
    for step in (step for step in steps if not step.get("empty_layer")):
        text = hidden(" ".join(_WRAPPING.sub("", str(step.get("created_by") or "")).split()))
        text = re.sub(r"^/\.imgbuild/build/install-packages\.sh( --apt)?", "packages:", text)
        yield (
            re.sub(r"^/bin/sh /\.imgbuild/bake\.sh.*", "baking", text)
            if text != "imgbuild"
            else "the bootstrapped base"
        )
    while True:
        yield ""


def _lost(contents: Contents) -> Iterator[tuple[int, dict[str, int]]]:
    kept = {node.content for node in contents.nodes.values() if node.children is None}
    for number, step in enumerate(contents.steps):
        rows = enumerate(step.layer.listing)
        gone = (entry for row, entry in rows if entry.size and step.layer.content(row) not in kept)
        if files := {posixpath.normpath(f"/{entry.path.decode(errors='replace')}"): entry.size for entry in gone}:
            yield number, files
