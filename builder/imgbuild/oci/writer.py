"""Writes an `Image` as a docker archive, which every engine can load."""

import io
import json
import tarfile
import tempfile
from collections.abc import Callable, Container, Sequence
from pathlib import Path

from imgbuild.oci.image import Image, config_from_document, parse_config
from imgbuild.oci.layer import CHUNK, decompressed
from imgbuild.system import atomic


def write_archive(
    image: Image,
    path: Path,
    advance: Callable[[int], None],
    names: Sequence[str] = (),
    without: Container[str] = (),
    *,
    durable: bool = False,
) -> None:
    """`without` lists the diff IDs of layers that the engine already has. They are written as placeholders."""
    config = config_from_document(json.loads(image.config.data))
    if json.loads(config.data) == json.loads(image.config.data):
        config = parse_config(image.config.data)
    config_name = f"{config.digest.removeprefix('sha256:')}.json"
    order = [f"{diff_id.removeprefix('sha256:')}.tar" for diff_id in config.diff_ids]
    manifest = [{"Config": config_name, "RepoTags": list(names), "Layers": order}]
    with atomic.replace(path, durable=durable) as file, tarfile.open(fileobj=file, mode="w") as archive:
        add_file(archive, "manifest.json", json.dumps(manifest).encode())
        add_file(archive, config_name, config.data)
        for name, layer in dict(zip(order, image.layers, strict=True)).items():
            if layer.diff_id in without:
                add_file(archive, name, b"left out")
                continue
            # A tar header comes first and states the size, which is unknown until the layer is decompressed.
            with layer.open() as stored, tempfile.TemporaryFile(dir=path.parent) as plain:
                stream = decompressed(stored)
                while chunk := stream.read(CHUNK):
                    advance(plain.write(chunk))
                member = tarfile.TarInfo(name)
                member.size = plain.tell()
                plain.seek(0)
                archive.addfile(member, plain)


def add_file(archive: tarfile.TarFile, name: str, content: bytes, mode: int = 0o644) -> None:
    member = tarfile.TarInfo(name)
    member.size, member.mode = len(content), mode
    archive.addfile(member, io.BytesIO(content))
