"""Real registries with TLS and passwords, and a stand-in for the token services of Docker Hub and ACR."""

import base64
import contextlib
import json
import ssl
import time
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
import requests

from testbed.machine import new_directory, run, write
from testbed.services import docker_registry, web_server

PASSWORD = "secret-wörd"
READ_ONLY = "read-only-word"
REFRESH_TOKEN = "secret-refresh-token"
ACR_USER = "00000000-0000-0000-0000-000000000000"


def basic(password, user="ada"):
    return base64.b64encode(f"{user}:{password}".encode()).decode()


@pytest.fixture(scope="session")
def authority(machine):
    """A private CA's certificate for 127.0.0.1, which also signs tokens."""
    directory = new_directory("authority")
    key, certificate = directory / "key.pem", directory / "ca.crt"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate, *subject)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    settings = f"relativeurls: true, tls: {{certificate: {certificate}, key: {key}}}"
    return SimpleNamespace(key=key, certificate=certificate, context=context, settings=settings)


@pytest.fixture(scope="session")
def password_registry(authority):
    passwords = write(new_directory("auth") / "htpasswd", run("htpasswd", "-Bbn", "ada", PASSWORD).stdout)
    with docker_registry(f"auth: {{htpasswd: {{realm: test, path: {passwords}}}}}\n", authority.settings) as address:
        yield address


@pytest.fixture(scope="session")
def token_registry(authority):
    """As Docker Hub does, its service answers a GET with a password; as ACR does, a POST with a refresh token."""

    def respond(request):
        posted = request.command == "POST"
        fields = parse_qs(request.body.decode() if posted else urlsplit(request.path).query)
        given = request.headers.get("Authorization")
        if posted and (fields["grant_type"], fields["refresh_token"]) == (["refresh_token"], [REFRESH_TOKEN]):
            allowed = {"pull", "push"}
        else:
            scopes = {f"Basic {basic(PASSWORD)}": {"pull", "push"}, f"Basic {basic(READ_ONLY)}": {"pull"}, None: set()}
            allowed = None if posted else scopes.get(given)
        if allowed is None:
            return 401, {}, b'{"details": "incorrect username or password"}'
        scopes = (scope.split(":") for scopes in fields.get("scope", ()) for scope in scopes.split())
        access = [{"type": kind, "name": name, "actions": [*allowed & {*ask.split(",")}]} for kind, name, ask in scopes]
        token = signed(authority, {"iss": "test", "aud": fields["service"][0], "sub": "ada", "access": access})
        return 200, {}, json.dumps({"access_token" if posted else "token": token}).encode()

    with web_server(respond, authority.context) as service:
        realm = f"realm: 'https://{service.address}/oauth2/token', service: test, issuer: test"
        auth = f"auth: {{token: {{{realm}, rootcertbundle: {authority.certificate}}}}}\n"
        with docker_registry(auth, authority.settings) as address:
            yield address


def signed(authority, claims):
    def encoded(data):
        return base64.urlsafe_b64encode(data if isinstance(data, bytes) else json.dumps(data).encode()).decode()

    chain = ["".join(authority.certificate.read_text().splitlines()[1:-1])]
    times = {"exp": int(time.time()) + 300, "nbf": int(time.time()) - 10, "jti": str(time.time_ns())}
    parts = ({"typ": "JWT", "alg": "RS256", "x5c": chain}, claims | times)
    text = ".".join(encoded(part).rstrip("=") for part in parts)
    signature = run("openssl", "dgst", "-sha256", "-sign", authority.key, typed=text, text=False).stdout
    return f"{text}.{encoded(signature).rstrip('=')}"


@contextlib.contextmanager
def in_front_of(registry, authority, meddle=lambda request, forward: forward()):
    """A proxy with TLS. `meddle` answers each request, and may call `forward` for the registry's answer."""

    def respond(request):
        def forward(**changed):
            headers = {name: value for name, value in {**request.headers, **changed}.items() if value}
            url, options = f"https://{registry}{request.path}", {"verify": authority.certificate, "data": request.body}
            with requests.Session() as session:
                session.trust_env = False
                answer = session.request(request.command, url, headers=headers, **options)
            return (
                answer.status_code,
                {k: v for k, v in answer.headers.items() if k != "Transfer-Encoding"},
                answer.content,
            )

        proxy.requests.append(f"{request.command} {request.path}")
        return meddle(request, forward)

    with web_server(respond, authority.context) as proxy:
        proxy.requests = []
        yield proxy
