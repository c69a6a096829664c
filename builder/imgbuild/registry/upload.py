"""Uploads blobs and manifests to a registry."""

import contextlib
import io
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urljoin

import requests

from imgbuild.errors import Error
from imgbuild.oci.image import digest_of
from imgbuild.oci.manifest import Descriptor
from imgbuild.oci.reference import Reference
from imgbuild.progress import SILENT, Progress
from imgbuild.registry.credentials import Access
from imgbuild.registry.repository import Repository
from imgbuild.system import web

UPLOADS = "blobs/uploads/"
# Seconds for each write, and for the registry to store a large blob before it answers.
COMMIT_TIMEOUT = (web.TIMEOUT[1], 1800)


class Uploader:
    def __init__(self, reference: Reference, access: Access, progress: Progress = SILENT) -> None:
        self.reference = reference
        self.repository = Repository(reference, access, progress, push=True)
        self._connection = self.repository.connection

    def _reporting(self) -> contextlib.AbstractContextManager[None]:
        return self._connection.reporting(f"cannot push {self.reference}")

    def check_rights(self) -> None:
        """Check for push rights by starting an upload: a token may carry fewer rights than were requested."""
        try:
            with self._connection.reporting(f"cannot reach {self.reference.host}"):
                self._cancel(self._connection.expect(self._connection.request("POST", UPLOADS), "an upload"))
        except Error as error:
            error.summary = f"cannot push to {self.reference.repository}: {error.summary}"
            raise

    def _cancel(self, upload: requests.Response) -> None:
        upload.close()
        with contextlib.suppress(*web.FAILURES, Error):
            self._connection.send_once("DELETE", _location(upload)).close()

    def has(self, digest: str) -> bool:
        # A redirect to external storage already means that the blob exists.
        with self._reporting(), self._connection.request("HEAD", f"blobs/{digest}", allow_redirects=False) as response:
            return response.status_code != 404 and self._connection.expect(response, f"the blob {digest}").ok

    def mount(self, digest: str, home: Reference) -> bool:
        """Try to mount a blob from another repository of the same registry."""
        if home.host != self.reference.host or home.path == self.reference.path:
            return False
        self._connection.add_scope(f"repository:{home.path}:pull")
        target = f"{UPLOADS}?mount={digest}&from={home.path}"
        with self._reporting(), self._connection.request("POST", target) as answer:
            if answer.status_code == 202:  # The registry declined, and started an upload instead.
                self._cancel(answer)
            return answer.status_code == 201

    def send_file(self, path: Path, digest: str, advance: Callable[[int], None]) -> None:
        with _ProgressReader(path, advance) as file:
            self._send(file, digest)

    def send_bytes(self, data: bytes, media_type: str) -> Descriptor:
        if not self.has(digest := digest_of(data)):
            self._send(io.BytesIO(data), digest)
        return Descriptor(media_type, digest, len(data))

    def _send(self, body: BinaryIO, digest: str) -> None:
        def attempt() -> requests.Response:
            # A registry may have forgotten an upload that was cut short, so each attempt has a new one.
            started = self._connection.send_once("POST", UPLOADS)
            if not started.ok:
                return started
            started.close()
            location = _location(started)
            url = f"{location}{'&' if '?' in location else '?'}digest={digest}"
            headers = {"Content-Type": "application/octet-stream"}
            return self._connection.send_once("PUT", url, data=body, headers=headers, timeout=COMMIT_TIMEOUT)

        with self._reporting():
            self._connection.expect(web.with_retries(attempt, self._connection.say), f"the blob {digest}").close()

    def send_manifest(self, document: dict[str, Any], *, tagged: bool = True) -> Descriptor:
        """Upload a manifest under the reference's tag, or by digest only. Read it back to verify it."""
        data, kind = json.dumps(document, separators=(",", ":")).encode(), document["mediaType"]
        sent = digest_of(data)
        name = self.reference if tagged else replace(self.reference, tag="", digest=sent)
        with self._reporting():
            headers = {"Content-Type": kind}
            response = self._connection.request("PUT", f"manifests/{name.version}", data=data, headers=headers)
            self._connection.expect(response, f"the manifest of {name}").close()
        if (served := self.repository.digest(name.version)) != sent:
            raise Error(
                f"after the push, the registry serves another image as {name}",
                details=f"  sent    {sent}\n  served  {served}",
                advice="Somebody may have pushed the same tag meanwhile, or a proxy may hold an old copy.",
            )
        return Descriptor(kind, sent, len(data))


def _location(response: requests.Response) -> str:
    if not (location := response.headers.get("Location")):
        raise Error(f"the registry started an upload, and did not say where to: {response.status_code}")
    return urljoin(response.url, location)


class _ProgressReader(io.BufferedReader):
    """Reports each byte once, even if the upload is retried."""

    def __init__(self, path: Path, advance: Callable[[int], None]) -> None:
        super().__init__(io.FileIO(path))
        self._advance, self._reported = advance, 0

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if (position := self.tell()) > self._reported:
            self._advance(position - self._reported)
            self._reported = position
        return data
