"""From an index or manifest to an `Image`, for any store that serves blobs by digest."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from imgbuild.errors import Error
from imgbuild.oci.image import Image, Layer, Readable, parse_config, parse_json, read_document
from imgbuild.oci.platform import Platform
from imgbuild.oci.reference import DIGEST

MEDIA_TYPES = (
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
)
MAX_INDEX_DEPTH = 4

Fetch = Callable[[str], AbstractContextManager[Readable]]


def load_image(document: Any, platform: Platform, manifest: Fetch, blob: Fetch) -> Image:
    try:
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
            raise Error(f"this is {'a SIF' if '.sif.' in kind else 'an artifact'} ({kind}), not an image")
        digest = _digest(document["config"])
        stored = [(_digest(layer), int(layer["size"])) for layer in document["layers"]]
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise Error(f"the image's manifest is malformed: {type(error).__name__}: {error}") from error
    with blob(digest) as stream:
        config = parse_config(read_document(stream, "the image's config", digest))
    if len(stored) != len(config.diff_ids):
        raise Error(f"the manifest lists {len(stored)} layers, and the config {len(config.diff_ids)}")
    layers = (
        Layer(diff_id, functools.partial(blob, digest), digest, size)
        for diff_id, (digest, size) in zip(config.diff_ids, stored, strict=True)
    )
    return Image(config, tuple(layers))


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
    raise Error(
        f"the image has no {wanted} version; it has {', '.join(offered) or 'none at all'}",
        advice="Choose one with --platform." if offered else "",
    )
