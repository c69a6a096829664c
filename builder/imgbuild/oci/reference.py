"""Image names: `[HOST[:PORT]/]PATH[:TAG][@DIGEST]`."""

import re
from dataclasses import dataclass

from imgbuild.errors import Place, bad_input

DOCKER_HUB = "docker.io"
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
TAG = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
TAG_RULE = 'A tag has up to 128 ASCII letters, digits, "_", "." and "-", and starts with neither "." nor "-".'
COMPONENT = re.compile(r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*")
HOST = re.compile(r"(?:[A-Za-z0-9](?:[A-Za-z0-9.-]*[A-Za-z0-9])?|\[[0-9A-Fa-f:]+\])(?::[0-9]{1,5})?")
MAX_NAME = 255


@dataclass(frozen=True)
class Reference:
    host: str
    path: str
    tag: str = ""
    digest: str = ""

    @property
    def repository(self) -> str:
        return f"{self.host}/{self.path}"

    @property
    def version(self) -> str:
        """The digest or tag to request from a registry."""
        return self.digest or self.tag or "latest"

    @property
    def local(self) -> bool:
        """Whether this names an image in an engine's own store, with no registry behind it."""
        return self.host == "localhost"

    def __str__(self) -> str:
        return self.repository + (f":{self.tag}" if self.tag else "") + (f"@{self.digest}" if self.digest else "")


def standard_name(name: str) -> str:
    """Translate enroot's `[USER@]HOST#PATH:TAG` and `:sha256:...` to the standard syntax."""
    name = re.sub(r"^(?:[^/#]*@)?([^/#@]+)#", r"\1/", name)
    return re.sub(r":(sha256:[0-9a-f]{64})$", r"@\1", name)


def parse_reference(text: str, at: Place | None = None) -> Reference:
    def refuse(reason: str, advice: str = "") -> Exception:
        return bad_input(f'"{text}" is not an image name: {reason}', at, advice)

    if "://" in text:
        raise refuse("it starts like a URL", f'Did you mean "{text.split("://", 1)[1]}"?')
    name, pinned, digest = text.partition("@")
    if pinned and not DIGEST.fullmatch(digest):
        raise refuse('a digest is "sha256:" and 64 hexadecimal digits')
    tag = ""
    if ":" in name.rpartition("/")[2]:
        name, _, tag = name.rpartition(":")
        if not TAG.fullmatch(tag):
            raise refuse(f'"{tag}" is not a tag', TAG_RULE)
    host, slash, path = name.partition("/")
    if not slash or not ("." in host or ":" in host or host == "localhost"):
        host, path = DOCKER_HUB, name
    if not HOST.fullmatch(host):
        raise refuse(f'"{host}" is not a host')
    if not all(COMPONENT.fullmatch(part) for part in path.lower().split("/")):
        raise refuse('its path takes letters and digits, with ".", "_", "-" and "/" between them')
    if path != path.lower():
        raise refuse("its path must be lower case", f'Did you mean "{name.lower()}{text[len(name) :]}"?')
    if len(name) > MAX_NAME:
        raise refuse(f"it is longer than {MAX_NAME} characters")
    host = host.lower()
    if host in (DOCKER_HUB, "index.docker.io", "registry-1.docker.io"):
        host, path = DOCKER_HUB, path if "/" in path else f"library/{path}"
    return Reference(host, path, tag=tag, digest=digest)
