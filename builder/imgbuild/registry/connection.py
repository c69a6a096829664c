"""Requests to one repository of a registry, with TLS and authentication."""

import base64
import contextlib
import functools
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests

from imgbuild.errors import Error
from imgbuild.oci.reference import DOCKER_HUB, Reference
from imgbuild.progress import Progress
from imgbuild.registry.credentials import Access, Credentials, config_home, docker_directory, find_credentials
from imgbuild.system import web
from imgbuild.system.hosts import certificate_bundle, is_loopback

MAX_ERROR_BODY = 16384
MAX_EXPLANATION = 400
CERTIFICATE_ADVICE = (
    "Name its certificate authority in SSL_CERT_FILE, or put that in ~/.config/containers/certs.d/{host}/ca.crt.\n"
    "--insecure skips the check, and allows plain HTTP."
)


class Unreachable(Error):
    """The network has failed, and retrying has not helped."""


class Connection:
    def __init__(self, reference: Reference, access: Access, progress: Progress, *, push: bool) -> None:
        self.reference = reference
        self._scopes = [f"repository:{reference.path}:{'pull,push' if push else 'pull'}"]
        self._access = access
        self._progress = progress
        self._host = "registry-1.docker.io" if reference.host == DOCKER_HUB else reference.host
        self._scheme = "https"
        self._authorization = ""
        self._session = web.Session(False if access.insecure else self._certificate_bundle())

    @property
    def insecure(self) -> bool:
        """Whether TLS is off or unverified. This is known only after the first request."""
        return self._scheme == "http" or self._access.insecure

    def _certificate_bundle(self) -> str | None:
        """If Docker or podman has certificate authorities for this registry, bundle them with the system's."""
        for parent in (config_home() / "containers", docker_directory(), Path("/etc/containers"), Path("/etc/docker")):
            directory = parent / "certs.d" / self.reference.host
            if os.access(directory, os.R_OK) and (certificates := sorted(directory.glob("*.crt"))):
                system = Path(certificate_bundle() or requests.certs.where())  # type: ignore[attr-defined]
                self._bundle = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115  Deleted with this object.
                self._bundle.write(b"\n".join(file.read_bytes() for file in (system, *certificates)))
                return self._bundle.name
        return None

    def request(self, method: str, target: str, **options: Any) -> requests.Response:
        """Like `send_once`, but retry while the registry is busy or the connection fails."""
        return web.Patience(self.say).request(lambda: self.send_once(method, target, **options))

    def add_scope(self, scope: str) -> None:
        if scope not in self._scopes:
            self._scopes.append(scope)
            self._authorization = ""  # The next request fetches a token with the new scope.

    def say(self, text: str) -> None:
        self._progress.note(f"{self.reference.host}: {text}")

    def send_once(self, method: str, target: str, **options: Any) -> requests.Response:
        """Request `target`, a path under the repository or a URL, and authenticate if challenged."""
        response = self._send(method, target, self._authorization, **options)
        # Only the registry gets credentials, not a host that it redirects to.
        if response.status_code == 401 and self._is_registry(response.url):
            response.close()
            authorization = self._authenticate(response.headers.get("WWW-Authenticate", ""))
            if isinstance(authorization, requests.Response):
                return authorization
            try:
                return self._send(method, target, authorization, **options)
            finally:
                self._authorization = authorization
        return response

    def _send(self, method: str, target: str, authorization: str, **options: Any) -> requests.Response:
        scheme = self._scheme
        url = urljoin(f"{scheme}://{self._host}/v2/{self.reference.path}/", target)
        try:
            return self._http(method, url, authorization if self._is_registry(url) else "", **options)
        except requests.ConnectionError as error:
            speaks_no_tls = re.search("WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE|UNKNOWN_PROTOCOL", str(error))
            on_port_80 = self._access.insecure and ":" not in self._host and not web.is_transient(error)
            on_port_80 = on_port_80 and "refused" in str(error)
            if scheme == "http" or not (speaks_no_tls or on_port_80) or not self._allows_http(self._host):
                raise
        self._scheme = "http"
        return self._send(method, target, authorization, **options)

    def _http(self, method: str, url: str, authorization: str, **options: Any) -> requests.Response:
        if authorization:
            options["headers"] = {**options.get("headers", {}), "Authorization": authorization}
        # Without an `auth` hook, requests would send what it finds in ~/.netrc.
        return self._session.send_once(method, url, auth=lambda request: request, **options)

    def _allows_http(self, host: str) -> bool:
        return self._access.insecure or is_loopback(host)

    def _is_registry(self, url: str) -> bool:
        parts, usual_port = urlsplit(url), ":443" if self._scheme == "https" else ":80"
        same = parts.netloc.lower().removesuffix(usual_port) == self._host.removesuffix(usual_port)
        return same and parts.scheme == self._scheme

    @functools.cached_property
    def _credentials(self) -> Credentials | None:
        return find_credentials(self.reference, self._access)

    def _authenticate(self, challenge: str) -> str | requests.Response:
        """Return an Authorization header, or the token service's answer if it is busy."""
        credentials = self._credentials
        pair = os.fsencode(f"{credentials.username}:{credentials.password}") if credentials else b""
        basic = f"Basic {base64.b64encode(pair).decode()}" if pair else ""
        # A scope holds commas, so the challenge cannot be split at them.
        fields = {name.lower(): value for name, value in re.findall(r'(\w+)="([^"]*)"', challenge)}
        if not challenge.lower().startswith("bearer") or "realm" not in fields:
            return basic
        realm, query = fields["realm"], {"service": fields.get("service", ""), "scope": self._scopes}
        if credentials and not realm.startswith("https://") and not self._allows_http(urlsplit(realm).netloc):
            raise Error(f"{self.reference.host} asks for credentials at {realm}, which has no TLS, so none were sent")
        ask = functools.partial(self._http, "GET", realm, basic, params=query)
        if credentials and credentials.identity_token:
            form = query | {"grant_type": "refresh_token", "refresh_token": credentials.identity_token}
            form |= {"client_id": "imgbuild", "scope": " ".join(self._scopes)}
            # A redirect would take the refresh token along.
            ask = functools.partial(self._http, "POST", realm, "", data=form, allow_redirects=False)
        if (response := ask()).status_code in web.BUSY:
            return response
        with response:
            if response.status_code in (400, 401, 403):
                raise self._refusal(accepted=False)
            answer = None
            with contextlib.suppress(ValueError):
                answer = response.json() if response.ok else None
        token = (answer.get("token") or answer.get("access_token")) if isinstance(answer, dict) else None
        if not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token):
            raise Error(f"the token service of {self.reference.host} gave no token: {response.status_code}")
        return f"Bearer {token}"

    def _refusal(self, accepted: bool = True) -> Error:
        """`accepted` is False if the token service itself rejected the credentials."""
        host, credentials = self.reference.host, self._credentials
        rights = "push" if "push" in self._scopes[0] else "pull"
        if credentials is None:
            why = "there are no credentials for it"
            if os.environ.get("IMGBUILD_USERNAME"):
                why += f"; IMGBUILD_USERNAME is for another registry, unless you set IMGBUILD_REGISTRY={host}"
        else:
            otherwise = f"may not {rights} there" if accepted else "have expired"
            why = f"the credentials from {credentials.origin} are wrong, or {otherwise}"
        azure = host.endswith(".azurecr.io")
        command = f"az acr login --name {host.split('.')[0]}" if azure else f"docker login {host}"
        return Error(
            f"{host} refused access to {self.reference.path}: {why}",
            advice=f"Check the name. Log in with `{command}`, or set IMGBUILD_USERNAME and IMGBUILD_PASSWORD.",
        )

    def expect(self, response: requests.Response, what: str) -> requests.Response:
        """Return a successful response, and raise an Error for any other."""
        if response.ok:
            return response
        text = ""
        with response, contextlib.suppress(*web.FAILURES):
            text = _explanation(response.raw.read(MAX_ERROR_BODY))
        if response.status_code in (401, 403) and self._is_registry(response.url):
            refusal = self._refusal()
            # A 403 may be for a full quota or a protected tag, which only the registry's own words tell.
            refusal.details = f"  It says: {text}" if text and response.status_code == 403 else ""
            raise refusal
        status = f"{response.status_code} {response.reason}" + (f" ({text})" if text else "")
        advice = "Its rate limit is used up. Try later; logging in may raise it." if response.status_code == 429 else ""
        raise Error(f"{urlsplit(response.url).netloc} answered {status} for {what}", advice=advice)

    @contextlib.contextmanager
    def reporting(self, failure: str) -> Iterator[None]:
        """Turn a network failure into an Error that starts with `failure`."""
        try:
            yield
        except web.FAILURES as error:
            untrusted = isinstance(error, requests.exceptions.SSLError) and not web.is_transient(error)
            advice = CERTIFICATE_ADVICE.format(host=self.reference.host) if untrusted else ""
            raise Unreachable(f"{failure}: {web.reason(error)}", advice=advice) from error


def _explanation(body: bytes) -> str:
    """Return the messages and details of a registry's errors, on one line."""
    texts = []
    with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
        document = json.loads(body)
        for error in document.get("errors") or [document]:
            parts = filter(None, [error.get("message"), error.get("detail") or error.get("details")])
            texts.append(": ".join(part if isinstance(part, str) else json.dumps(part) for part in parts))
    return "".join(c if c.isprintable() else " " for c in "; ".join(dict.fromkeys(texts))[:MAX_EXPLANATION])
