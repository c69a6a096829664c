"""Reading one layer as it streams in: decompressed, checked against its digests, entry by entry."""

from __future__ import annotations

import hashlib
import stat
import tarfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, cast

import zstandard
from isal import igzip, isal_zlib

from imgbuild.errors import Error
from imgbuild.oci.image import Layer, Readable

CHUNK = 1 << 20
MAX_ENTRIES = 20_000_000
MAX_HEADER = 16 << 20
HARD_LINK = 0
"""The kind of an entry that is another name for an earlier one. Other kinds are `stat.S_IF*`."""
KINDS = {
    tarfile.DIRTYPE: stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.LNKTYPE: HARD_LINK,
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
}
XATTR = "SCHILY.xattr."
DAMAGE: tuple[Any, ...] = (
    tarfile.TarError,
    EOFError,
    igzip.BadGzipFile,
    isal_zlib.error,
    zstandard.ZstdError,
    ValueError,
    OverflowError,
)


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


class _Hashed:
    """A stream that is hashed as it is read, and whose start can be looked at first."""

    def __init__(self, stream: Readable, advance: Callable[[int], None], hashing: bool) -> None:
        self._stream = stream
        self._advance = advance
        self._hash = hashlib.sha256() if hashing else None
        self._buffer = b""
        self._used = 0
        self._position = 0

    def peek(self) -> bytes:
        if self._used == len(self._buffer):
            self._buffer, self._used = self._stream.read(CHUNK), 0
            self._advance(len(self._buffer))
            if self._hash:
                self._hash.update(self._buffer)
        return self._buffer

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_HEADER:
            raise ValueError(f"a header is over the limit of {MAX_HEADER >> 20} MiB")
        pieces = []
        while size and self.peek():
            piece = self._buffer[self._used : self._used + size]
            self._used += len(piece)
            self._position += len(piece)
            size -= len(piece)
            pieces.append(piece)
        return b"".join(pieces)

    def readinto(self, buffer: memoryview) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise ValueError("an entry points backwards")
        while self.read(min(position - self._position, CHUNK)):
            pass

    def seekable(self) -> bool:
        return True

    def finish(self) -> str:
        while self.read(CHUNK):
            pass
        return f"sha256:{self._hash.hexdigest()}" if self._hash else ""


def read_layer(layer: Layer, take: Callable[[Entry, Readable | None], None], advance: Callable[[int], None]) -> None:
    """Give each entry to `take`, with its content if it has any. Nothing is to be trusted until this returns."""
    name = layer.digest or layer.diff_id
    with layer.open() as stream:
        stored = _Hashed(stream, advance, layer.digest not in (None, layer.diff_id))
        try:
            plain = _Hashed(_decompressed(stored), lambda size: None, True)
            for entry, content in _entries(plain):
                take(entry, content)
            diff_id = plain.finish()
        except DAMAGE as error:
            raise Error(f"the layer {name} is truncated or damaged: {error}") from error
        if (digest := stored.finish()) and digest != layer.digest:
            raise Error(f"the layer {name} is damaged: its bytes have the digest {digest}")
    if diff_id != layer.diff_id:
        raise Error(f"the layer {name} is damaged: it unpacks to the digest {diff_id}, not {layer.diff_id}")


def decompressed(stream: Readable) -> Readable:
    return _decompressed(_Hashed(stream, lambda size: None, False))


def _decompressed(stored: _Hashed) -> Readable:
    magic = stored.peek()[:4]
    if magic.startswith(b"\x1f\x8b\x08"):
        return cast(Readable, igzip.IGzipFile(fileobj=stored, mode="rb"))  # type: ignore[no-untyped-call]
    if magic == b"\x28\xb5\x2f\xfd" or magic[1:] == b"\x2a\x4d\x18":  # A frame, or a skippable frame.
        return zstandard.ZstdDecompressor().stream_reader(cast(IO[bytes], stored), read_across_frames=True)
    return stored


def _entries(plain: _Hashed) -> Iterator[tuple[Entry, Readable | None]]:
    if not plain.peek():
        return
    with tarfile.TarFile(fileobj=cast(IO[bytes], plain), encoding="utf-8", errors="surrogateescape") as tar:
        for _ in range(MAX_ENTRIES):
            if (member := tar.next()) is None:
                break
            tar.members.clear()  # type: ignore[attr-defined]
            kind = KINDS.get(member.type, stat.S_IFREG)
            size = member.size if kind == stat.S_IFREG else 0
            headers = member.pax_headers.items()
            entry = Entry(
                _bytes(member.name),
                kind,
                member.mode & 0o7777,
                member.uid,
                member.gid,
                int(member.mtime),
                size,
                _bytes(member.linkname),
                (member.devmajor, member.devminor),
                tuple((_bytes(key[len(XATTR) :]), _bytes(value)) for key, value in headers if key.startswith(XATTR)),
            )
            yield entry, (tar.extractfile(member) if member.issparse() else plain) if size else None
        else:
            raise ValueError(f"it has more entries than the limit of {MAX_ENTRIES:,}")
    # tarfile takes a bad header for the end of the archive, which would lose the rest without a word.
    while rest := plain.read(CHUNK):
        if rest.strip(b"\0"):
            raise ValueError("a tar header is not valid")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
