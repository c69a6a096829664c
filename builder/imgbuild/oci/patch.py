"""A layer that is written directly, with no engine: the repairs of `adapt` or of a build."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from imgbuild.oci.files import Files
from imgbuild.oci.image import Image, Layer, config_from_document, timestamp
from imgbuild.oci.layer import CHUNK
from imgbuild.oci.members import TarStream, members_of


def with_layer(image: Image, layer: Layer, created_by: str, settings: Mapping[str, object] | None = None) -> Image:
    """Return the image with one more layer. `settings` replace those in the `config` section of its config."""
    document = json.loads(config_from_document(json.loads(image.config.data)).data)
    document["config"] = {**(document.get("config") or {}), **(settings or {})}
    document["rootfs"] = {"type": "layers", "diff_ids": [*image.config.diff_ids, layer.diff_id]}
    document["history"].append({"created": timestamp(image.config.created), "created_by": created_by})
    return Image(config_from_document(document), (*image.layers, layer))


def new_layer(files: Files, paths: Iterable[str]) -> Layer:
    """Return these paths as `files` has them, and read them from there whenever the layer is opened.

    Their parents are included, or an engine would reset those modes.
    """
    names = sorted({str(one) for path in map(PurePosixPath, paths) for one in (path, *path.parents[:-1])})
    nodes = [(name, node) for name in names if (node := files.at(name))]
    stream, hashed, size = TarStream(members_of(nodes, files.chunks)), hashlib.sha256(), 0
    while chunk := stream.read(CHUNK):
        hashed.update(chunk)
        size += len(chunk)
    digest = f"sha256:{hashed.hexdigest()}"
    return Layer(digest, lambda: contextlib.nullcontext(TarStream(members_of(nodes, files.chunks))), size=size)
