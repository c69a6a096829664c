"""A SIF or .sqsh in a registry: an OCI manifest with an empty config, and the file as its one layer."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imgbuild.errors import afresh_if_stale
from imgbuild.oci import manifest
from imgbuild.oci.manifest import ARTIFACT_KIND, ARTIFACTS, Artifact, Descriptor
from imgbuild.progress import Progress
from imgbuild.registry.repository import Repository
from imgbuild.registry.upload import Refused, Uploader
from imgbuild.system import limits, threads
from imgbuild.system.digests import file_digest
from imgbuild.system.download import drain

TITLE = "org.opencontainers.image.title"
# The config's type, and other fields, as `oras push` sends them: from version 1.1 on, and before.
GENERIC_TYPES = {
    "application/vnd.oci.empty.v1+json": {"artifactType": "application/vnd.unknown.artifact.v1"},
    "application/vnd.unknown.config.v1+json": {},
}


@dataclass(frozen=True)
class File:
    path: Path
    kind: str
    uploader: Uploader


def push_artifacts(files: Sequence[File], progress: Progress) -> list[File]:
    """Return those that the registry has taken only under generic media types."""

    def upload(file: File) -> Descriptor:
        size = file.path.stat().st_size
        with progress.task(f"Pushing {file.uploader.reference}", size) as task:
            if not file.uploader.has(digest := file_digest(file.path)):
                file.uploader.send_file(file.path, digest, task.advance)
        return Descriptor(ARTIFACTS[file.kind][1], digest, size)

    for file in files:
        file.uploader.check_size(str(file.path), file.path.stat().st_size)
    blobs = threads.each(upload, files, at_once=limits.connections())
    return [file for file, blob in zip(files, blobs, strict=True) if not _send_manifest(file, blob, progress)]


def _send_manifest(file: File, blob: Descriptor, progress: Progress) -> bool:
    """Return whether the registry has taken the file's own media types."""
    config = file.uploader.send_bytes(b"{}", ARTIFACTS[file.kind][0])

    def document(config: Descriptor, blob: Descriptor, **annotations: str) -> dict[str, Any]:
        layer = blob.document() | {"annotations": {TITLE: file.path.name, **annotations}}
        return {"schemaVersion": 2, "mediaType": manifest.OCI_MANIFEST, "config": config.document(), "layers": [layer]}

    try:
        file.uploader.send_manifest(document(config, blob))
        return True
    except Refused as refusal:
        blob = blob._replace(media_type=manifest.OCI_LAYER)
        for config_type, fields in GENERIC_TYPES.items():
            generic = document(config._replace(media_type=config_type), blob, **{ARTIFACT_KIND: file.kind})
            with contextlib.suppress(Refused):
                file.uploader.send_manifest(generic | fields)
                progress.warn(
                    f"{refusal.summary}\nSo it has generic media types. `imgbuild convert` and `oras pull` fetch it"
                    + (", but `apptainer pull oras://` does not." if file.kind == "sif" else ".")
                )
                return False
        raise


def fetch_artifact(repository: Repository, artifact: Artifact, path: Path, progress: Progress) -> bool:
    """Download a published file. Return False if `path` holds it already."""
    blob, mode = artifact.blob, 0o777 if artifact.kind == "sif" else 0o666
    if path.is_file() and path.stat().st_size == blob.size and file_digest(path) == blob.digest:
        progress.note(f"Up to date: {path}")
        return False

    def fetch() -> None:
        with (
            progress.task(f"Downloading {repository.reference}", blob.size) as task,
            repository.blob(blob.digest, blob.size, to=path, mode=mode) as body,
        ):
            drain(body, task.advance, blob.size)

    afresh_if_stale(fetch)
    return True
