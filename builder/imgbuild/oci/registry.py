"""Reading from a registry: manifests, blobs, and the logins that they ask for."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

import requests
from requests.auth import AuthBase, HTTPBasicAuth

from imgbuild import web
from imgbuild.errors import Error
from imgbuild.oci.image import Image, Readable, digest_of, parse_json, read_document
from imgbuild.oci.manifest import MEDIA_TYPES, load_image
from imgbuild.oci.platform import Platform
from imgbuild.oci.reference import DOCKER_HUB, Reference, is_loopback


class _Bearer(AuthBase):
    """A token, or with none, a guard against requests looking in ~/.netrc."""

    def __init__(self, token: str = "") -> None:
        self.token = token

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self.token:
            request.headers["Authorization"] = f"Bearer {self.token}"
        return request


class Repository:
    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self._session = web.Session()
        self._scheme = "https"
        self._auth: AuthBase = _Bearer()

    def image(self, platform: Platform) -> Image:
        document = parse_json(self._own_manifest(), f"the manifest of {self.reference}")
        return load_image(document, platform, self._manifest, self._blob)

    def digest(self) -> str:
        """Of the manifest that the registry serves for the reference, worked out from its bytes."""
        return digest_of(self._own_manifest())

    def ping(self) -> None:
        """Fail unless the registry answers at all."""
        try:
            self._request("tags/list?n=1").close()
        except web.FAILURES as error:
            raise Error(f"cannot reach the registry {self.reference.host}: {web.reason(error)}") from error

    def _own_manifest(self) -> bytes:
        with self._manifest(self.reference.version) as stream:
            return read_document(stream, f"the manifest of {self.reference}", self.reference.digest)

    def _manifest(self, version: str) -> contextlib.AbstractContextManager[Readable]:
        return self._get(f"manifests/{version}", f"{self.reference.repository}:{version}")

    def _blob(self, digest: str) -> contextlib.AbstractContextManager[Readable]:
        return self._get(f"blobs/{digest}", f"the blob {digest}")

    @contextlib.contextmanager
    def _get(self, path: str, what: str) -> Iterator[Readable]:
        host = self.reference.host
        try:
            response = self._request(path)
            if response.status_code == 401:
                response.close()
                self._log_in(response.headers.get("WWW-Authenticate", ""))
                response = self._request(path)
            with response:
                if response.status_code in (401, 403):
                    raise self._refused()
                if response.status_code == 404:
                    raise Error(f"the registry does not have {what}")
                if not response.ok:
                    raise Error(f"{host} answered {response.status_code} {response.reason} for {what}")
                yield response.raw
        except web.FAILURES as error:
            raise Error(f"cannot get {what} from {host}: {web.reason(error)}") from error

    def _request(self, path: str) -> requests.Response:
        host = "registry-1.docker.io" if self.reference.host == DOCKER_HUB else self.reference.host
        url = f"{self._scheme}://{host}/v2/{self.reference.path}/{path}"
        try:
            return self._session.fetch("GET", url, auth=self._auth, headers={"Accept": ", ".join(MEDIA_TYPES)})
        except requests.exceptions.SSLError as error:
            if self._scheme == "http" or not is_loopback(host) or "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise
        self._scheme = "http"
        return self._request(path)

    def _log_in(self, challenge: str) -> None:
        from imgbuild.oci.credentials import find_credentials

        login = find_credentials(self.reference.host)
        basic = HTTPBasicAuth(login.username.encode(), login.password.encode()) if login else _Bearer()
        # A scope holds commas, so the challenge cannot be split at them.
        fields = {name.lower(): value for name, value in re.findall(r'(\w+)="([^"]*)"', challenge)}
        if not challenge.lower().startswith("bearer") or "realm" not in fields:
            self._auth = basic
            return
        query = {"service": fields.get("service", ""), "scope": f"repository:{self.reference.path}:pull"}
        if login and login.identity_token:
            form = {
                "grant_type": "refresh_token",
                "refresh_token": login.identity_token,
                "client_id": "imgbuild",
            }
            response = self._session.fetch("POST", fields["realm"], data=query | form, auth=_Bearer())
        else:
            response = self._session.fetch("GET", fields["realm"], params=query, auth=basic)
        with response:
            answer = response.json() if response.ok else None
        if not isinstance(answer, dict):
            raise self._refused()
        self._auth = _Bearer(answer.get("token") or answer.get("access_token") or "")

    def _refused(self) -> Error:
        return Error(
            f"{self.reference.host} refused access to {self.reference.path}",
            advice=f"Check the name, and log in with `docker login {self.reference.host}`.",
        )
