"""The logins that `docker login` and `podman login` have stored."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

import docker.auth
import docker.errors

from imgbuild.errors import Error


@dataclass(frozen=True)
class Credentials:
    username: str
    password: str = field(repr=False)
    identity_token: str = field(default="", repr=False)


def _files() -> list[Path]:
    home = Path.home()
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    candidates = [
        os.environ.get("REGISTRY_AUTH_FILE"),
        Path(os.environ.get("DOCKER_CONFIG") or home / ".docker") / "config.json",
        f"{runtime}/containers/auth.json" if runtime else f"/run/containers/{os.getuid()}/auth.json",
        Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config") / "containers/auth.json",
    ]
    return [Path(path) for path in candidates if path and os.access(path, os.R_OK)]


def find_credentials(host: str) -> Credentials | None:
    for path in _files():
        try:
            entry = docker.auth.load_config(str(path)).resolve_authconfig(host)
        except (docker.errors.DockerException, ValueError) as error:
            raise Error(f"cannot read the login for {host} through {path}: {type(error).__name__}") from None
        # Helpers and files spell the same keys in different cases.
        found = {key.lower(): value or "" for key, value in (entry or {}).items()}
        if found.get("username") or found.get("identitytoken"):
            return Credentials(found.get("username", ""), found.get("password", ""), found.get("identitytoken", ""))
    return None
