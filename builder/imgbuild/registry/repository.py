"""Reads manifests and blobs from a registry."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import requests

from imgbuild.errors import Error
from imgbuild.oci.image import Image, Readable, digest_of, parse_json, read_document
from imgbuild.oci.manifest import MEDIA_TYPES, load_image
from imgbuild.oci.platform import Platform
from imgbuild.oci.reference import Reference
from imgbuild.progress import SILENT, Progress
from imgbuild.registry.connection import Connection
from imgbuild.registry.credentials import Access
from imgbuild.system.download import Download


class NotFound(Error):
    """The registry answered 404."""


class Repository:
    def __init__(
        self, reference: Reference, access: Access | None = None, progress: Progress = SILENT, *, push: bool = False
    ) -> None:
        self.reference = reference
        self.connection = Connection(reference, access or Access(reference.host), progress, push=push)

    def image(self, platform: Platform) -> Image:
        image = load_image(self.document(), platform, manifest=self._open_manifest, blob=self.blob)
        return replace(image, layers=tuple(replace(layer, home=self.reference) for layer in image.layers))

    def document(self) -> Any:
        """The manifest or index that the reference names."""
        return parse_json(self._read_manifest(), f"the manifest of {self.reference}")

    def digest(self, version: str = "") -> str:
        """Compute the digest of the manifest that the registry serves for the reference, or for `version`."""
        return digest_of(self._read_manifest(version))

    def ping(self) -> None:
        """Fail unless the registry answers at all."""
        with self.connection.reporting(f"cannot reach the registry {self.reference.host}"):
            self.connection.request("GET", "tags/list?n=1").close()

    def blob(self, digest: str) -> contextlib.AbstractContextManager[Readable]:
        return self._get(f"blobs/{digest}", f"the blob {digest}")

    def _read_manifest(self, version: str = "") -> bytes:
        with self._open_manifest(version or self.reference.version) as stream:
            return read_document(stream, f"the manifest of {self.reference}", self.reference.digest)

    def _open_manifest(self, version: str) -> contextlib.AbstractContextManager[Readable]:
        return self._get(f"manifests/{version}", f"{self.reference.repository}:{version}")

    @contextlib.contextmanager
    def _get(self, path: str, what: str) -> Iterator[Readable]:
        failure = f"cannot get {what} from {self.reference.host}"

        def request(headers: dict[str, str]) -> requests.Response:
            with self.connection.reporting(failure):
                response = self.connection.request("GET", path, headers={"Accept": ", ".join(MEDIA_TYPES), **headers})
            if response.status_code == 404:
                response.close()
                raise NotFound(f"the registry does not have {what}")
            return self.connection.expect(response, what)

        with self.connection.reporting(failure), contextlib.closing(Download(request, self.connection.say)) as body:
            yield body
