"""Requests to one repository of a registry: TLS, and the logins and tokens that it asks for."""

import base64
import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests
from requests.auth import AuthBase

from imgbuild.errors import Error
from imgbuild.oci.reference import DOCKER_HUB, Reference
from imgbuild.progress import SILENT, Progress
from imgbuild.registry.credentials import Access, Credentials, docker_directory, find_credentials
from imgbuild.system import web
from imgbuild.system.hosts import is_loopback

MAX_COMPLAINT = 4096
CERTIFICATE_ADVICE = (
    "Name its certificate authority in SSL_CERT_FILE, or put that in ~/.config/containers/certs.d/{host}/ca.crt.\n"
    "--insecure skips the check, and allows plain HTTP."
)


class _Header(AuthBase):
    """An Authorization header, or with none, a guard against requests looking in ~/.netrc."""

    def __init__(self, value: str = "") -> None:
        self._value = value

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._value:
            request.headers["Authorization"] = self._value
        return request


def certificate_directory(host: str) -> Path | None:
    """Where Docker or podman has this registry's own certificate authority."""
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    places = (config / "containers", docker_directory(), Path("/etc/containers"), Path("/etc/docker"))
    directories = (place / "certs.d" / host for place in places)
    return next(
        (directory for directory in directories if os.access(directory, os.R_OK) and any(directory.glob("*.crt"))), None
    )


class Connection:
    def __init__(self, reference: Reference, access: Access, progress: Progress = SILENT, *, push: bool = False):
        self.reference = reference
        self.scopes = [f"repository:{reference.path}:{'pull,push' if push else 'pull'}"]
        self._access = access
        self._progress = progress
        self._host = "registry-1.docker.io" if reference.host == DOCKER_HUB else reference.host
        self._scheme = "https"
        self._auth = _Header()
        self._session = web.Session(False if access.insecure else self._own_authorities())

    @property
    def unchecked(self) -> bool:
        """Whether it goes without TLS or without checking it. That is known after the first request."""
        return self._scheme == "http" or self._access.insecure

    def _own_authorities(self) -> str | None:
        if not (directory := certificate_directory(self.reference.host)):
            return None
        files = [Path(web.certificate_bundle() or requests.certs.where()), *sorted(directory.glob("*.crt"))]  # type: ignore[attr-defined]
        self._bundle = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115  It goes with this object.
        self._bundle.write(b"\n".join(file.read_bytes() for file in files))
        return self._bundle.name

    def request(self, method: str, target: str, **options: Any) -> requests.Response:
        return web.patiently(lambda: self.once(method, target, **options), self.say)

    def widen(self, scope: str) -> None:
        """Ask for these rights too, in a new token."""
        self.scopes.append(scope)
        self._auth = _Header()

    def say(self, text: str) -> None:
        self._progress.note(f"{self.reference.host}: {text}")

    def once(self, method: str, target: str, **options: Any) -> requests.Response:
        """`target` is a path under the repository, or a URL. A token that is missing or has expired is got anew."""
        response = self._send(method, target, **options)
        # A challenge from where a redirect led is not the registry's, and gets no login.
        if response.status_code == 401 and self._is_own(response.url):
            response.close()
            self._log_in(response.headers.get("WWW-Authenticate", ""))
            response = self._send(method, target, **options)
        return response

    def _send(self, method: str, target: str, **options: Any) -> requests.Response:
        url = urljoin(f"{self._scheme}://{self._host}/v2/{self.reference.path}/", target)
        if hasattr(body := options.get("data"), "seek"):
            body.seek(0)  # type: ignore[union-attr]
        try:
            return self._session.once(method, url, auth=self._auth if self._is_own(url) else _Header(), **options)
        except requests.ConnectionError as error:
            speaks_no_tls = re.search("WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE|UNKNOWN_PROTOCOL", str(error))
            on_port_80 = self._access.insecure and ":" not in self._host and "refused" in str(error)
            if self._scheme == "http" or not (speaks_no_tls or on_port_80) or not self._may_be_plain(self._host):
                raise
        self._scheme = "http"
        return self._send(method, target, **options)

    def _may_be_plain(self, host: str) -> bool:
        return self._access.insecure or is_loopback(host)

    def _is_own(self, url: str) -> bool:
        parts, usual_port = urlsplit(url), ":443" if self._scheme == "https" else ":80"
        same = parts.netloc.lower().removesuffix(usual_port) == self._host.removesuffix(usual_port)
        return same and parts.scheme == self._scheme

    @functools.cached_property
    def _login(self) -> Credentials | None:
        return find_credentials(self.reference, self._access)

    def _log_in(self, challenge: str) -> None:
        login = self._login
        pair = os.fsencode(f"{login.username}:{login.password}") if login else b""
        basic = _Header(f"Basic {base64.b64encode(pair).decode()}" if pair else "")
        # A scope holds commas, so the challenge cannot be split at them.
        fields = {name.lower(): value for name, value in re.findall(r'(\w+)="([^"]*)"', challenge)}
        if not challenge.lower().startswith("bearer") or "realm" not in fields:
            self._auth = basic
            return
        realm, query = fields["realm"], {"service": fields.get("service", ""), "scope": self.scopes}
        if login and not realm.startswith("https://") and not self._may_be_plain(urlsplit(realm).netloc):
            raise Error(f"{self.reference.host} asks for the login at {realm}, which has no TLS, so it was not sent")
        if login and login.identity_token:
            form = {"grant_type": "refresh_token", "refresh_token": login.identity_token, "client_id": "imgbuild"}
            # A redirect would take the form along.
            method, options = (
                "POST",
                {"data": query | form | {"scope": " ".join(self.scopes)}, "auth": _Header(), "allow_redirects": False},
            )
        else:
            method, options = "GET", {"params": query, "auth": basic}
        with web.patiently(lambda: self._session.once(method, realm, **options), self.say) as response:
            if response.status_code in (400, 401, 403):
                raise self.refused(accepted=False)
            answer = None
            with contextlib.suppress(ValueError):
                answer = response.json() if response.ok else None
        token = (answer.get("token") or answer.get("access_token")) if isinstance(answer, dict) else None
        if not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token):
            raise Error(f"the token service of {self.reference.host} gave no token: {response.status_code}")
        self._auth = _Header(f"Bearer {token}")

    def refused(self, accepted: bool = True) -> Error:
        host, login = self.reference.host, self._login
        rights = "push" if "push" in self.scopes[0] else "pull"
        if login is None:
            why = "there is no login for it"
            if os.environ.get("IMGBUILD_USERNAME"):
                why += f"; IMGBUILD_USERNAME is for another registry, unless you set IMGBUILD_REGISTRY={host}"
        elif accepted:
            why = f"the login from {login.origin} is wrong, or may not {rights} there"
        else:
            why = f"the login from {login.origin} is wrong, or has expired"
        command = (
            f"az acr login --name {host.split('.')[0]}" if host.endswith(".azurecr.io") else f"docker login {host}"
        )
        return Error(
            f"{host} refused access to {self.reference.path}: {why}",
            advice=f"Check the name. Log in with `{command}`, or set IMGBUILD_USERNAME and IMGBUILD_PASSWORD.",
        )

    def expect(self, response: requests.Response, what: str) -> requests.Response:
        """Pass on an answer that is a success, and explain any other."""
        if response.ok:
            return response
        with response:
            if response.status_code in (401, 403) and self._is_own(response.url):
                raise self.refused()
            complaint = re.search(r'"message":\s*"([^"]{1,200})"', str(response.raw.read(MAX_COMPLAINT)))
        said = f"{response.status_code} {response.reason}" + (f" ({complaint[1]})" if complaint else "")
        advice = "Its limit on requests is used up. Try later; a login may raise it." * (response.status_code == 429)
        raise Error(f"{urlsplit(response.url).netloc} answered {said} for {what}", advice=advice)

    @contextlib.contextmanager
    def reporting(self, failure: str) -> Iterator[None]:
        try:
            yield
        except web.FAILURES as error:
            untrusted = isinstance(error, requests.exceptions.SSLError) and not web.was_dropped(error)
            advice = CERTIFICATE_ADVICE.format(host=self.reference.host) * untrusted
            raise Error(f"{failure}: {web.reason(error)}", advice=advice) from error
