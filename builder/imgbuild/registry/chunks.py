"""One blob's upload. A large one goes in chunks, so that a broken connection costs only what the registry lacks."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO
from urllib.parse import urljoin

from requests import Response

from imgbuild.errors import Error
from imgbuild.registry.connection import Connection
from imgbuild.system import threads, web

UPLOADS = "blobs/uploads/"
FIRST_CHUNK = 8 << 20
MIN_CHUNK = 5 << 20  # Registries that keep their blobs in S3 may take no less.
MAX_CHUNK = 256 << 20
QUICK_SECONDS = 10  # After a chunk that took less, the next is twice as large.
COMMIT_BYTES_PER_SECOND = 20_000_000  # How fast a registry is expected to check and store a finished blob, at least.
WRITE_SIZE = 64 << 10
BINARY = {"Content-Type": "application/octet-stream"}


class BlobUpload:
    def __init__(self, connection: Connection, file: BinaryIO, digest: str, advance: Callable[[int], None]) -> None:
        self._connection, self._file, self._digest, self._advance = connection, file, digest, advance
        self._patience = web.Patience(connection.say)
        self._size = file.seek(0, os.SEEK_END)
        self._location = ""
        self._offset = self._furthest = self._reported = 0
        self._chunk, self._min_chunk = FIRST_CHUNK, MIN_CHUNK
        self._in_chunks, self._attempts, self._committing = True, 0, False

    def send(self) -> Response:
        """Return the registry's last answer."""
        return self._patience.request(self._attempt)

    def _attempt(self) -> Response:
        self._attempts += 1
        if self._committing:  # Perhaps only its answer was lost.
            answer = self._connection.send_once("HEAD", f"blobs/{self._digest}", allow_redirects=False)
            if answer.ok or answer.status_code in web.BUSY:
                return answer
            answer.close()
            self._committing = False
        if self._location:
            self._chunk = max(self._chunk // 2, self._min_chunk)
            if (answer := self._resume()).status_code in web.BUSY:
                return answer
            answer.close()
        resumed = bool(self._location)
        if not (answer := self._upload()).ok and answer.status_code not in web.BUSY and self._location:
            if resumed and answer.status_code in (400, 404, 416):
                answer.close()
                self._location = ""
                raise web.Interrupted("the registry has dropped the upload")
            if self._is_chunked:  # Some registries take none, and others only small ones.
                answer.close()
                cancel(self._connection, self._location)
                self._in_chunks, self._location = False, ""
                return self._upload()
        return answer

    @property
    def _is_chunked(self) -> bool:
        return self._in_chunks and self._size > FIRST_CHUNK

    def _resume(self) -> Response:
        """Ask how much has arrived. Docker's registry 2 drops an upload once a chunk has come only in part."""
        answer = self._connection.send_once("GET", self._location)
        if self._is_chunked and answer.ok and (offset := _offset(answer)) is not None and offset <= self._size:
            self._moved_to(offset, answer)
        elif answer.status_code not in web.BUSY:
            self._location = ""
        return answer

    def _upload(self) -> Response:
        if not self._location:
            if not (answer := self._connection.send_once("POST", UPLOADS)).ok:
                return answer
            answer.close()
            self._location, self._offset = location(answer), 0
            if (stated := answer.headers.get("OCI-Chunk-Min-Length", "")).isdecimal():
                self._min_chunk = max(int(stated), MIN_CHUNK)
                self._chunk = max(self._chunk, self._min_chunk)
        while self._is_chunked and self._offset < self._size:
            if not (answer := self._send_chunk()).ok:
                return answer
        self._committing = True
        url = f"{self._location}{'&' if '?' in self._location else '?'}digest={self._digest}"
        wait = self._patience.longer_timeout(self._size / COMMIT_BYTES_PER_SECOND)
        rest = _Slice(self._file, self._offset, self._size, self._report) if self._offset < self._size else b""
        return self._connection.send_once("PUT", url, data=rest, headers=BINARY, wait=wait)

    def _send_chunk(self) -> Response:
        started, end = time.monotonic(), min(self._offset + self._chunk, self._size)
        # Proxies and firewalls cut connections that have lasted long or carried much, so each chunk gets a new one.
        headers = BINARY | {"Content-Range": f"{self._offset}-{end - 1}", "Connection": "close"}
        chunk = _Slice(self._file, self._offset, end, self._report)
        if (answer := self._connection.send_once("PATCH", self._location, data=chunk, headers=headers)).ok:
            answer.close()
            self._moved_to(end, answer)
            if self._attempts == 1 and time.monotonic() - started < QUICK_SECONDS:
                self._chunk = max(min(2 * self._chunk, MAX_CHUNK), self._min_chunk)
        return answer

    def _moved_to(self, offset: int, answer: Response) -> None:
        self._offset = offset
        self._location = location(answer) if "Location" in answer.headers else self._location
        if offset > self._furthest:
            self._furthest = offset
            self._patience.progressed()

    def _report(self, position: int) -> None:
        """Count each byte once, even if it is sent again."""
        if position > self._reported:
            self._advance(position - self._reported)
            self._reported = position


def location(response: Response) -> str:
    if not (found := response.headers.get("Location")):
        raise web.Interrupted(f"the registry started an upload, and did not say where to: {response.status_code}")
    return urljoin(response.url, found)


def cancel(connection: Connection, upload: str) -> None:
    with contextlib.suppress(*web.FAILURES, Error):
        connection.send_once("DELETE", upload, wait=5).close()


def _offset(status: Response) -> int | None:
    """Registries write "0-0" for an empty upload as well as for one byte. We never send one byte."""
    found = re.fullmatch(r"(?:bytes=)?0-(-1|\d{1,18})", status.headers.get("Range", ""))
    return None if not found else int(found[1]) + 1 if found[1] != "0" else 0


class _Slice:
    """A part of a file, as a request's body. Each iteration reads it anew, so a request can be repeated."""

    def __init__(self, file: BinaryIO, start: int, end: int, report: Callable[[int], None]) -> None:
        self._file, self._start, self._end, self._report = file, start, end, report

    def __len__(self) -> int:
        return self._end - self._start

    def __iter__(self) -> Iterator[bytes]:
        position = self._file.seek(self._start)
        while data := self._file.read(min(WRITE_SIZE, self._end - position)):
            threads.checkpoint()
            yield data
            self._report(position := position + len(data))
