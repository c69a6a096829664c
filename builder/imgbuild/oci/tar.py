"""Reads a tar stream. tarfile is several times slower on small files, and stops silently at a bad header.

An entry is a header of 512 bytes, then its content, padded to a multiple of 512. Headers of these types describe
the entry that follows them: x (PAX records, each "LENGTH KEY=VALUE\\n"), L (its name) and K (its link's target).
A sparse file stores only its extents; their map is in the header (type S), in PAX records, or before the content.
"""

import struct
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from stat import S_IFBLK, S_IFCHR, S_IFDIR, S_IFIFO, S_IFLNK, S_IFREG
from typing import NamedTuple

from imgbuild.oci.image import Readable

RECORD = 512
MAX_ENTRIES = 5_000_000
MAX_HEADER = 16 << 20
MAX_HEADERS = 1 << 30  # for all extended headers of a layer, since their content stays in memory
MAX_CACHED = 20_000
HARD_LINK = 0  # An entry's kind is this, or one of `stat.S_IF*`.
KINDS = {b"1": HARD_LINK, b"2": S_IFLNK, b"3": S_IFCHR, b"4": S_IFBLK, b"5": S_IFDIR, b"6": S_IFIFO}
# name, mode, uid, gid, size, mtime, checksum, type, target, magic, major, minor, prefix of the name
HEADER = struct.Struct("100s8s8s8s12s12s8sc100s6s66x8s8s155s12x")
USTAR = b"ustar\0"
XATTR = b"SCHILY.xattr."
_END = bytes(RECORD)


class Entry(NamedTuple):
    path: bytes
    kind: int
    mode: int = 0o755
    uid: int = 0
    gid: int = 0
    mtime: int = 0
    size: int = 0
    target: bytes = b""
    device: tuple[int, int] = (0, 0)
    xattrs: tuple[tuple[bytes, bytes], ...] = ()


class OverLimit(Exception):
    """Its argument names the limit that a stream exceeds."""


Records = list[tuple[bytes, bytes]]


def entries(stream: Readable, max_size: int) -> Iterator[tuple[Entry, Readable | None]]:
    """Yield each entry and its content, which must be read to its end. Damage raises ValueError or EOFError."""
    records: Records = []
    numbers, sums = _Cache(_number), _Cache(_stated_sum)
    count = unpacked = extended = 0
    while (header := stream.read(RECORD)) and header != _END:
        if len(header) < RECORD:
            raise ValueError("a tar header is not valid")
        path, mode, uid, gid, length, mtime, check, flag, target, magic, major, minor, prefix = HEADER.unpack(header)
        # The low half of Adler-32 is the sum of the bytes plus one, modulo 65521, and far quicker than sum().
        is_whole = zlib.adler32(header) & 0xFFFF == (sums[check] + 1) % 65521
        if not is_whole and sums[check] != sum(struct.unpack("512b", header)):  # Old programs add signed bytes.
            raise ValueError("a tar header is not valid")
        stored = numbers[length]
        if flag in b"xXgLK":
            extended += RECORD + stored
            if not 0 <= stored <= MAX_HEADER or extended > MAX_HEADERS:
                raise OverLimit(f"{MAX_HEADER >> 20} MiB for a header, or {MAX_HEADERS >> 30} GiB for all of them")
            records += _records(flag, exactly(stream, stored + -stored % RECORD)[:stored])
            continue
        path, kind = path.partition(b"\0")[0], KINDS.get(flag, S_IFREG)
        if prefix[0] and magic == USTAR:
            path = prefix.partition(b"\0")[0] + b"/" + path
        device = (_number(major), _number(minor)) if flag in b"34" else (0, 0)
        target = target.partition(b"\0")[0] if target[0] else b""
        fields = path, kind, numbers[mode], numbers[uid], numbers[gid], numbers[mtime], stored, target, device, ()
        entry = tuple.__new__(Entry, fields)  # Three times as quick as calling the class.
        if records or not 0 <= entry.mode <= 0o7777:
            entry = _with_records(entry, dict(records))
            stored = entry.size
        if flag == b"\0" and entry.path.endswith(b"/"):
            entry = entry._replace(kind=S_IFDIR)
        content = stream
        if entry.kind != S_IFREG:
            entry, stored = entry._replace(size=0), 0
        elif stored < 0:
            raise ValueError("a tar header is not valid")
        elif flag == b"S" or (records and any(key.startswith(b"GNU.sparse.") for key, _ in records)):
            content = _Sparse(stream, header, records, stored)
            entry = entry._replace(size=content.size)
        count, unpacked = count + 1, unpacked + RECORD + entry.size
        if count > MAX_ENTRIES:
            raise OverLimit(f"{MAX_ENTRIES:,} entries")
        if unpacked > max_size:
            raise OverLimit(f"{max_size >> 30:,} GiB unpacked, which its stored size allows")
        yield entry, content if entry.size else None
        # Some builders end the stream with the last byte of the last file.
        stream.read(-stored % RECORD)
        records = []
    if records:
        raise EOFError("it ends in the middle of a header")
    for _ in range(0, MAX_HEADERS, MAX_HEADER):
        if not (rest := stream.read(MAX_HEADER)):
            return
        if rest.count(0) != len(rest):
            raise ValueError("a tar header is not valid")
    raise OverLimit(f"{MAX_HEADERS >> 30} GiB of padding")


def exactly(stream: Readable, size: int) -> bytes:
    data = stream.read(size)
    if len(data) != size:
        raise EOFError("it ends in the middle of a file")
    return data


def _stated_sum(field: bytes) -> int:
    """Return what a header's bytes add up to, by its checksum, which counts its own field as spaces."""
    return _number(field) + sum(field) - 8 * ord(" ")


def _number(field: bytes) -> int:
    if field[0] & 0x80:  # Base 256, where octal has no room.
        return int.from_bytes(field, signed=True) if field[0] == 0xFF else int.from_bytes(field[1:])
    try:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        raise ValueError("a tar header is not valid") from None


class _Cache(dict[bytes, int]):
    """A header's numbers repeat, so most need not be parsed."""

    def __init__(self, parse: Callable[[bytes], int]) -> None:
        self._parse = parse

    def __missing__(self, field: bytes) -> int:
        if len(self) > MAX_CACHED:
            self.clear()
        self[field] = number = self._parse(field)
        return number


def _records(flag: bytes, data: bytes) -> Records:
    if flag in b"LK":
        return [(b"path" if flag == b"L" else b"linkpath", data.partition(b"\0")[0])]
    records, start = [], 0
    while flag != b"g" and start < len(data):  # Container runtimes ignore global records too.
        space = data.find(b" ", start, start + 20)
        end = start + int(data[start:space]) if space > start else start
        key, equals, value = data[space + 1 : end].partition(b"=")
        if not space < end <= len(data) or not equals or not value.endswith(b"\n"):
            raise ValueError("a PAX header is not valid")
        records.append((key, value[:-1]))
        start = end
    return records


def _with_records(entry: Entry, records: dict[bytes, bytes]) -> Entry:
    def number(key: bytes, default: int) -> int:
        return int(value.partition(b".")[0]) if (value := records.get(key)) else default

    return entry._replace(
        path=records.get(b"GNU.sparse.name") or records.get(b"path") or entry.path,
        mode=entry.mode & 0o7777,
        uid=number(b"uid", entry.uid),
        gid=number(b"gid", entry.gid),
        mtime=number(b"mtime", entry.mtime),
        size=number(b"size", entry.size),
        target=records.get(b"linkpath") or entry.target,
        xattrs=tuple((key[len(XATTR) :], value) for key, value in records.items() if key.startswith(XATTR)),
    )


class _Sparse:
    """A sparse file's content, with zeros between its extents."""

    def __init__(self, stream: Readable, header: bytes, records: Records, stored: int) -> None:
        self._stream = stream
        self._position = 0
        named = dict(records)
        self.size = int(named.get(b"GNU.sparse.realsize") or named.get(b"GNU.sparse.size") or 0)
        if header[156:157] == b"S":
            self.size, numbers = _number(header[483:495]), self._map_in_headers(header)
        elif named.get(b"GNU.sparse.major") == b"1":
            numbers, used = self._map_before_content()
            stored -= used
        elif listed := named.get(b"GNU.sparse.map"):
            numbers = list(map(int, listed.split(b",")))
        else:
            numbers = [int(value) for key, value in records if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes")]
        pairs = zip(numbers[::2], numbers[1::2], strict=False)
        self._extents = deque((start, start + length) for start, length in pairs if length)
        edges = [0, *(edge for extent in self._extents for edge in extent), self.size]
        if edges != sorted(edges) or sum(end - start for start, end in self._extents) != stored:
            raise ValueError("the map of a sparse file is not valid")

    def _map_in_headers(self, header: bytes) -> list[int]:
        fields, more = bytearray(header[386:482]), header[482]
        while more and len(fields) < MAX_HEADER:
            record = exactly(self._stream, RECORD)
            fields += record[:504]
            more = record[504]
        return [_number(bytes(fields[start : start + 12])) for start in range(0, len(fields), 12)]

    def _map_before_content(self) -> tuple[list[int], int]:
        text = bytearray(exactly(self._stream, RECORD))
        wanted, lines = 1 + 2 * int(text.partition(b"\n")[0]), text.count(b"\n")
        while lines < wanted and len(text) < MAX_HEADER:
            text += (record := exactly(self._stream, RECORD))
            lines += record.count(b"\n")
        return list(map(int, text.split(b"\n")[1:wanted])), len(text)

    def read(self, size: int, /) -> bytes:
        pieces, stop = [], min(self._position + size, self.size)
        while self._position < stop:
            start, end = self._extents[0] if self._extents else (stop, stop)
            if self._position < start:
                pieces.append(bytes(min(start, stop) - self._position))
            else:
                pieces.append(exactly(self._stream, min(end, stop) - self._position))
                if end <= stop:
                    self._extents.popleft()
            self._position += len(pieces[-1])
        return b"".join(pieces)
