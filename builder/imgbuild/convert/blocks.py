"""The data area of a squashfs: the live blocks of cached layers, copied without being decompressed."""

from __future__ import annotations

import errno
import io
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import BinaryIO

from imgbuild.convert.codec import BLOCK, Codec
from imgbuild.convert.layers import Packed
from imgbuild.convert.pack import UNCOMPRESSED, Packer, Run
from imgbuild.oci.merge import Node

COPY_CHUNK = 64 << 20
BUFFER = 1 << 20

Content = tuple[Packed, int, int] | bytes
"""A layer with a run's number and an offset in it, or the bytes of a file that the converter adds."""


@dataclass
class Layout:
    """Where each file's bytes are in the squashfs."""

    blocks: dict[Node[Content], Run] = field(default_factory=dict)
    tails: dict[Node[Content], tuple[int, int]] = field(default_factory=dict)
    """For a small file: its fragment's number, and its offset there."""
    fragments: list[Run] = field(default_factory=list)

    def place(self, run: Run, files: Iterable[tuple[Node[Content], int]]) -> None:
        fragment = len(self.fragments)
        for node, offset in files:
            if node.entry.size >= BLOCK:
                self.blocks[node] = run
                continue
            if len(self.fragments) == fragment:
                self.fragments.append(run)
            self.tails[node] = fragment, offset


def write_blocks(
    files: Iterable[Node[Content]], out: BinaryIO, base: int, codec: Codec, advance: Callable[[int], None]
) -> Layout:
    """Append the files' data to `out`, in which the squashfs starts at `base`."""
    users: dict[Packed, dict[int, list[tuple[Node[Content], int]]]] = defaultdict(lambda: defaultdict(list))
    added = []
    for node in files:
        if isinstance(node.content, tuple):
            layer, number, offset = node.content
            users[layer][number].append((node, offset))
        elif node.content:
            added.append((node, node.content))

    layout, mixed = Layout(), []
    for layer, by_run in users.items():
        extents: list[list[int]] = []
        position = out.tell() - base
        for number in sorted(by_run, key=lambda number: (layer.runs[number].start, number)):
            run = layer.runs[number]
            # A fragment that also holds a deleted file is not copied, or that file's bytes would ship.
            if sum({offset: node.entry.size for node, offset in by_run[number]}.values()) < run.size:
                mixed.append((layer, run, by_run[number]))
                continue
            layout.place(run._replace(start=position), by_run[number])
            stored = run.stored
            position += stored
            if extents and sum(extents[-1]) == run.start:
                extents[-1][1] += stored
            else:
                extents.append([run.start, stored])
        for start, length in extents:
            copy_range(layer.file, start, length, out, advance)

    position = out.tell() - base
    repacked: dict[int, list[tuple[Node[Content], int]]] = defaultdict(list)
    with Packer(out, codec) as packer:
        for layer, run, survivors in mixed:
            data = os.pread(layer.file.fileno(), run.stored, run.start)
            data = data if run.words[0] & UNCOMPRESSED else codec.decompress(data)
            for node, start in survivors:
                number, offset = packer.add_small(data[start : start + node.entry.size])
                repacked[number].append((node, offset))
        for node, data in added:
            number, offset = packer.add(io.BytesIO(data), len(data))
            repacked[number].append((node, offset))
        for number, run in enumerate(packer.finish()):
            layout.place(run._replace(start=position + run.start), repacked[number])
    return layout


def copy_range(source: BinaryIO, start: int, length: int, out: BinaryIO, advance: Callable[[int], None]) -> None:
    """Append part of one file to another, inside the kernel where the filesystems allow it."""
    out.flush()
    position, end = out.tell(), start + length
    in_kernel = hasattr(os, "copy_file_range")
    while start < end:
        done = 0
        if in_kernel:
            try:
                done = os.copy_file_range(source.fileno(), out.fileno(), min(end - start, COPY_CHUNK), start, position)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
            in_kernel = done > 0
        if not done:
            done = os.pwrite(out.fileno(), os.pread(source.fileno(), min(end - start, BUFFER), start), position)
        if not done:
            raise OSError(errno.EIO, "a file in the cache is shorter than its index says")
        start, position = start + done, position + done
        advance(done)
    out.seek(position)
