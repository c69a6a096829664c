"""An image's merged file tree, backed by the layer cache."""

import contextlib
import gc
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from imgbuild.convert.blocks import Content
from imgbuild.convert.codec import CODECS, Codec
from imgbuild.convert.layers import Packed, pack_layers
from imgbuild.oci.files import Files
from imgbuild.oci.image import Image
from imgbuild.oci.merge import Node, Tree
from imgbuild.progress import Progress
from imgbuild.system import cache


def merged(
    image: Image,
    codec: Codec,
    fallback: Path,
    stack: contextlib.ExitStack,
    progress: Progress,
    *,
    thorough: bool = True,
) -> tuple[Tree[Content], int]:
    """Return the tree, valid until `stack` closes, and how many layers were not cached.

    `thorough` is for a caller that reads every file.
    """
    packs, compressed = packed_layers(image, codec, fallback, stack, progress, thorough=thorough)
    tree = tree_of([packs[layer.diff_id] for layer in image.layers], progress.warn, lazily=not thorough)
    for packed in packs.values() if thorough else ():
        packed.listing.paths = b""  # The tree has the names now.
    return tree, compressed


def packed_layers(
    image: Image, codec: Codec, fallback: Path, stack: contextlib.ExitStack, progress: Progress, *, thorough: bool
) -> tuple[dict[str, Packed], int]:
    stack.enter_context(cache.pruned_afterwards(progress))
    if gc.isenabled():
        # The tree is a million objects with no cycle, which the collector would walk again and again.
        gc.disable()
        stack.callback(gc.enable)
    return pack_layers(image.layers, codec, fallback, stack, progress, thorough=thorough)


def tree_of(layers: Iterable[Packed], warn: Callable[[str], None], *, lazily: bool = True) -> Tree[Content]:
    tree: Tree[Content] = Tree(warn)
    for layer in layers:
        tree.apply_listed(layer, lazily=lazily)
    return tree


class MergedFiles(Files):
    def __init__(self, tree: Tree[Content]) -> None:
        super().__init__(tree.root)
        self.tree = tree

    def chunks(self, file: Node[Any]) -> Iterator[bytes]:
        if isinstance(content := file.content, tuple):
            layer, place = content
            yield from layer.chunks(place, file.entry.size)
        else:
            yield content or b""


@contextlib.contextmanager
def open_files(image: Image, progress: Progress, compression: str = "gzip") -> Iterator[MergedFiles]:
    """Open an image's files. This fills the layer cache, so a later conversion is quick."""
    with contextlib.ExitStack() as stack:
        tree, _ = merged(image, CODECS[compression], Path(tempfile.gettempdir()), stack, progress, thorough=False)
        yield MergedFiles(tree)
