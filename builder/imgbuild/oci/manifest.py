"""Reads manifests and indexes into an `Image`, from any store that serves blobs by digest, and writes them."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from imgbuild.errors import Error
from imgbuild.oci.image import Image, Layer, Readable, parse_config, parse_json, parsing, read_document
from imgbuild.oci.platform import Platform
from imgbuild.oci.reference import DIGEST

DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
DOCKER_INDEX = "application/vnd.docker.distribution.manifest.list.v2+json"
DOCKER_CONFIG = "application/vnd.docker.container.image.v1+json"
DOCKER_LAYER = "application/vnd.docker.image.rootfs.diff.tar.gzip"
OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
OCI_INDEX = "application/vnd.oci.image.index.v1+json"
OCI_CONFIG = "application/vnd.oci.image.config.v1+json"
OCI_LAYER = "application/vnd.oci.image.layer.v1.tar"
MEDIA_TYPES = (DOCKER_MANIFEST, DOCKER_INDEX, OCI_MANIFEST, OCI_INDEX)
# The media types of a published file's config, and of the file itself.
ARTIFACTS = {
    "sif": ("application/vnd.sylabs.sif.config.v1+json", "application/vnd.sylabs.sif.layer.v1.sif"),
    "sqsh": ("application/vnd.imgbuild.sqsh.config.v1+json", "application/vnd.imgbuild.sqsh.layer.v1.squashfs"),
}
ARTIFACT_KIND = "imgbuild.kind"  # An annotation of the layer, where a registry takes neither of those.
MAX_INDEX_DEPTH = 4

Fetch = Callable[[str], AbstractContextManager[Readable]]


class NoSuchPlatform(Error):
    """An index lacks the requested platform."""


class Descriptor(NamedTuple):
    media_type: str
    digest: str
    size: int

    def document(self) -> dict[str, Any]:
        return {"mediaType": self.media_type, "size": self.size, "digest": self.digest}


class Artifact(NamedTuple):
    kind: str
    blob: Descriptor


def image_manifest(config: Descriptor, layers: Sequence[Descriptor]) -> dict[str, Any]:
    """Use Docker's format where the layers allow it: enroot cannot import OCI's from every registry."""
    suffixes = [next((f"+{c}" for c in ("gzip", "zstd") if blob.media_type.endswith(c)), "") for blob in layers]
    docker = set(suffixes) <= {"+gzip"}
    return {
        "schemaVersion": 2,
        "mediaType": DOCKER_MANIFEST if docker else OCI_MANIFEST,
        "config": config._replace(media_type=DOCKER_CONFIG if docker else OCI_CONFIG).document(),
        "layers": [
            blob._replace(media_type=DOCKER_LAYER if docker else OCI_LAYER + suffix).document()
            for blob, suffix in zip(layers, suffixes, strict=True)
        ],
    }


def index(manifests: Sequence[tuple[Descriptor, Platform]]) -> dict[str, Any]:
    docker = all(found.media_type == DOCKER_MANIFEST for found, _ in manifests)
    entries = [found.document() | {"platform": platform.document()} for found, platform in manifests]
    return {"schemaVersion": 2, "mediaType": DOCKER_INDEX if docker else OCI_INDEX, "manifests": entries}


def artifact_in(document: Any) -> Artifact | None:
    """Return the SIF or .sqsh that a manifest holds, if any."""
    try:
        [layer] = document["layers"]
        blob = Descriptor(layer["mediaType"], _digest(layer), int(layer["size"]))
        stated = (layer.get("annotations") or {}).get(ARTIFACT_KIND)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        return None
    kinds = (kind for kind, types in ARTIFACTS.items() if blob.media_type == types[1] or stated == kind)
    return next((Artifact(kind, blob) for kind in kinds), None)


def load_image(document: Any, platform: Platform, *, manifest: Fetch, blob: Fetch) -> Image:
    """Follow an index or manifest to the platform's image. `manifest` and `blob` open one by its digest."""
    with parsing("the image's manifest"):
        for _ in range(MAX_INDEX_DEPTH):
            if "manifests" not in document:
                break
            digest = _digest(_for_platform(document["manifests"], platform))
            with manifest(digest) as stream:
                document = parse_json(read_document(stream, "the manifest", digest), "the manifest")
        if document.get("schemaVersion") == 1:
            raise Error("the image has a version 1 manifest", advice="Push it again with a current tool.")
        kind = document["config"].get("mediaType", "image")
        if "image" not in kind:
            artifact = artifact_in(document)
            raise Error(f"this is {f'a .{artifact.kind} file' if artifact else 'an artifact'} ({kind}), not an image")
        digest = _digest(document["config"])
        stored = [
            Descriptor(str(layer.get("mediaType", DOCKER_LAYER)), _digest(layer), int(layer["size"]))
            for layer in document["layers"]
        ]
    with blob(digest) as stream:
        config = parse_config(read_document(stream, "the image's config", digest))
    if len(stored) != len(config.diff_ids):
        raise Error(f"the manifest lists {len(stored)} layers, and the config {len(config.diff_ids)}")
    layers = (
        Layer(diff_id, functools.partial(blob, digest), digest=digest, size=size, media_type=kind)
        for diff_id, (kind, digest, size) in zip(config.diff_ids, stored, strict=True)
    )
    return Image(config, tuple(layers))


def platform_digest(document: Any, platform: Platform) -> str | None:
    """Return the digest of the platform's manifest in an index, or None if `document` is not an index."""
    with parsing("the image's index"):
        return _digest(_for_platform(document["manifests"], platform)) if "manifests" in document else None


def _digest(descriptor: Any) -> str:
    digest: str = descriptor["digest"]
    if not DIGEST.fullmatch(digest):
        raise ValueError(f"{digest!r:.80} is not a sha256 digest")
    return digest


def _for_platform(descriptors: list[Any], wanted: Platform) -> Any:
    offered = []
    for descriptor in descriptors:
        platform = descriptor.get("platform")
        if platform is None:
            return descriptor
        if platform["os"] == "unknown":  # An attestation.
            continue
        names = [platform["os"], platform["architecture"], platform.get("variant", "")]
        if names[0] == "linux" and wanted.accepts(Platform(*names[1:])):
            return descriptor
        offered.append("/".join(filter(None, names)))
    available, advice = ", ".join(offered) or "none at all", "Choose one with --platform." if offered else ""
    raise NoSuchPlatform(f"the image has no {wanted} version; it has {available}", advice=advice)
