"""An `Image`: a config and its layers, wherever they are stored."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Protocol

from imgbuild.errors import Error
from imgbuild.oci.platform import Platform
from imgbuild.oci.reference import DIGEST, Reference

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MAX_DOCUMENT = 16 << 20  # for an index, a manifest or a config


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


Opener = Callable[[], AbstractContextManager[Readable]]


@dataclass(frozen=True)
class RuntimeConfig:
    """The part of a config that says how a container starts."""

    env: Mapping[str, str] = field(default_factory=dict)
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    workdir: str = ""
    user: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    volumes: tuple[str, ...] = ()  # Only read: `document` leaves them out, so they stay as the base has them.

    @property
    def gpu(self) -> bool:
        """Whether it asks runtimes for NVIDIA's driver."""
        return self.env.get("NVIDIA_VISIBLE_DEVICES", "void") not in ("", "void")

    def document(self) -> dict[str, object]:
        """Return it as the `config` section of an image's config."""
        fields = {
            "User": self.user,
            "Env": [f"{name}={value}" for name, value in self.env.items()],
            "Entrypoint": self.entrypoint,
            "Cmd": self.cmd,
            "WorkingDir": self.workdir,
            "Labels": self.labels,
        }
        return {key: value for key, value in fields.items() if value}


@dataclass(frozen=True)
class Config:
    digest: str  # The image's ID.
    platform: Platform
    created: int
    runtime: RuntimeConfig
    diff_ids: tuple[str, ...]  # The digests of the layers' uncompressed tar streams, lowest first.
    # The whole document. From Docker or podman it is a reconstruction, whose digest is not the image's ID.
    data: bytes = field(default=b"", repr=False, compare=False)

    @property
    def contents(self) -> str:
        """A digest of the layers and the runtime config, which is the same in every store and format."""
        return digest_of(json.dumps([self.diff_ids, self.runtime.document()], sort_keys=True).encode())

    @property
    def triggers(self) -> list[str]:
        """Its ONBUILD instructions."""
        return list((json.loads(self.data).get("config") or {}).get("OnBuild") or ())


@dataclass(frozen=True)
class Layer:
    diff_id: str
    open: Opener  # Opens the stored bytes, compressed or not. Nothing is fetched or exported before this is called.
    # The digest of the stored bytes. It and `media_type` are set only if the source has a manifest.
    digest: str | None = None
    size: int | None = None
    media_type: str = ""
    home: Reference | None = None  # A repository that has the stored bytes.


@dataclass(frozen=True)
class Image:
    config: Config
    layers: tuple[Layer, ...]


def digest_of(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def read_document(stream: Readable, what: str, digest: str | None = None) -> bytes:
    """Read a stream of at most MAX_DOCUMENT bytes, and check its digest if one is given."""
    data = b""
    while chunk := stream.read(1 << 20):
        data += chunk
        if len(data) > MAX_DOCUMENT:
            raise Error(f"{what} is over the limit of {MAX_DOCUMENT >> 20} MiB")
    if digest and digest_of(data) != digest:
        raise Error(f"{what} has the digest {digest_of(data)}, not {digest}")
    return data


def parse_json(data: bytes, what: str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Error(f"{what} is not valid JSON: {error}") from error


@contextmanager
def parsing(what: str, *also: type[Exception]) -> Iterator[None]:
    """Report the exceptions that JSON of the wrong shape causes."""
    caught: tuple[type[Exception], ...] = (AttributeError, KeyError, TypeError, ValueError, OverflowError, *also)
    try:
        yield
    except caught as error:
        raise Error(f"{what} is malformed: {type(error).__name__}: {error}") from error


def parse_config(data: bytes) -> Config:
    document = parse_json(data, "the image's config")
    with parsing("the image's config"):
        section = document.get("config") or {}
        variables = (text.partition("=") for text in _texts(section.get("Env")))
        labels = section.get("Labels") or {}
        runtime = RuntimeConfig(
            env={name: value for name, _, value in variables},
            entrypoint=_texts(section.get("Entrypoint")),
            cmd=_texts(section.get("Cmd")),
            workdir=_text(section.get("WorkingDir") or ""),
            user=_text(section.get("User") or ""),
            labels=dict(zip(_texts(list(labels)), _texts(list(labels.values())), strict=True)),
            volumes=_texts(list(section.get("Volumes") or ())),
        )
        diff_ids = _texts(document["rootfs"].get("diff_ids"))
        if not all(map(DIGEST.fullmatch, diff_ids)):
            raise ValueError("a layer's digest is not a sha256")
        if document.get("os", "linux") not in ("linux", ""):
            raise Error(f"this is an image for {document['os']}, not for Linux")
        platform = Platform(_text(document.get("architecture") or "amd64"), _text(document.get("variant") or ""))
        created = int(datetime.fromisoformat(document["created"]).timestamp()) if document.get("created") else 0
    return Config(digest_of(data), platform, max(created, 0), runtime, diff_ids=diff_ids, data=data)


def config_from_document(document: Mapping[str, Any]) -> Config:
    """Serialise a config. Docker and enroot require a history that matches the layers, so add one if needed."""
    history, layers = document.get("history") or [], document["rootfs"]["diff_ids"] or []
    if sum(not step.get("empty_layer") for step in history) != len(layers):
        history = [*({**step, "empty_layer": True} for step in history), *[{"created_by": ""}] * len(layers)]
    return parse_config(json.dumps({**document, "history": history}, separators=(",", ":")).encode())


def timestamp(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _text(value: object) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise TypeError(f"{value!r:.40} is not text")
    value.encode()  # Rejects lone surrogates.
    return value


def _texts(value: object) -> tuple[str, ...]:
    if value is not None and not isinstance(value, list):
        raise TypeError(f"{value!r:.40} is not a list")
    return tuple(map(_text, value or ()))
