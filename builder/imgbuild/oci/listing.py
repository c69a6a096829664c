"""A layer's entries, in a fraction of the memory that a list of `Entry` takes. An image can have millions."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from stat import S_IFREG

from imgbuild.oci.tar import Entry

ROW = struct.Struct("<HHIIqQ")  # kind, mode, uid, gid, mtime, size
NEWLINE = ord("\n")
_NO_PATH, _REST = (b"",), Entry(b"", 0)[7:]


@dataclass
class Listing:
    rows: bytes | bytearray = field(default_factory=bytearray)
    paths: bytes | bytearray = field(default_factory=bytearray)  # A line for each row.
    # By their rows, the entries that a row and a line cannot hold, such as links. Their rows have the kind 0.
    unusual: dict[int, Entry] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows) // ROW.size

    def append(self, entry: Entry) -> None:
        path, kind, mode, uid, gid, mtime, size, target, device, xattrs = entry
        try:
            row = ROW.pack(kind, mode, uid, gid, mtime, size)
        except struct.error:
            row = b""
        if not (row and kind) or target or xattrs or device != (0, 0) or NEWLINE in path:
            self.unusual[len(self)] = entry
            path, row = b"", bytes(ROW.size)
        self.rows += row
        self.paths += path + b"\n"

    def entry(self, row: int) -> Entry:
        """Return an entry that is not unusual, without its path."""
        return tuple.__new__(Entry, _NO_PATH + ROW.unpack_from(self.rows, row * ROW.size) + _REST)

    def __iter__(self) -> Iterator[Entry]:
        for row, line in enumerate(io.BytesIO(self.paths)):
            yield self.unusual.get(row) or self.entry(row)._replace(path=line[:-1])

    def with_paths(self) -> Iterator[tuple[int, bytes, Entry | None]]:
        """Yield each row's number and path, and its entry unless it is a plain file's."""
        for row, (line, fields) in enumerate(zip(io.BytesIO(self.paths), ROW.iter_unpack(self.rows), strict=True)):
            if fields[0] == S_IFREG:
                yield row, line[:-1], None
            elif unusual := self.unusual.get(row):
                yield row, unusual.path, unusual
            else:
                yield row, line[:-1], self.entry(row)
