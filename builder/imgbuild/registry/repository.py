"""Reads manifests and blobs from a registry."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import requests

from imgbuild.errors import Damaged, Error
from imgbuild.oci.image import Image, Readable, digest_of, parse_json, read_document
from imgbuild.oci.manifest import MEDIA_TYPES, load_image
from imgbuild.oci.platform import Platform
from imgbuild.oci.reference import Reference
from imgbuild.progress import SILENT, Progress
from imgbuild.registry.connection import Connection
from imgbuild.registry.credentials import Access
from imgbuild.system.download import Download, WrongDigest, downloading
from imgbuild.system.ranges import Resource

ACCEPT = {"Accept": ", ".join(MEDIA_TYPES)}


class NotFound(Error):
    """The registry answered 404."""


class Repository:
    def __init__(
        self, reference: Reference, access: Access | None = None, progress: Progress = SILENT, *, push: bool = False
    ) -> None:
        self.reference = reference
        self.connection = Connection(reference, access or Access(reference.host), progress, push=push)
        self._manifest: bytes | None = None  # Docker Hub counts each GET of one as a pull.

    def image(self, platform: Platform, keep_in: Path | None = None) -> Image:
        """`keep_in` is as for `RemoteBlob`."""
        image = load_image(self.document(), platform, manifest=self._open_manifest, blob=self.blob)
        layers = (
            replace(layer, open=RemoteBlob(self, str(layer.digest), layer.size, keep_in), home=self.reference)
            for layer in image.layers
        )
        return replace(image, layers=tuple(layers))

    def document(self) -> Any:
        """The manifest or index that the reference names."""
        return parse_json(self._read_manifest(), f"the manifest of {self.reference}")

    def digest(self) -> str:
        """Compute the digest of `document`."""
        return digest_of(self._read_manifest())

    def stated_digest(self, version: str) -> str:
        """Ask by HEAD which manifest a tag or digest names. Return "" if the registry does not say."""
        with (
            self.connection.reporting(f"cannot get {self.reference.repository}:{version}"),
            self.connection.request("HEAD", f"manifests/{version}", headers=ACCEPT) as response,
        ):
            if response.status_code == 404:
                raise NotFound(f"the registry does not have {self.reference.repository}:{version}")
            return response.headers.get("Docker-Content-Digest", "") if response.ok else ""

    def served_digest(self, version: str) -> str:
        with self._open_manifest(version) as stream:
            return digest_of(read_document(stream, f"the manifest of {self.reference}"))

    def ping(self) -> None:
        """Fail unless the registry answers at all."""
        with self.connection.reporting(f"cannot reach the registry {self.reference.host}"):
            self.connection.request("GET", "tags/list?n=1").close()

    @contextlib.contextmanager
    def blob(
        self, digest: str, size: int | None = None, *, to: Path | None = None, mode: int = 0o600
    ) -> Iterator[Download]:
        """`to` and `mode` are as for `downloading`."""
        what = f"the blob {digest}"
        try:
            with (
                self._reporting(what),
                downloading(self._resource(f"blobs/{digest}", what, size), digest, to=to, mode=mode) as body,
            ):
                yield body
        except WrongDigest as found:
            raise Damaged(f"{self.reference} is damaged: its bytes have the digest {found}, not {digest}") from None

    def _read_manifest(self) -> bytes:
        if self._manifest is None:
            with self._open_manifest(self.reference.version) as stream:
                self._manifest = read_document(stream, f"the manifest of {self.reference}", self.reference.digest)
        return self._manifest

    @contextlib.contextmanager
    def _open_manifest(self, version: str) -> Iterator[Readable]:
        what = f"{self.reference.repository}:{version}"
        with self._reporting(what), downloading(self._resource(f"manifests/{version}", what)) as body:
            yield body

    def _reporting(self, what: str) -> contextlib.AbstractContextManager[None]:
        return self.connection.reporting(f"cannot get {what} from {self.reference.host}")

    def _resource(self, path: str, what: str, size: int | None = None) -> Resource:
        storage = ""  # Where the registry has redirected to. Further ranges go there directly, until that URL expires.

        def request(headers: dict[str, str]) -> requests.Response:
            nonlocal storage
            if url := storage:
                if (response := self.connection.send_once("GET", url, headers=headers)).ok:
                    return response
                response.close()
            response = self.connection.send_once("GET", path, headers=ACCEPT | headers)
            storage = response.url if response.ok and response.history else ""
            return response

        def check(response: requests.Response) -> None:
            if response.status_code == 404:
                response.close()
                raise NotFound(f"the registry does not have {what}")
            self.connection.expect(response, what)

        return Resource(request, check, self.connection.say, size)


@dataclass(frozen=True)
class RemoteBlob:
    """Opens a layer. Once it has been read, its blob stays in the directory `keep_in`, if one is given."""

    repository: Repository
    digest: str
    size: int | None
    keep_in: Path | None = None

    def __call__(self) -> contextlib.AbstractContextManager[Readable]:
        kept = self.keep_in and self.keep_in / self.digest.removeprefix("sha256:")
        return kept.open("rb") if kept and kept.exists() else self.repository.blob(self.digest, self.size, to=kept)
