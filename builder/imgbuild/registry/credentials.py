"""Registry credentials: from IMGBUILD_USERNAME and IMGBUILD_PASSWORD, or as Docker or podman stored them."""

import os
import re
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from imgbuild.errors import Error, bad_input
from imgbuild.oci.reference import DOCKER_HUB, Reference, parse_reference
from imgbuild.system import places

DOCKER_HUB_KEY = "https://index.docker.io/v1/"


@dataclass(frozen=True)
class Access:
    """One command's registry options."""

    # The registry that the command names. IMGBUILD_PASSWORD is sent to no other, such as a base image's.
    host: str = ""
    insecure: bool = False  # Skip certificate checks, and allow plain HTTP.
    given: "Credentials | None" = None  # For `host`, from a file that only this command reads.

    def with_default_host(self, reference: Reference) -> Self:
        """Default `host` to the reference's registry."""
        return self if self.host or reference.local else replace(self, host=reference.host)


@dataclass(frozen=True)
class Credentials:
    origin: str  # the file or variable that they came from
    username: str
    password: str = field(repr=False)
    identity_token: str = field(default="", repr=False)


def docker_directory() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or places.home() / ".docker")


def config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or places.home() / ".config")


def config_key(host: str) -> str:
    """Return the registry's key in Docker's config.json."""
    return DOCKER_HUB_KEY if host == DOCKER_HUB else host


def find_credentials(reference: Reference, access: Access) -> Credentials | None:
    found = (_from_file(path, reference) for path in _auth_files())
    given = access.given if reference.host == access.host else None
    return _from_environment(reference.host, access) or given or next(filter(None, found), None)


def _from_environment(host: str, access: Access) -> Credentials | None:
    username, password = os.environ.get("IMGBUILD_USERNAME", ""), os.environ.get("IMGBUILD_PASSWORD", "")
    if bool(username) != bool(password):
        raise bad_input("IMGBUILD_USERNAME and IMGBUILD_PASSWORD go together, and only one of them is set")
    named = re.sub(r"^https?://|/.*", "", os.environ.get("IMGBUILD_REGISTRY", ""))
    if not username or host != (parse_reference(f"{named}/any").host if named else access.host):
        return None
    # A secret that was pasted into a CI's settings often ends with a line break.
    return Credentials("IMGBUILD_USERNAME", username.strip(), password.rstrip("\r\n"))


def _auth_files() -> list[Path]:
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    candidates = [
        os.environ.get("REGISTRY_AUTH_FILE"),
        docker_directory() / "config.json",
        f"{runtime}/containers/auth.json" if runtime else f"/run/containers/{os.getuid()}/auth.json",
        config_home() / "containers/auth.json",
        places.home() / ".apptainer/docker-config.json",
    ]
    return [Path(path) for path in candidates if path and os.access(path, os.R_OK)]


def _from_file(path: Path, reference: Reference) -> Credentials | None:
    import docker.auth
    import docker.errors

    host = reference.host
    try:
        config = docker.auth.load_config(str(path))
        helper = config.get_credential_store(config_key(host))
        # podman can store credentials for each namespace of a registry. The longest match wins.
        prefixes = sorted((key for key in config.auths if f"{reference.repository}/".startswith(f"{key}/")), key=len)
        with warnings.catch_warnings(action="ignore"):
            entry = config.auths[prefixes[-1]] if prefixes and not helper else config.resolve_authconfig(host)
    except (docker.errors.DockerException, ValueError, AttributeError, KeyError, TypeError) as error:
        # The error's own text may hold what the helper printed.
        failed = "its credential helper failed" if "store" in str(error).lower() else "the file is malformed"
        advice = f"Log in again with `docker login {host}`, or set IMGBUILD_USERNAME and IMGBUILD_PASSWORD."
        raise Error(f"cannot read the credentials for {host} through {path}: {failed}", advice=advice) from None
    # Helpers and files spell the same keys in different cases.
    found = {key.lower(): value or "" for key, value in (entry or {}).items()}
    if not found.get("username") and not found.get("identitytoken"):
        return None
    return Credentials(str(path), found.get("username", ""), found.get("password", ""), found.get("identitytoken", ""))
