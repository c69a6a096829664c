"""HTTP, as registries and downloads both need it."""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3

from imgbuild.oci.reference import is_loopback

TIMEOUT = (15, 120)
"""Seconds to connect, and between two reads."""
FAILURES = (requests.RequestException, urllib3.exceptions.HTTPError)


class Session(requests.Session):
    """Streams every answer, retries what may pass, and reaches this machine without a proxy."""

    def __init__(self) -> None:
        super().__init__()
        retry = urllib3.Retry(
            total=3,
            connect=0,
            other=0,
            backoff_factor=0.5,
            status_forcelist=(429, 500, 502, 503, 504),
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        for scheme in ("http://", "https://"):
            self.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
        # A checksum is of the file as stored, so no server may compress it on the way.
        self.headers.update({"Accept-Encoding": "identity", "User-Agent": "imgbuild"})

    def fetch(self, method: str, url: str, **options: Any) -> requests.Response:
        if is_loopback(urlsplit(url).netloc.rpartition("@")[2]):
            options["proxies"] = {"no_proxy": "*", "http": "", "https": "", "all": ""}
        if not os.environ.get("REQUESTS_CA_BUNDLE") and (bundle := certificate_bundle()):
            options["verify"] = bundle
        return self.request(method, url, stream=True, timeout=TIMEOUT, **options)


def certificate_bundle() -> str | None:
    """The file of certificate authorities that this machine trusts, a company's own included."""
    named = [os.environ.get(name) for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")]
    usual = [
        "/etc/ssl/certs/ca-certificates.crt",
        "/etc/pki/tls/certs/ca-bundle.crt",
        "/etc/ssl/ca-bundle.pem",
    ]
    return next((path for path in (*named, *usual) if path and os.access(path, os.R_OK)), None)


def reason(error: BaseException) -> str:
    """The cause of a failed request in a few words, without the layers that requests wraps it in."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or re.sub(r"<[^>]*>:? ?", "", str(error)) or type(error).__name__
