"""Reading from a registry: manifests and blobs."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import requests

from imgbuild import web
from imgbuild.errors import Error
from imgbuild.oci.connection import Connection
from imgbuild.oci.credentials import Access
from imgbuild.oci.image import Image, Readable, digest_of, parse_json, read_document
from imgbuild.oci.manifest import MEDIA_TYPES, load_image
from imgbuild.oci.platform import Platform
from imgbuild.oci.reference import Reference
from imgbuild.progress import SILENT, Progress

SKIP_CHUNK = 1 << 20


class NotFound(Error):
    """The registry answers, and has no such thing."""


class Repository:
    def __init__(
        self, reference: Reference, access: Access | None = None, progress: Progress = SILENT, *, push: bool = False
    ) -> None:
        self.reference = reference
        self.connection = Connection(reference, access or Access(reference.host), progress, push=push)

    def image(self, platform: Platform) -> Image:
        image = load_image(self.document(), platform, self._manifest, self.blob)
        return replace(image, layers=tuple(replace(layer, home=self.reference) for layer in image.layers))

    def document(self) -> Any:
        """The manifest or index that the reference names."""
        return parse_json(self._own_manifest(), f"the manifest of {self.reference}")

    def digest(self, version: str = "") -> str:
        """Of the manifest that the registry serves for the reference or another tag, worked out from its bytes."""
        return digest_of(self._own_manifest(version))

    def ping(self) -> None:
        """Fail unless the registry answers at all."""
        with self.connection.reporting(f"cannot reach the registry {self.reference.host}"):
            self.connection.request("GET", "tags/list?n=1").close()

    def blob(self, digest: str) -> contextlib.AbstractContextManager[Readable]:
        return self._get(f"blobs/{digest}", f"the blob {digest}")

    def _own_manifest(self, version: str = "") -> bytes:
        with self._manifest(version or self.reference.version) as stream:
            return read_document(stream, f"the manifest of {self.reference}", self.reference.digest)

    def _manifest(self, version: str) -> contextlib.AbstractContextManager[Readable]:
        return self._get(f"manifests/{version}", f"{self.reference.repository}:{version}")

    @contextlib.contextmanager
    def _get(self, path: str, what: str) -> Iterator[Readable]:
        with (
            self.connection.reporting(f"cannot get {what} from {self.reference.host}"),
            contextlib.closing(_Download(self.connection, path, what)) as download,
        ):
            yield download


class _Download:
    """An answer's body. When the connection drops, it goes on from where it was."""

    def __init__(self, connection: Connection, path: str, what: str) -> None:
        self._connection, self._path, self._what = connection, path, what
        self._position = 0
        self._response = self._start()

    def _start(self) -> requests.Response:
        headers = {"Accept": ", ".join(MEDIA_TYPES)} | ({"Range": f"bytes={self._position}-"} if self._position else {})
        response = self._connection.request("GET", self._path, headers=headers)
        if response.status_code == 404:
            response.close()
            raise NotFound(f"the registry does not have {self._what}")
        self._connection.expect(response, self._what)
        self._unwanted = 0 if response.status_code == 206 else self._position
        return response

    def read(self, size: int, /) -> bytes:
        failures = 0
        while True:
            try:
                while self._unwanted and (skipped := self._response.raw.read(min(self._unwanted, SKIP_CHUNK))):
                    self._unwanted -= len(skipped)
                data: bytes = self._response.raw.read(size)
            except web.FAILURES as error:
                if (failures := failures + 1) == web.ATTEMPTS:
                    raise
                self._connection.say(f"{web.reason(error)}; going on from byte {self._position:,}")
            else:
                self._position += len(data)
                return data
            self.close()
            time.sleep(web.FIRST_PAUSE * 2 ** (failures - 1))
            self._response = self._start()

    def close(self) -> None:
        self._response.close()
