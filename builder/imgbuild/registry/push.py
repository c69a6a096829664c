"""Pushes an `Image` to a registry. Only the layers that the registry lacks are read."""

import contextlib
import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import deflate

from imgbuild.errors import Error
from imgbuild.oci import manifest
from imgbuild.oci.image import Image, Layer, Readable
from imgbuild.oci.layer import CHUNK, DAMAGE, decompressed
from imgbuild.oci.manifest import Descriptor
from imgbuild.oci.reference import DIGEST, Reference, parse_reference
from imgbuild.progress import Progress
from imgbuild.registry.upload import Uploader
from imgbuild.system import atomic, cache, threads

UPLOADS_AT_ONCE = 3
GZIP_LEVEL = 6
# A gzip file may have many members. Each is compressed separately, so any number of cores gives the same bytes.
GZIP_MEMBER = 4 << 20


def push_image(
    image: Image, uploader: Uploader, progress: Progress, relatives: Iterable[Image] = (), tagged: bool = True
) -> Descriptor:
    """`relatives` are images in registries that may share layers with this one, such as its base."""
    with progress.task(f"Pushing {uploader.reference}") as task, cache.scratch() as scratch:
        known: list[Layer] = []
        with contextlib.suppress(Error):  # The tag's previous image, if there is one.
            known += uploader.repository.image(image.config.platform).layers
        known += [layer for other in relatives for layer in other.layers]
        stored: dict[str, Descriptor] = {}
        sending: deque[Future[None]] = deque()
        uploaded = 0
        with threads.pool(UPLOADS_AT_ONCE) as pool:
            for layer in image.layers:
                if layer.diff_id in stored:
                    continue
                if present := _find_in_registry(uploader, layer, known):
                    stored[layer.diff_id] = present
                    continue
                path = scratch / layer.diff_id
                stored[layer.diff_id] = blob = _write_blob(layer, path)
                if not uploader.has(blob.digest):
                    sending.append(pool.submit(_send, uploader, path, blob, task.advance))
                    uploaded += 1
                while len(sending) > UPLOADS_AT_ONCE or (sending and sending[0].done()):
                    sending.popleft().result()
            for upload in sending:
                upload.result()
        for diff_id, blob in stored.items():
            _record_push(diff_id, blob, uploader.reference)
        layers = [stored[layer.diff_id] for layer in image.layers]
        config = uploader.send_bytes(image.config.data, manifest.DOCKER_CONFIG)
        sent = uploader.send_manifest(manifest.image_manifest(config, layers), tagged=tagged)
    progress.note(f"Uploaded {uploaded} of {len(stored)} layers; the registry had {len(stored) - uploaded}")
    return sent


def _find_in_registry(uploader: Uploader, layer: Layer, known: Sequence[Layer]) -> Descriptor | None:
    """Return the layer's blob if the registry has it or can mount it. A layer with a digest keeps that digest."""
    gzipped = [other for other in known if other.diff_id == layer.diff_id and other.media_type.endswith("gzip")]
    for blob in [layer] if layer.digest else [*gzipped, *_earlier_push(layer)]:
        assert blob.digest and blob.size is not None
        if uploader.has(blob.digest) or (blob.home and uploader.mount(blob.digest, blob.home)):
            return Descriptor(blob.media_type, blob.digest, blob.size)
    return None


def _send(uploader: Uploader, path: Path, blob: Descriptor, advance: Callable[[int], None]) -> None:
    uploader.send_file(path, blob.digest, advance)
    path.unlink()


def _write_blob(layer: Layer, path: Path) -> Descriptor:
    """Copy a layer that has a digest as it is stored, and gzip any other."""
    blob_hash, plain_hash, name = hashlib.sha256(), hashlib.sha256(), layer.digest or layer.diff_id
    with layer.open() as stream, path.open("wb") as file:
        if layer.digest:
            kind, checked, chunks = layer.media_type, blob_hash, iter(lambda: stream.read(CHUNK), b"")
        else:
            kind, checked, chunks = manifest.DOCKER_LAYER, plain_hash, _gzipped(decompressed(stream), plain_hash.update)
        try:
            for chunk in chunks:
                blob_hash.update(chunk)
                file.write(chunk)
        except DAMAGE as error:
            raise Error(f"the layer {name} is truncated or damaged: {error}") from error
        if (found := f"sha256:{checked.hexdigest()}") != name:
            raise Error(f"the layer {name} is damaged: its bytes have the digest {found}")
        return Descriptor(kind, f"sha256:{blob_hash.hexdigest()}", file.tell())


def _gzipped(stream: Readable, on_input: Callable[[bytes], None]) -> Iterator[bytes]:
    with threads.pool() as pool:
        pending: deque[Future[bytes]] = deque()
        while chunk := stream.read(GZIP_MEMBER):
            pending.append(pool.submit(lambda data: bytes(deflate.gzip_compress(data, GZIP_LEVEL)), chunk))
            on_input(chunk)
            if len(pending) > threads.workers():
                yield pending.popleft().result()
        yield from (member.result() for member in pending)


def _record_path(diff_id: str) -> Path:
    return cache.directory("pushed") / diff_id.removeprefix("sha256:")


def _record_push(diff_id: str, blob: Descriptor, home: Reference) -> None:
    """Cache the blob's digest, so that a later push can look for the layer without compressing it first."""
    if blob.media_type.endswith("gzip"):
        with contextlib.suppress(Error), atomic.replace(_record_path(diff_id), 0o600) as file:
            file.write(json.dumps([blob.digest, blob.size, home.repository]).encode())


def _earlier_push(layer: Layer) -> Iterator[Layer]:
    with contextlib.suppress(OSError, ValueError, TypeError, Error), _record_path(layer.diff_id).open("rb") as file:
        digest, size, home = json.load(file)
        if cache.is_ours(file) and DIGEST.fullmatch(digest):
            kind = manifest.DOCKER_LAYER
            yield replace(layer, digest=digest, size=int(size), media_type=kind, home=parse_reference(home))
