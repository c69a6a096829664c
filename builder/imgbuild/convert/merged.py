"""An image's merged file tree, backed by the layer cache."""

import contextlib
import functools
import gc
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from imgbuild.convert.blocks import Content
from imgbuild.convert.codec import BLOCK, CODECS, Codec
from imgbuild.convert.layers import Packed, pack_layers
from imgbuild.convert.pack import UNCOMPRESSED
from imgbuild.oci.files import Files
from imgbuild.oci.image import Image
from imgbuild.oci.merge import Node, Tree
from imgbuild.progress import Progress
from imgbuild.system import cache


def merged(
    image: Image, codec: Codec, fallback: Path, stack: contextlib.ExitStack, progress: Progress
) -> tuple[Tree[Content], int]:
    """Return the tree, valid until `stack` closes, and how many layers were not cached."""
    stack.callback(cache.prune, cache.limit())
    if gc.isenabled():
        # The tree is a million objects with no cycle, which the collector would walk again and again.
        gc.disable()
        stack.callback(gc.enable)
    packs, compressed = pack_layers(image.layers, codec, fallback, stack, progress)
    tree: Tree[Content] = Tree(progress.warn)
    for packed in (packs[layer.diff_id] for layer in image.layers):
        tree.apply(packed.entries, (place and (packed, *place) for place in packed.places))
    for packed in packs.values():
        packed.entries.clear()  # The tree holds what is still needed.
        packed.places.clear()
    return tree, compressed


class MergedFiles(Files):
    def __init__(self, tree: Tree[Content], codec: Codec) -> None:
        super().__init__(tree.root)
        self.tree = tree
        self._codec = codec
        self._fragment = functools.lru_cache(64)(Packed.read_block)

    def chunks(self, file: Node[Any]) -> Iterator[bytes]:
        if not isinstance(file.content, tuple):
            yield file.content or b""
            return
        layer, number, offset = file.content
        start, words, _ = layer.runs[number]
        if (left := file.entry.size) < BLOCK:
            yield self._fragment(layer, start, words[0], self._codec)[offset : offset + left]
            return
        for word in words:
            yield layer.read_block(start, word, self._codec)[:left]
            start, left = start + (word & ~UNCOMPRESSED), left - BLOCK


@contextlib.contextmanager
def open_files(image: Image, progress: Progress, compression: str = "gzip") -> Iterator[MergedFiles]:
    """Open an image's files. This fills the layer cache, so a later conversion is quick."""
    with contextlib.ExitStack() as stack:
        codec = CODECS[compression]
        tree, _ = merged(image, codec, Path(tempfile.gettempdir()), stack, progress)
        yield MergedFiles(tree, codec)
