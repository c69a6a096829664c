"""The one downloader, for registry blobs, published files and `fetch` steps."""

import hashlib
import time
from collections.abc import Callable
from pathlib import Path

import requests

from imgbuild.system import atomic, web

CHUNK = 1 << 20


class Download:
    """A response body that resumes when its connection drops.

    `request` sends the GET with the given extra headers, and raises an Error unless it succeeds.
    """

    def __init__(self, request: Callable[[dict[str, str]], requests.Response], say: Callable[[str], None]) -> None:
        self._request, self._say = request, say
        self._position = self._to_skip = 0
        self._response = request({})
        length = self._response.headers.get("Content-Length", "")
        self.size = int(length) if length.isdigit() else None

    def read(self, size: int, /) -> bytes:
        failures = 0
        while True:
            try:
                while self._to_skip and (skipped := self._response.raw.read(min(self._to_skip, CHUNK))):
                    self._to_skip -= len(skipped)
                data: bytes = self._response.raw.read(size)
            except web.FAILURES as error:
                if (failures := failures + 1) == web.ATTEMPTS:
                    raise
                self._say(f"{web.reason(error)}; resuming from byte {self._position:,}")
            else:
                self._position += len(data)
                return data
            self.close()
            time.sleep(web.FIRST_PAUSE * 2 ** (failures - 1))
            self._response = self._request({"Range": f"bytes={self._position}-"} if self._position else {})
            # A server that ignores ranges starts again from the first byte.
            self._to_skip = 0 if self._response.status_code == 206 else self._position

    def close(self) -> None:
        self._response.close()


class WrongDigest(Exception):
    """Its argument is the digest that the bytes really have."""


def save(
    read: Callable[[int], bytes],
    path: Path,
    digest: str,
    advance: Callable[[int], None],
    *,
    mode: int = 0o666,
    max_size: float = float("inf"),
) -> None:
    """Write a stream to `path`. If it has another digest, raise WrongDigest and leave `path` as it was."""
    hashed = hashlib.sha256()
    with atomic.replace(path, mode) as file:
        while file.tell() <= max_size and (chunk := read(CHUNK)):
            hashed.update(chunk)
            advance(file.write(chunk))
        if (found := f"sha256:{hashed.hexdigest()}") != digest:
            raise WrongDigest(found)
