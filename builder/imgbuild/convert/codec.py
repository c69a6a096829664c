"""The two compressors of a squashfs. Both release the GIL, so threads use all cores."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import deflate
import zstandard

BLOCK = 1 << 17
GZIP_LEVEL = 2
ZSTD_LEVEL = 3
DAMAGE = (deflate.DeflateError, zstandard.ZstdError)
_per_thread = threading.local()


@dataclass(frozen=True)
class Codec:
    name: str  # part of the cache's file names, so it must change whenever the output does
    squashfs_id: int
    compress: Callable[[bytes], bytes]
    decompress: Callable[[bytes], bytes]


def _zstd(data: bytes) -> bytes:
    if not hasattr(_per_thread, "zstd"):
        _per_thread.zstd = zstandard.ZstdCompressor(ZSTD_LEVEL)
    compressor: zstandard.ZstdCompressor = _per_thread.zstd
    return compressor.compress(data)


CODECS = {
    "gzip": Codec(
        f"gzip{GZIP_LEVEL}",
        squashfs_id=1,
        compress=lambda data: bytes(deflate.zlib_compress(data, GZIP_LEVEL)),
        decompress=lambda data: bytes(deflate.zlib_decompress(data, BLOCK)),
    ),
    "zstd": Codec(f"zstd{ZSTD_LEVEL}", squashfs_id=6, compress=_zstd, decompress=zstandard.decompress),
}
