"""Uploads blobs and manifests to a registry."""

import contextlib
import io
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from requests import Response

from imgbuild.errors import Error
from imgbuild.oci.image import digest_of
from imgbuild.oci.manifest import Descriptor
from imgbuild.oci.reference import Reference
from imgbuild.progress import SILENT, Progress
from imgbuild.registry.chunks import UPLOADS, BlobUpload, cancel, location
from imgbuild.registry.credentials import Access
from imgbuild.registry.repository import Repository
from imgbuild.system import web

MAX_BLOB = {"ghcr.io": 10 << 30}  # Limits that a registry would report only after the upload.


class Refused(Error):
    """The registry does not take this manifest."""


class Uploader:
    def __init__(self, reference: Reference, access: Access, progress: Progress = SILENT) -> None:
        self.reference, self.access = reference, access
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

    def _cancel(self, upload: Response) -> None:
        upload.close()
        with contextlib.suppress(web.Interrupted):
            cancel(self._connection, location(upload))

    def check_size(self, what: str, size: int) -> None:
        if size > (limit := MAX_BLOB.get(self.reference.host, size)):
            summary = (
                f"{self.reference.host} takes at most {limit >> 30} GB in one piece, and {what} has {size / 1e9:.1f} GB"
            )
            advice = "Use another registry, or split the layer. A .sqsh or SIF is one piece: push without --format."
            raise Error(summary, advice=advice)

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
        with path.open("rb") as file:
            self._send(file, digest, advance)

    def send_bytes(self, data: bytes, media_type: str) -> Descriptor:
        if not self.has(digest := digest_of(data)):
            self._send(io.BytesIO(data), digest, lambda size: None)
        return Descriptor(media_type, digest, len(data))

    def _send(self, body: BinaryIO, digest: str, advance: Callable[[int], None]) -> None:
        with self._reporting():
            answer = BlobUpload(self._connection, body, digest, advance).send()
            self._connection.expect(answer, f"the blob {digest}").close()

    def send_manifest(self, document: dict[str, Any], *, tagged: bool = True) -> Descriptor:
        """Upload a manifest under the reference's tag, or by digest only. Confirm that the registry has it."""
        data, kind = json.dumps(document, separators=(",", ":")).encode(), document["mediaType"]
        sent = digest_of(data)
        name = self.reference if tagged else replace(self.reference, tag="", digest=sent)
        with self._reporting():
            headers = {"Content-Type": kind}
            response = self._connection.request("PUT", f"manifests/{name.version}", data=data, headers=headers)
            try:
                self._connection.expect(response, f"the manifest of {name}").close()
            except Error as error:
                if response.status_code in (400, 415):
                    raise Refused(error.summary) from None
                raise
        stated = self.repository.stated_digest(name.version)
        if stated != sent and (served := self.repository.served_digest(name.version)) != sent:
            raise Error(
                f"after the push, the registry serves another image as {name}",
                details=f"  sent    {sent}\n  served  {served}",
                advice="Somebody may have pushed the same tag meanwhile, or a proxy may hold an old copy.",
            )
        return Descriptor(kind, sent, len(data))
