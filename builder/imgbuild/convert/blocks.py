"""The data area of a squashfs, copied from cached layers without decompressing their blocks."""

import io
import os
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import BinaryIO

from imgbuild.convert.codec import BLOCK, Codec
from imgbuild.convert.extents import Extent, same_bytes
from imgbuild.convert.layers import Packed
from imgbuild.convert.pack import UNCOMPRESSED, Packer, Place, Run
from imgbuild.oci.merge import Node
from imgbuild.system import threads

Content = tuple[Packed, Place] | bytes  # where it lies in a layer, or the bytes of a file that we add
Inode = Node[Content]
Members = list[tuple[Inode, int]]  # the files in one run, with their offsets
NO_TAIL = -1


class Layout:
    """Where each file's bytes go in the squashfs. Copying `extents` fills it from `start` to `end`."""

    def __init__(self, files: Sequence[Inode], start: int) -> None:
        """`files` are in the order of their numbers, which start at 1."""
        self.blocks: dict[Inode, Run] = {}
        # For a small file, by its number: its fragment's number * BLOCK + its offset.
        self.tails = array("q", [NO_TAIL]) * (len(files) + 1)
        self.fragments: list[Run] = []
        self.extents: list[Extent] = []
        self.end = start
        self._added: list[tuple[Inode, bytes]] = []
        self._partly_deleted: list[tuple[Packed, Run, list[Inode]]] = []
        self._copied: dict[tuple[int, tuple[int, ...], bytes], tuple[Extent, Run]] = {}

        members: dict[Packed, dict[int, list[Inode]]] = defaultdict(lambda: defaultdict(list))
        for node in files:
            if isinstance(content := node.content, tuple):
                members[content[0]][content[1] // BLOCK].append(node)
            elif content:
                self._added.append((node, content))
        for layer, by_run in members.items():
            for _, number in sorted((layer.runs[number].start, number) for number in by_run):
                self._copy_run(layer, layer.runs[number], by_run.pop(number))

    def _copy_run(self, layer: Packed, run: Run, nodes: list[Inode]) -> None:
        members = _with_offsets(nodes)
        # A fragment that also holds a deleted file is not copied, or that file's bytes would ship.
        if sum({offset: node.entry.size for node, offset in members}.values()) < run.size:
            self._partly_deleted.append((layer, run, nodes))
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
        if members[0][0].entry.size >= BLOCK:
            self.blocks.update((node, run) for node, _ in members)
            return
        for node, offset in members:
            self.tails[node.number] = len(self.fragments) * BLOCK + offset
        self.fragments.append(run)

    def write_rest(self, out: BinaryIO, codec: Codec) -> None:
        """Compress the files that cannot be copied. `out` must be positioned at `end`."""
        repacked: dict[int, tuple[list[Inode], array[int]]] = defaultdict(lambda: ([], array("I")))

        def note(node: Inode, place: Place) -> None:
            nodes, offsets = repacked[place // BLOCK]
            nodes.append(node)
            offsets.append(place % BLOCK)

        with threads.pool() as pool:
            packer = Packer(out, codec, pool)
            for layer, run, survivors in self._partly_deleted:
                data = layer.read_block(run.start, run.words[0])
                for node, start in _with_offsets(survivors):
                    note(node, packer.add_small(data[start : start + node.entry.size]))
            for node, data in self._added:
                note(node, packer.add(io.BytesIO(data), len(data)))
            for number, run in enumerate(packer.finish()):
                self._place(run._replace(start=self.end + run.start), list(zip(*repacked[number], strict=True)))


def _with_offsets(nodes: list[Inode]) -> Members:
    return [(node, content[1] % BLOCK) for node in nodes if isinstance(content := node.content, tuple)]
