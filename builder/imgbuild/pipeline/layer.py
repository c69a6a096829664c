"""A small layer that is written directly, with no engine: `adapt`'s repairs, or new modes after a build."""

import io
import json
import os
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from imgbuild.oci.files import Files
from imgbuild.oci.image import Image, Layer, config_from_document, digest_of, timestamp
from imgbuild.oci.tar import XATTR


@dataclass(frozen=True)
class Written:
    mode: int
    content: bytes | None  # None for a directory.
    link: str = ""  # The target, if it is a symbolic link.


def with_layer(image: Image, layer: Layer, created_by: str, settings: Mapping[str, object] | None = None) -> Image:
    """Return the image with one more layer. `settings` replace those in the `config` section of its config."""
    document = json.loads(config_from_document(json.loads(image.config.data)).data)
    document["config"] = {**(document.get("config") or {}), **(settings or {})}
    document["rootfs"] = {"type": "layers", "diff_ids": [*image.config.diff_ids, layer.diff_id]}
    document["history"].append({"created": timestamp(image.config.created), "created_by": created_by})
    return Image(config_from_document(document), (*image.layers, layer))


def new_layer(files: Files, written: Mapping[str, Written], time: int) -> Layer:
    """Existing paths keep their owners. Parents are included unchanged, or an engine would reset their modes."""
    parents = {str(parent) for path in written for parent in PurePosixPath(path).parents[:-1]}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for path in sorted({*parents, *written}):
            node = files.at(path)
            new = written.get(path) or Written(node.entry.mode if node else 0o755, None)
            member, content = tarfile.TarInfo(path.lstrip("/")), new.content or b""
            member.type = tarfile.DIRTYPE if new.content is None else tarfile.REGTYPE
            if new.link:
                member.type, member.linkname = tarfile.SYMTYPE, new.link
            member.mode, member.mtime, member.size = new.mode, time, len(content)
            if node:
                member.uid, member.gid = node.entry.uid, node.entry.gid
                member.pax_headers = {os.fsdecode(XATTR + key): os.fsdecode(value) for key, value in node.entry.xattrs}
                if new.content == files.read(path, len(content) + 1):
                    member.mtime = node.entry.mtime or time
            archive.addfile(member, io.BytesIO(content))
    data = buffer.getvalue()
    return Layer(digest_of(data), lambda: io.BytesIO(data), size=len(data))
