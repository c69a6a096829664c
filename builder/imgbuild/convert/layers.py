"""The cache of compressed layers. Each is one file, named by the digest of the layer's tar stream:

blocks     squashfs data and fragment blocks, as `Packer` wrote them
index      the entries and runs, marshalled and deflated
trailer    where the index starts, its CRC-32, and MAGIC
"""

from __future__ import annotations

import contextlib
import marshal
import os
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from imgbuild import atomic, cache
from imgbuild.convert.codec import Codec
from imgbuild.convert.pack import Packer, Run
from imgbuild.oci.image import Layer, Readable
from imgbuild.oci.layer import Entry, read_layer

MAGIC = b"imgbuild layer 1"
TRAILER = struct.Struct("<QI16s")
MARSHAL_VERSION = 4

Place = tuple[int, int]
"""A run's number, and an offset in it."""


@dataclass(frozen=True, eq=False)
class Packed:
    """A compressed layer. Its file stays open, so another process may prune the cache at any time."""

    file: BinaryIO
    runs: list[Run]
    entries: list[tuple[Entry, Place | None]]


def _path(layer: Layer, codec: Codec) -> Path:
    return cache.folder("layers") / f"{layer.diff_id.removeprefix('sha256:')}.{codec.name}"


def cached(layer: Layer, codec: Codec, stack: contextlib.ExitStack) -> Packed | None:
    """The layer from the cache. An entry that is missing, cut short or of another format gives None."""
    try:
        file = stack.enter_context(_path(layer, codec).open("rb"))
        end = file.seek(-TRAILER.size, os.SEEK_END)
        start, checksum, magic = TRAILER.unpack(file.read())
        if magic != MAGIC or start > end:
            return None
        index = os.pread(file.fileno(), end - start, start)
    except OSError:
        return None
    if zlib.crc32(index) != checksum:
        return None
    runs, entries = marshal.loads(zlib.decompress(index))
    return Packed(file, list(map(Run._make, runs)), [(Entry._make(entry), place) for entry, place in entries])


def compress(layer: Layer, codec: Codec, stack: contextlib.ExitStack, advance: Callable[[int], None]) -> Packed:
    """Read a layer once, and leave it in the cache if its digests are right."""
    entries: list[tuple[Entry, Place | None]] = []
    with atomic.replace(_path(layer, codec), 0o600) as file, Packer(file, codec) as packer:

        def take(entry: Entry, content: Readable | None) -> None:
            entries.append((entry, None if content is None else packer.add(content, entry.size)))

        read_layer(layer, take, advance)
        runs = packer.finish()
        plain = [tuple(run) for run in runs], [(tuple(entry), place) for entry, place in entries]
        index = zlib.compress(marshal.dumps(plain, MARSHAL_VERSION), 1)
        file.write(index + TRAILER.pack(file.tell(), zlib.crc32(index), MAGIC))
        return Packed(stack.enter_context(os.fdopen(os.dup(file.fileno()), "rb")), runs, entries)
