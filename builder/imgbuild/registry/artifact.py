"""A SIF or .sqsh in a registry: an OCI manifest with an empty config, and the file as its one layer."""

from pathlib import Path

from imgbuild.errors import Error
from imgbuild.oci import manifest
from imgbuild.oci.manifest import ARTIFACTS, Artifact, Descriptor
from imgbuild.progress import Progress
from imgbuild.registry.repository import Repository
from imgbuild.registry.upload import Uploader
from imgbuild.system.digests import file_digest
from imgbuild.system.download import WrongDigest, save

TITLE = "org.opencontainers.image.title"


def push_artifact(path: Path, kind: str, uploader: Uploader, progress: Progress) -> Descriptor:
    config_type, layer_type = ARTIFACTS[kind]
    size = path.stat().st_size
    with progress.task(f"Pushing {uploader.reference}", size) as task:
        blob = Descriptor(layer_type, file_digest(path), size)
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
    """Download a published file. Return False if `path` holds it already."""
    blob, mode = artifact.blob, 0o777 if artifact.kind == "sif" else 0o666
    if path.is_file() and path.stat().st_size == blob.size and file_digest(path) == blob.digest:
        progress.note(f"Up to date: {path}")
        return False
    with progress.task(f"Downloading {repository.reference}", blob.size) as task, repository.blob(blob.digest) as body:
        try:
            save(body.read, path, blob.digest, task.advance, mode=mode, max_size=blob.size)
        except WrongDigest as found:
            summary = f"{repository.reference} is damaged: its bytes have the digest {found}, not {blob.digest}"
            raise Error(summary) from None
    return True
