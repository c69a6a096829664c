"""An `Image` written as a docker archive, which every engine can load."""

from __future__ import annotations

import hashlib
import io
import json
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from imgbuild import atomic
from imgbuild.oci.image import Image, digest_of
from imgbuild.oci.layer import CHUNK, decompressed


def write_archive(image: Image, path: Path, advance: Callable[[int], None], names: Sequence[str] = ()) -> str:
    """Returns the ID that the image gets. Its config is written anew, so that is not `image.config.digest`."""
    config = image.config
    created = datetime.fromtimestamp(config.created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    document = {
        "architecture": config.platform.architecture,
        "os": "linux",
        "created": created,
        "config": config.runtime.document(),
        "rootfs": {"type": "layers", "diff_ids": config.diff_ids},
        "history": [{"created": created, "created_by": "imgbuild"} for _ in config.diff_ids],
    }
    data = json.dumps(document).encode()
    config_name = f"{hashlib.sha256(data).hexdigest()}.json"
    order = [f"{diff_id.removeprefix('sha256:')}.tar" for diff_id in config.diff_ids]
    manifest = [{"Config": config_name, "RepoTags": list(names), "Layers": order}]
    with atomic.replace(path) as file, tarfile.open(fileobj=file, mode="w") as archive:
        add_file(archive, "manifest.json", json.dumps(manifest).encode())
        add_file(archive, config_name, data)
        for name, layer in dict(zip(order, image.layers, strict=True)).items():
            # A tar header comes first and states the size, which a compressed layer does not tell.
            with layer.open() as stored, tempfile.TemporaryFile(dir=path.parent) as plain:
                stream = decompressed(stored)
                while chunk := stream.read(CHUNK):
                    advance(plain.write(chunk))
                member = tarfile.TarInfo(name)
                member.size = plain.tell()
                plain.seek(0)
                archive.addfile(member, plain)
    return digest_of(data)


def add_file(archive: tarfile.TarFile, name: str, content: bytes, mode: int = 0o644) -> None:
    member = tarfile.TarInfo(name)
    member.size, member.mode = len(content), mode
    archive.addfile(member, io.BytesIO(content))
