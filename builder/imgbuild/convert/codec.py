"""The two compressors of a squashfs. Both release the GIL, so threads use all cores."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import deflate
import zstandard

BLOCK = 1 << 17
GZIP_LEVEL = 2
ZSTD_LEVEL = 3
SAMPLE_STRIDE, DENSE = 61, 0.99
DAMAGE = (deflate.DeflateError, zstandard.ZstdError)
_per_thread = threading.local()


@dataclass(frozen=True)
class Codec:
    name: str  # part of the cache's file names, so it must change whenever the output does
    squashfs_id: int
    compress: Callable[[bytes], bytes]  # A result that is no shorter is not to be stored.
    decompress: Callable[[bytes], bytes]


def _zstd(data: bytes) -> bytes:
    if not hasattr(_per_thread, "zstd"):
        _per_thread.zstd = zstandard.ZstdCompressor(ZSTD_LEVEL)
    compressor: zstandard.ZstdCompressor = _per_thread.zstd
    return compressor.compress(data)


def _gzip(data: bytes) -> bytes:
    """Deflate is slowest on what is compressed already, such as a third of CUDA. zstd finds that out far sooner."""
    is_dense = all(len(_zstd(part)) >= DENSE * len(part) for part in (data[::SAMPLE_STRIDE], data))
    return data if is_dense else bytes(deflate.zlib_compress(data, GZIP_LEVEL))


CODECS = {
    "gzip": Codec(
        f"gzip{GZIP_LEVEL}",
        squashfs_id=1,
        compress=_gzip,
        decompress=lambda data: bytes(deflate.zlib_decompress(data, BLOCK)),
    ),
    "zstd": Codec(f"zstd{ZSTD_LEVEL}", squashfs_id=6, compress=_zstd, decompress=zstandard.decompress),
}
