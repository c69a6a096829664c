"""HTTP sessions, and the one policy for retrying: for registries and for downloads."""

import contextlib
import re
import ssl
import time
import warnings
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3
from requests import Response

from imgbuild.system import limits, threads
from imgbuild.system.hosts import certificate_bundle, is_loopback

FAILURES = (requests.RequestException, urllib3.exceptions.HTTPError)
BUSY = (408, 429, 500, 502, 503, 504)
CONNECT_SECONDS = 15
STALL_SECONDS = 30  # A connection on which no byte moves for this long counts as broken.
# Without progress, a transfer ends after this many attempts, or before it would have waited this long.
ATTEMPTS = 6
MAX_WAIT_SECONDS = 140
FIRST_PAUSE = 0.5
LONGEST_PAUSE = 60

_reached: set[str] = set()  # The hosts that have answered this process.


class Interrupted(requests.ConnectionError):
    """A transfer has ended early, and is worth another attempt."""


class Session(requests.Session):
    """Streams every response, and bypasses proxies for loopback addresses."""

    def __init__(self, trust: str | bool | None = None) -> None:
        """`trust` is a CA bundle, or False to skip TLS verification."""
        super().__init__()
        self._trust = (certificate_bundle() or True) if trust is None else trust
        if trust is False:
            warnings.simplefilter("ignore", urllib3.exceptions.InsecureRequestWarning)
        for scheme in ("http://", "https://"):
            self.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=2 * limits.MAX_CONNECTIONS))
        # A checksum is of the file as stored, so no server may compress it on the way.
        self.headers.update({"Accept-Encoding": "identity", "User-Agent": "imgbuild"})

    def send_once(self, method: str, url: str, *, wait: float | None = None, **options: Any) -> Response:
        """Send a request without retrying. `wait` is how long its answer may take."""
        if is_loopback(_host(url)):
            options["proxies"] = {"no_proxy": "*", "http": "", "https": "", "all": ""}
        # urllib3 applies the first of the two to each write as well.
        timeout = (STALL_SECONDS if "data" in options else CONNECT_SECONDS, wait or STALL_SECONDS)
        response = self.request(method, url, stream=True, verify=self._trust, timeout=timeout, **options)
        _reached.update(map(_host, (url, response.url)))
        return response


class Patience:
    """Decides whether one transfer tries again, and waits before it does."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self.progressed()

    def progressed(self) -> None:
        """Start afresh, because the transfer has come further than ever."""
        self._failures, self._waited, self._timeout = 0, 0.0, float(STALL_SECONDS)

    def longer_timeout(self, more: float) -> float:
        """Return the time for an answer that the server must work for. It leaves room for one more attempt."""
        left = MAX_WAIT_SECONDS - self._waited - STALL_SECONDS - 5
        self._timeout = max(STALL_SECONDS, min(STALL_SECONDS + more, left))
        return self._timeout

    def request(self, attempt: Callable[[], Response]) -> Response:
        """Repeat `attempt` while the server is busy or the connection fails."""
        while True:
            started = time.monotonic()
            try:
                response = attempt()
            except FAILURES as error:
                self.recover(error, started)
                continue
            if response.status_code not in BUSY:
                return response
            asked = 0.0
            with contextlib.suppress(urllib3.exceptions.InvalidHeader, OverflowError):
                asked = urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
            if (pause := self._next_pause(asked)) is None:
                return response
            response.close()
            self._pause(pause, f"{response.status_code} {response.reason}")

    def recover(self, error: Exception, started: float, *, more: str = "") -> None:
        """Wait after an attempt that began at `started` and has failed. Raise its error if there will be no other."""
        self._waited += min(time.monotonic() - started, self._timeout)
        if not is_transient(error) or (pause := self._next_pause(0)) is None:
            raise error
        self._pause(pause, reason(error), more)

    def _next_pause(self, asked: float) -> float | None:
        pause: float = min(max(FIRST_PAUSE * 2**self._failures, asked), LONGEST_PAUSE)
        self._failures, self._waited, self._timeout = self._failures + 1, self._waited + pause, STALL_SECONDS
        return pause if self._failures < ATTEMPTS and self._waited + STALL_SECONDS <= MAX_WAIT_SECONDS else None

    def _pause(self, seconds: float, why: str, more: str = "") -> None:
        self._say(f"{why}; trying again in {seconds:g} s{more}")
        threads.sleep(seconds)


def is_transient(error: BaseException) -> bool:
    """Whether a connection was lost, or cannot be made to a host that has answered before.

    A host that has never answered is probably misspelt or out of reach, and waiting would not help.
    """
    causes = _causes(error)
    if any(isinstance(c, urllib3.exceptions.ConnectTimeoutError | urllib3.exceptions.ProxyError) for c in causes):
        return _host(getattr(getattr(error, "request", None), "url", "")) in _reached
    lost = (Interrupted, ConnectionError, TimeoutError, ssl.SSLEOFError, urllib3.exceptions.ProtocolError)
    return any(isinstance(cause, lost) for cause in causes)


def reason(error: BaseException) -> str:
    """The cause of a failed request in a few words, without the layers that requests wraps it in."""
    error = _causes(error)[-1]
    if isinstance(error, TimeoutError):
        return "timed out, with no byte moving"
    if isinstance(error, urllib3.exceptions.IncompleteRead):
        return "the connection was cut"
    text = getattr(error, "strerror", None) or re.sub(r"<[^>]*>:? ?", "", str(error)) or type(error).__name__
    return re.sub(r"\?\S+", "", text)  # A signed URL's query is a secret.


def _host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while cause := causes[-1].__cause__ or (None if causes[-1].__suppress_context__ else causes[-1].__context__):
        causes.append(cause)
    return causes
