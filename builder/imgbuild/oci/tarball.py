"""The archives that a Dockerfile's ADD unpacks: tar files, plain or compressed, told by their content."""

import bz2
import contextlib
import lzma
from collections.abc import Iterator
from pathlib import Path

from imgbuild.oci import layer, tar
from imgbuild.oci.image import Readable

DAMAGE = (*layer.DAMAGE, lzma.LZMAError, tar.OverLimit, OSError)
MAX_SIZE = 1 << 40


def entries(path: Path) -> Iterator[tuple[tar.Entry, Readable | None]]:
    """Raises one of DAMAGE."""
    with path.open("rb") as file:
        magic = file.peek(6)
        if magic.startswith((b"BZh", b"\xfd7zXZ\0")):
            with (bz2.BZ2File if magic.startswith(b"BZh") else lzma.LZMAFile)(file) as stream:
                yield from tar.entries(stream, MAX_SIZE)
        else:
            yield from tar.entries(layer.decompressed(file), MAX_SIZE)


def is_tarball(path: Path) -> bool:
    with contextlib.suppress(*DAMAGE):
        return any(True for _ in entries(path))
    return False
