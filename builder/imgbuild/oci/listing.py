"""A layer's entries, in a fraction of the memory that a list of `Entry` takes. An image can have millions."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from stat import S_IFDIR, S_IFREG
from typing import NamedTuple

from imgbuild.oci.tar import HARD_LINK, Entry

ROW = struct.Struct("<HHIIqQ")  # kind, mode, uid, gid, mtime, size
NEWLINE = ord("\n")
WHITEOUT = b".wh."
MAX_NAME = 255
MAX_SPAN_DEPTH = 64
_NO_PATH, _REST = (b"",), Entry(b"", 0)[7:]


class Span(NamedTuple):
    """Consecutive rows, and where their lines are in `Listing.paths`."""

    row: int
    offset: int
    end_row: int
    end_offset: int


@dataclass
class Listing:
    rows: bytes | bytearray = field(default_factory=bytearray)
    paths: bytes | bytearray = field(default_factory=bytearray)  # A line for each row.
    # By their rows, the entries that a row and a line cannot hold, such as links. Their rows have the kind 0.
    unusual: dict[int, Entry] = field(default_factory=dict)
    # By a directory's row, the entries that follow it and only add to it: each has a plain name, comes after its
    # parent, and is no hard link. A tree can put off reading those.
    spans: dict[int, Span] = field(default_factory=dict)
    _open: list[tuple[bytes, int, int]] = field(default_factory=list)  # Directories, and where their spans start.

    def __len__(self) -> int:
        return len(self.rows) // ROW.size

    def append(self, entry: Entry) -> None:
        path, kind, mode, uid, gid, mtime, size, target, device, xattrs = entry
        parent, _, name = path.removesuffix(b"/").rpartition(b"/")
        is_plain = kind != HARD_LINK and 0 < len(name) <= MAX_NAME and 0 not in name
        is_plain = is_plain and name not in (b".", b"..") and not name.startswith(WHITEOUT)
        is_plain = is_plain and (kind != S_IFDIR or path.count(b"/") < MAX_SPAN_DEPTH)
        while self._open and not (is_plain and self._open[-1][0] == parent):
            self._close_span()
        try:
            row = ROW.pack(kind, mode, uid, gid, mtime, size)
        except struct.error:
            row = b""
        if not (row and kind) or target or xattrs or device != (0, 0) or NEWLINE in path:
            self.unusual[len(self)] = entry
            path, row = b"", bytes(ROW.size)
        self.rows += row
        self.paths += path + b"\n"
        if is_plain and kind == S_IFDIR:
            self._open.append((entry.path.removesuffix(b"/"), len(self), len(self.paths)))

    def _close_span(self) -> None:
        _, row, offset = self._open.pop()
        if row < len(self):
            self.spans[row - 1] = Span(row, offset, len(self), len(self.paths))

    def finish(self) -> None:
        while self._open:
            self._close_span()
        self.paths = bytes(self.paths)

    @property
    def has_whiteouts(self) -> bool:
        return WHITEOUT in self.paths or any(WHITEOUT in entry.path for entry in self.unusual.values())

    def entry(self, row: int) -> Entry:
        """Return an entry that is not unusual, without its path."""
        return tuple.__new__(Entry, _NO_PATH + ROW.unpack_from(self.rows, row * ROW.size) + _REST)

    def __iter__(self) -> Iterator[Entry]:
        for row, line in enumerate(io.BytesIO(self.paths)):
            yield self.unusual.get(row) or self.entry(row)._replace(path=line[:-1])

    def with_paths(self, span: Span | None, *, skips_spans: bool) -> Iterator[tuple[int, bytes, Entry | None]]:
        """For each row, or each in `span`, yield its number, its path, and its entry unless it is a plain file's."""
        row, offset, end, _ = span or (0, 0, len(self), 0)
        (lines := io.BytesIO(self.paths)).seek(offset)
        while row < end:
            path = lines.readline()[:-1]
            if self.rows[row * ROW.size + 1] == S_IFREG >> 8:
                yield row, path, None
            else:
                entry = self.unusual.get(row) or self.entry(row)
                yield row, entry.path or path, entry
                if skips_spans and (inner := self.spans.get(row)):
                    row = inner.end_row - 1
                    lines.seek(inner.end_offset)
            row += 1
