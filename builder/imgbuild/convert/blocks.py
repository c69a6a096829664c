"""The data area of a squashfs: the live blocks of cached layers, copied without being decompressed."""

import io
import os
from collections import defaultdict
from collections.abc import Iterable
from typing import BinaryIO

from imgbuild.convert.codec import BLOCK, Codec
from imgbuild.convert.extents import Extent, same_bytes
from imgbuild.convert.layers import Packed
from imgbuild.convert.pack import UNCOMPRESSED, Packer, Run
from imgbuild.oci.merge import Node

Content = tuple[Packed, int, int] | bytes
"""A layer with a run's number and an offset in it, or the bytes of a file that the converter adds."""
Users = list[tuple[Node[Content], int]]
"""The files in one run, with their offsets."""


class Layout:
    """Where each file's bytes go in the squashfs. The `extents` fill it from `start` to `end`."""

    def __init__(self, files: Iterable[Node[Content]], start: int) -> None:
        self.blocks: dict[Node[Content], Run] = {}
        self.tails: dict[Node[Content], int] = {}
        """For a small file: its fragment's number times BLOCK, plus its offset there."""
        self.fragments: list[Run] = []
        self.extents: list[Extent] = []
        self.end = start
        self._added: list[tuple[Node[Content], bytes]] = []
        self._mixed: list[tuple[Packed, Run, Users]] = []
        self._copied: dict[tuple[int, tuple[int, ...], bytes], tuple[Extent, Run]] = {}

        users: dict[Packed, dict[int, Users]] = defaultdict(lambda: defaultdict(list))
        for node in files:
            if isinstance(node.content, tuple):
                layer, number, offset = node.content
                users[layer][number].append((node, offset))
            elif node.content:
                self._added.append((node, node.content))
        for layer, by_run in users.items():
            for _, number in sorted((layer.runs[number].start, number) for number in by_run):
                self._take(layer, layer.runs[number], by_run.pop(number))

    def _take(self, layer: Packed, run: Run, users: Users) -> None:
        # A fragment that also holds a deleted file is not copied, or that file's bytes would ship.
        if sum({offset: node.entry.size for node, offset in users}.values()) < run.size:
            self._mixed.append((layer, run, users))
            return
        extent, placed = Extent(layer.file, run.start, run.stored), run._replace(start=self.end)
        # Hardly any runs but twins agree in the sizes of their blocks and in their first bytes.
        head = os.pread(layer.file.fileno(), min(extent.length, 64), run.start)
        twin, twins_place = self._copied.setdefault((run.size, run.words, head), (extent, placed))
        if twin is not extent and same_bytes(twin, extent):
            self._place(twins_place, users)
            return
        self._place(placed, users)
        self.end += extent.length
        if self.extents and (last := self.extents[-1]).file is extent.file and last.start + last.length == run.start:
            self.extents[-1] = last._replace(length=last.length + extent.length)
        else:
            self.extents.append(extent)

    def _place(self, run: Run, users: Users) -> None:
        fragment = len(self.fragments)
        for node, offset in users:
            if node.entry.size >= BLOCK:
                self.blocks[node] = run
                continue
            if len(self.fragments) == fragment:
                self.fragments.append(run)
            self.tails[node] = fragment * BLOCK + offset

    def write_rest(self, out: BinaryIO, codec: Codec) -> None:
        """Compress what cannot be copied. `out` stands at `end`."""
        repacked: dict[int, Users] = defaultdict(list)
        with Packer(out, codec) as packer:
            for layer, run, survivors in self._mixed:
                data = os.pread(layer.file.fileno(), run.stored, run.start)
                data = data if run.words[0] & UNCOMPRESSED else codec.decompress(data)
                for node, start in survivors:
                    number, offset = packer.add_small(data[start : start + node.entry.size])
                    repacked[number].append((node, offset))
            for node, data in self._added:
                number, offset = packer.add(io.BytesIO(data), len(data))
                repacked[number].append((node, offset))
            for number, run in enumerate(packer.finish()):
                self._place(run._replace(start=self.end + run.start), repacked[number])
