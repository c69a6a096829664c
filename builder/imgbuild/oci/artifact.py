"""A SIF or a .sqsh in a registry: an OCI manifest with an empty config, and the file as its one layer."""

from __future__ import annotations

import hashlib
from pathlib import Path

from imgbuild import atomic
from imgbuild.errors import Error
from imgbuild.oci import manifest
from imgbuild.oci.layer import CHUNK
from imgbuild.oci.manifest import ARTIFACTS, Artifact, Descriptor
from imgbuild.oci.registry import Repository
from imgbuild.oci.upload import Uploader
from imgbuild.progress import Progress

TITLE = "org.opencontainers.image.title"


def push_artifact(path: Path, kind: str, uploader: Uploader, progress: Progress) -> Descriptor:
    config_type, layer_type = ARTIFACTS[kind]
    with progress.task(f"Pushing {uploader.reference}", path.stat().st_size) as task:
        blob = Descriptor(layer_type, _file_digest(path), path.stat().st_size)
        if not uploader.has(blob.digest):
            uploader.send_file(path, blob.digest, task.advance)
        document = {
            "schemaVersion": 2,
            "mediaType": manifest.OCI_MANIFEST,
            "config": uploader.send_bytes(b"{}", config_type).document(),
            "layers": [blob.document() | {"annotations": {TITLE: path.name}}],
        }
        return uploader.send_manifest(document)


def fetch_artifact(repository: Repository, artifact: Artifact, path: Path, progress: Progress) -> bool:
    """Write the file as it is. False if `path` holds it already."""
    blob, digest = artifact.blob, hashlib.sha256()
    if path.is_file() and path.stat().st_size == blob.size and _file_digest(path) == blob.digest:
        progress.note(f"Up to date: {path}")
        return False
    with (
        progress.task(f"Downloading {repository.reference}", blob.size) as task,
        atomic.replace(path, 0o777 if artifact.kind == "sif" else 0o666) as file,
        repository.blob(blob.digest) as stream,
    ):
        while file.tell() <= blob.size and (chunk := stream.read(CHUNK)):
            digest.update(chunk)
            task.advance(file.write(chunk))
        if (found := f"sha256:{digest.hexdigest()}") != blob.digest:
            raise Error(f"{repository.reference} is damaged: its bytes have the digest {found}, not {blob.digest}")
    return True


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()
