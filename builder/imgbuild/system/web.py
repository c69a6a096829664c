"""HTTP sessions and retries, for registries and downloads."""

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

from imgbuild.system.hosts import certificate_bundle, is_loopback

TIMEOUT = (15, 120)  # Seconds to connect, and between two reads.
FAILURES = (requests.RequestException, urllib3.exceptions.HTTPError)
BUSY = (408, 429, 500, 502, 503, 504)
ATTEMPTS = 5
FIRST_PAUSE = 0.5
LONGEST_PAUSE = 60


class Session(requests.Session):
    """Streams every response, and bypasses proxies for loopback addresses."""

    def __init__(self, trust: str | bool | None = None) -> None:
        """`trust` is a CA bundle, or False to skip TLS verification."""
        super().__init__()
        self._trust = (certificate_bundle() or True) if trust is None else trust
        if trust is False:
            warnings.simplefilter("ignore", urllib3.exceptions.InsecureRequestWarning)
        # A checksum is of the file as stored, so no server may compress it on the way.
        self.headers.update({"Accept-Encoding": "identity", "User-Agent": "imgbuild"})

    def send_once(self, method: str, url: str, **options: Any) -> Response:
        """Send a request without retrying."""
        if is_loopback(urlsplit(url).netloc.rpartition("@")[2]):
            options["proxies"] = {"no_proxy": "*", "http": "", "https": "", "all": ""}
        return self.request(method, url, stream=True, verify=self._trust, **{"timeout": TIMEOUT, **options})

    def fetch(self, method: str, url: str, **options: Any) -> Response:
        return with_retries(lambda: self.send_once(method, url, **options))


def with_retries(attempt: Callable[[], Response], say: Callable[[str], None] | None = None) -> Response:
    """Retry with exponential backoff while the server is busy or drops the connection."""
    for number in range(ATTEMPTS - 1):
        pause = FIRST_PAUSE * 2**number
        try:
            response = attempt()
        except FAILURES as error:
            if not was_dropped(error):
                raise
            why = reason(error)
        else:
            if response.status_code not in BUSY:
                return response
            response.close()
            why = f"{response.status_code} {response.reason}"
            with contextlib.suppress(urllib3.exceptions.InvalidHeader, OverflowError):
                asked = urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
                pause = min(max(pause, asked), LONGEST_PAUSE)
        if say:
            say(f"{why}; trying again in {pause:g} s")
        time.sleep(pause)
    return attempt()


def was_dropped(error: BaseException) -> bool:
    """Whether a connection was made and then lost. One that cannot be made would fail again."""
    never_made = (urllib3.exceptions.ConnectTimeoutError, urllib3.exceptions.ProxyError)
    causes = _causes(error)
    lost = (ConnectionError, TimeoutError, ssl.SSLEOFError, urllib3.exceptions.ProtocolError)
    return any(isinstance(c, lost) for c in causes) and not any(isinstance(c, never_made) for c in causes)


def reason(error: BaseException) -> str:
    """The cause of a failed request in a few words, without the layers that requests wraps it in."""
    error = _causes(error)[-1]
    text = getattr(error, "strerror", None) or re.sub(r"<[^>]*>:? ?", "", str(error)) or type(error).__name__
    return re.sub(r"\?\S+", "", text)  # A signed URL's query is a secret.


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    return causes
