"""A response body that survives broken connections, and that comes over several where the server has ranges.

The reader has one connection of its own, and does all the retrying. Helper threads fetch the pieces ahead of it into
memory, once each. Whatever a helper fails to get, the reader asks for itself.
"""

import contextlib
import queue
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from requests import Response

from imgbuild.system import limits, threads, web

LARGE = 8 << 20  # Anything smaller comes over one connection.
PIECE_SIZES = (2 << 20, 8 << 20)
CHUNK = 1 << 18


@dataclass(frozen=True)
class Resource:
    request: Callable[[dict[str, str]], Response]  # Sends one GET with these extra headers.
    check: Callable[[Response], object]  # Raises an Error unless the response is a success.
    say: Callable[[str], None]
    size: int | None = None  # What the caller expects.


class Body:
    def __init__(self, resource: Resource, start: int = 0) -> None:
        self._resource, self._patience = resource, web.Patience(resource.say)
        self.size, self._position = resource.size, start
        self._ahead: deque[_Piece] = deque()
        self._splitting = limits.connections() > 1
        # Our own connection: where its next byte belongs, and where its response ends, if before the body does.
        self._response: Response | None = None
        self._at = 0
        self._until: int | None = None
        self._connect()

    def read1(self, size: int) -> bytes:
        """Return up to `size` bytes, and none only at the end."""
        threads.checkpoint()
        self._plan()
        while self._ahead and (piece := self._ahead[0]).start <= self._position:
            if data := piece.take(size):
                self._hang_up()
                return self._advance(data)
            self._splitting &= not piece.refused
            self._ahead.popleft().release()
            self._plan()
        while self.size is None or self._position < self.size:
            if self._response is None or self._at == self._until:
                self._connect()
                continue
            started = time.monotonic()
            try:
                if data := self._receive(self._response, size):
                    return self._advance(data)
            except web.FAILURES as error:
                self._hang_up()
                self._patience.recover(error, started, more=f", from byte {self._position:,}")
        return b""

    def close(self) -> None:
        self._hang_up()
        while self._ahead:
            self._ahead.pop().release()

    def _advance(self, data: bytes) -> bytes:
        self._position += len(data)
        self._patience.progressed()
        return data

    def _receive(self, response: Response, size: int) -> bytes:
        behind = self._position - self._at  # A server without ranges starts again from the first byte.
        room = self._ahead[0].start - self._position if self._ahead else size
        data: bytes = response.raw.read1(min(behind or min(size, room), CHUNK))
        self._at += len(data)
        if not data:
            if self.size is not None:
                raise web.Interrupted("the connection was cut")
            self.size = self._position
        return b"" if behind else data

    def _connect(self) -> None:
        self._hang_up()
        end = self._ahead[0].start if self._ahead else None
        if end is None and (length := self._piece_size()):
            end = self._position + length
        response = self._patience.request(lambda: self._resource.request(_range(self._position, end)))
        if response.status_code == 416 and self._position:  # We have all that there is.
            response.close()
            self.size = self._position
            return
        self._resource.check(response)
        self._response, self._at, self._until = response, 0, None
        if span := _span(response):
            self._at, self._until, self.size = span
        elif response.status_code == 206:  # It does not say which range this is, so only the digest can tell.
            self._at, self._until, self._splitting = self._position, end, False
        else:
            length_text = response.headers.get("Content-Length", "")
            self.size = int(length_text) if length_text.isdecimal() else self.size
            self._splitting &= not (end or self._position) and response.headers.get("Accept-Ranges") == "bytes"
        if self._at > self._position or (self._until is not None and self._until <= self._position):
            raise web.Interrupted("the server sent another range than it was asked for")

    def _hang_up(self) -> None:
        if self._response is not None:
            self._response.close()
            self._response = None

    def _piece_size(self) -> int:
        """Return 0 if the body is not to be split."""
        if not self._splitting or self.size is None or self.size < LARGE:
            return 0
        return min(max(self.size // (2 * limits.MAX_CONNECTIONS), PIECE_SIZES[0]), PIECE_SIZES[1])

    def _plan(self) -> None:
        while (length := self._piece_size()) and self.size and len(_Piece.held) < limits.MAX_CONNECTIONS:
            own_end = self._until if self._response is not None and self._until else self._position + length
            start = self._ahead[-1].end if self._ahead else own_end
            if start >= self.size or not (piece := _Piece.begin(self._resource, start, min(start + length, self.size))):
                return
            self._ahead.append(piece)


class _Piece:
    held: "set[_Piece]" = set()  # noqa: RUF012  In the whole process, which bounds its threads and its memory.
    _lock = threading.Lock()

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        self.refused = False  # The server has answered, but not with this range.
        self._chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._rest = b""

    @classmethod
    def begin(cls, resource: Resource, start: int, end: int) -> "_Piece | None":
        with cls._lock:
            if len(cls.held) >= limits.connections():
                return None
            cls.held.add(piece := cls(start, end))
        if threads.start(lambda: piece._fetch(resource)):
            return piece
        piece.release()
        return None

    def release(self) -> None:
        self.held.discard(self)

    def take(self, size: int) -> bytes:
        """Wait for the next bytes. There are none once the piece is complete, or has failed."""
        while not self._rest:
            threads.checkpoint()
            with contextlib.suppress(queue.Empty):
                self._rest = self._chunks.get(timeout=threads.POLL_SECONDS)
                break
        data, self._rest = self._rest[:size], self._rest[size:]
        return data

    def _fetch(self, resource: Resource) -> None:
        # If the cause of a failure lasts, the reader meets it too, and reports it.
        with contextlib.suppress(Exception), resource.request(_range(self.start, self.end)) as response:
            self.refused = (_span(response) or [None])[0] != self.start
            left = 0 if self.refused else self.end - self.start
            while left and self in self.held and (data := response.raw.read1(min(left, CHUNK))):
                self._chunks.put(data)
                left -= len(data)
        self._chunks.put(b"")


def _range(start: int, end: int | None) -> dict[str, str]:
    return {"Range": f"bytes={start}-{end - 1 if end else ''}"} if start or end else {}


def _span(response: Response) -> tuple[int, int, int | None] | None:
    """Return where a partial response starts and ends, and the size of the whole."""
    found = re.fullmatch(r"bytes (\d{1,18})-(\d{1,18})/(?:(\d{1,18})|\*)", response.headers.get("Content-Range", ""))
    if response.status_code != 206 or not found:
        return None
    return int(found[1]), int(found[2]) + 1, int(found[3]) if found[3] else None
