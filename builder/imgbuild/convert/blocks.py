"""The data area of a squashfs, copied from cached layers without decompressing their blocks."""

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

Content = tuple[Packed, int, int] | bytes  # (layer, run number, offset), or the bytes of a file that we add
Inode = Node[Content]
Members = list[tuple[Inode, int]]  # the files in one run, with their offsets


class Layout:
    """Where each file's bytes go in the squashfs. Copying `extents` fills it from `start` to `end`."""

    def __init__(self, files: Iterable[Inode], start: int) -> None:
        self.blocks: dict[Inode, Run] = {}
        self.tails: dict[Inode, int] = {}  # small files: fragment number * BLOCK + offset
        self.fragments: list[Run] = []
        self.extents: list[Extent] = []
        self.end = start
        self._added: list[tuple[Inode, bytes]] = []
        self._partly_deleted: list[tuple[Packed, Run, Members]] = []
        self._copied: dict[tuple[int, tuple[int, ...], bytes], tuple[Extent, Run]] = {}

        members: dict[Packed, dict[int, Members]] = defaultdict(lambda: defaultdict(list))
        for node in files:
            if isinstance(node.content, tuple):
                layer, number, offset = node.content
                members[layer][number].append((node, offset))
            elif node.content:
                self._added.append((node, node.content))
        for layer, by_run in members.items():
            for _, number in sorted((layer.runs[number].start, number) for number in by_run):
                self._copy_run(layer, layer.runs[number], by_run.pop(number))

    def _copy_run(self, layer: Packed, run: Run, members: Members) -> None:
        # A fragment that also holds a deleted file is not copied, or that file's bytes would ship.
        if sum({offset: node.entry.size for node, offset in members}.values()) < run.size:
            self._partly_deleted.append((layer, run, members))
            return
        extent = Extent(layer.file, run.start, sum(word & ~UNCOMPRESSED for word in run.words))
        placed = run._replace(start=self.end)
        # Store duplicates once. Block sizes and the first bytes rule out nearly all other runs cheaply.
        head = os.pread(layer.file.fileno(), min(extent.length, 64), run.start)
        earlier, earlier_place = self._copied.setdefault((run.size, run.words, head), (extent, placed))
        if earlier is not extent and same_bytes(earlier, extent):
            self._place(earlier_place, members)
            return
        self._place(placed, members)
        self.end += extent.length
        if self.extents and (last := self.extents[-1]).file is extent.file and last.start + last.length == run.start:
            self.extents[-1] = last._replace(length=last.length + extent.length)
        else:
            self.extents.append(extent)

    def _place(self, run: Run, members: Members) -> None:
        fragment = len(self.fragments)
        for node, offset in members:
            if node.entry.size >= BLOCK:
                self.blocks[node] = run
                continue
            if len(self.fragments) == fragment:
                self.fragments.append(run)
            self.tails[node] = fragment * BLOCK + offset

    def write_rest(self, out: BinaryIO, codec: Codec) -> None:
        """Compress the files that cannot be copied. `out` must be positioned at `end`."""
        repacked: dict[int, Members] = defaultdict(list)
        with Packer(out, codec) as packer:
            for layer, run, survivors in self._partly_deleted:
                data = layer.read_block(run.start, run.words[0])
                for node, start in survivors:
                    number, offset = packer.add_small(data[start : start + node.entry.size])
                    repacked[number].append((node, offset))
            for node, data in self._added:
                number, offset = packer.add(io.BytesIO(data), len(data))
                repacked[number].append((node, offset))
            for number, run in enumerate(packer.finish()):
                self._place(run._replace(start=self.end + run.start), repacked[number])
