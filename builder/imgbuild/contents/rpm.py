"""The headers in rpm's database, which is in SQLite, in Berkeley DB up to EL8, or in rpm's own format on SUSE."""

import contextlib
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from imgbuild.oci.files import Files

DATABASE_DIRECTORIES = ("/usr/lib/sysimage/rpm", "/var/lib/rpm")
MAX_DATABASE = 1 << 30
NAMING = (1000, 1001, 1002, 1022)  # The tags of the name, the version, the release and the architecture.
EPOCH, PROVIDES, REQUIRES, INDEXES, NAMES, DIRECTORIES = 1003, 1047, 1049, 1116, 1117, 1118
INTEGERS = 4  # The type of a tag. The others that we read are text.


def headers(files: Files) -> Iterator[dict[int, list[Any]]]:
    """Yield each package's tags. A damaged database gives those that come before the damage."""
    readers = {"rpmdb.sqlite": _sqlite, "Packages.db": _ndb, "Packages": _berkeley}
    for path, read in ((f"{place}/{name}", read) for place in DATABASE_DIRECTORIES for name, read in readers.items()):
        if data := files.read(path, MAX_DATABASE):
            with contextlib.suppress(struct.error, ValueError, IndexError):
                yield from map(_tags, read(data))
            return


def _tags(header: bytes) -> dict[int, list[Any]]:
    (count,) = struct.unpack_from(">I", header)
    store, tags = header[8 + 16 * count :], defaultdict[int, list[Any]](list)
    for tag, kind, offset, items in struct.iter_unpack(">4I", header[8 : 8 + 16 * count]):
        if tag in (*NAMING, EPOCH, PROVIDES, REQUIRES, INDEXES, NAMES, DIRECTORIES):
            if kind == INTEGERS:
                tags[tag] = list(struct.unpack_from(f">{items}I", store, offset))
            else:
                tags[tag] = [
                    text.decode(errors="surrogateescape") for text in store[offset:].split(b"\0", items)[:items]
                ]
    return tags


def _sqlite(data: bytes) -> Iterator[bytes]:
    import sqlite3

    with contextlib.closing(sqlite3.connect(":memory:")) as database, contextlib.suppress(sqlite3.Error):
        database.deserialize(data[:18] + b"\1\1" + data[20:])  # In memory, it can have no write-ahead log.
        yield from (blob for (blob,) in database.execute("SELECT blob FROM Packages"))


def _ndb(data: bytes) -> Iterator[bytes]:
    """Pages of slots come first. Each slot names a block of 16 bytes, where a header follows its length."""
    (pages,) = struct.unpack_from("<I", data, 12)
    for _, number, block, _ in struct.iter_unpack("<4I", data[32 : pages * 4096]):
        if number:
            (length,) = struct.unpack_from("<I", data, block * 16 + 12)
            yield data[block * 16 + 16 : block * 16 + 16 + length]


def _berkeley(data: bytes) -> Iterator[bytes]:
    """A header is too large for a hash page, so each is a chain of overflow pages."""
    (size,) = struct.unpack_from("<I", data, 20)
    pages = {start // size: struct.unpack_from("<8xII2xHxB", data, start) for start in range(size, len(data), size)}
    overflow = {number: page for number, page in pages.items() if page[3] == 7}
    for number in [number for number, page in overflow.items() if not page[0]]:
        header = b""
        while page := overflow.pop(number, None):
            header, number = header + data[number * size + 26 : number * size + 26 + page[2]], page[1]
        yield header
