"""Passes registry credentials to an engine in a private file, since every user can read a command line."""

import base64
import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from imgbuild.errors import Error
from imgbuild.oci.reference import Reference
from imgbuild.registry.credentials import Access, config_key, docker_directory, find_credentials
from imgbuild.system import cache, process
from imgbuild.system.hosts import is_loopback

AUTH_FILE_VARIABLES = ("REGISTRY_AUTH_FILE", "APPTAINER_AUTH_FILE", "SINGULARITY_AUTH_FILE")


@dataclass(frozen=True)
class RegistryAuth:
    variables: process.Variables = field(default_factory=dict)
    insecure: bool = False  # Skip TLS verification: the user passed --insecure, or a registry on loopback has no TLS.


@contextlib.contextmanager
def registry_auth(references: Sequence[Reference], access: Access) -> Iterator[RegistryAuth]:
    remote = [reference for reference in references if not reference.local]
    insecure = any(_is_insecure(reference, access) for reference in remote)
    auths = {}
    for reference in remote:
        if found := find_credentials(reference, access):
            pair = base64.b64encode(os.fsencode(f"{found.username or '<token>'}:{found.password}")).decode()
            token = {"identitytoken": found.identity_token} if found.identity_token else {}
            auths[config_key(reference.host)] = {"auth": pair, **token}
    if not auths:
        yield RegistryAuth(insecure=insecure)
        return
    with cache.scratch() as directory:
        settings = {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            # Docker also finds its plugins and contexts there.
            for entry in docker_directory().absolute().iterdir():
                if entry.name != "config.json":
                    (directory / entry.name).symlink_to(entry)
            settings = dict(json.loads((docker_directory() / "config.json").read_bytes()))
        kept = {key: value for key, value in settings.items() if key not in ("credsStore", "credHelpers")}
        (directory / "config.json").write_text(json.dumps(kept | {"auths": auths}))
        files = dict.fromkeys(AUTH_FILE_VARIABLES, str(directory / "config.json"))
        yield RegistryAuth({"DOCKER_CONFIG": str(directory), **files}, insecure)


def _is_insecure(reference: Reference, access: Access) -> bool:
    if access.insecure or not is_loopback(reference.host):
        return access.insecure
    from imgbuild.registry.repository import Repository

    repository = Repository(reference, access)
    with contextlib.suppress(Error):
        repository.ping()
    return repository.connection.insecure
