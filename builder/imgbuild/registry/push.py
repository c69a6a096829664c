"""Pushes an `Image` to a registry. Only the layers that the registry lacks are read."""

import contextlib
import functools
import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import deflate

from imgbuild.errors import Damaged, Error, afresh_if_stale
from imgbuild.oci import manifest
from imgbuild.oci.image import Image, Layer, Readable
from imgbuild.oci.layer import CHUNK, DAMAGE, decompressed
from imgbuild.oci.manifest import Descriptor
from imgbuild.oci.reference import DIGEST, Reference, parse_reference
from imgbuild.progress import Progress
from imgbuild.registry.connection import Unreachable
from imgbuild.registry.repository import Repository
from imgbuild.registry.upload import Uploader
from imgbuild.system import atomic, cache, limits, threads

MAX_WAITING_BYTES = 2 << 30  # While the blobs in scratch space are larger than this, no other is written.
GZIP_LEVEL = 6
# A gzip file may have many members. Each is compressed separately, so any number of cores gives the same bytes.
GZIP_MEMBER = 4 << 20


def push_image(
    image: Image, uploader: Uploader, progress: Progress, base: Reference | None = None, tagged: bool = True
) -> Descriptor:
    """`base` is an image in the same registry that may share layers with this one."""
    for layer in image.layers:
        if layer.digest and layer.size:
            uploader.check_size(f"the layer {layer.digest}", layer.size)
    known = functools.cache(
        lambda: [*_layers_of(uploader.reference, uploader, image), *_layers_of(base, uploader, image)]
    )
    stored: dict[str, Descriptor] = {}
    sending: dict[Future[None], int] = {}
    uploaded, at_once = 0, limits.connections()

    def finish_some() -> None:
        for upload in threads.first_done(sending):
            upload.result()
            del sending[upload]

    with progress.task(f"Pushing {uploader.reference}") as task, cache.scratch() as scratch:
        with threads.Pool(at_once if at_once > 1 else 0) as pool:
            for layer in image.layers:
                if present := stored.get(layer.diff_id) or find_in_registry(uploader, layer, known):
                    stored[layer.diff_id] = present
                    continue
                while (
                    len(sending) > at_once
                    or sum(sending.values()) > MAX_WAITING_BYTES
                    or any(map(Future.done, sending))
                ):
                    finish_some()
                path = scratch / layer.diff_id
                stored[layer.diff_id] = blob = afresh_if_stale(functools.partial(_write_blob, layer, path))
                uploader.check_size(f"the layer {layer.diff_id}", blob.size)
                if uploader.has(blob.digest):
                    path.unlink()
                else:
                    sending[pool.submit(_send, uploader, path, blob, task.advance)] = blob.size
                    uploaded += 1
            while sending:
                finish_some()
        for diff_id, blob in stored.items():
            _record_push(diff_id, blob, uploader.reference)
        layers = [stored[layer.diff_id] for layer in image.layers]
        config = uploader.send_bytes(image.config.data, manifest.DOCKER_CONFIG)
        sent = uploader.send_manifest(manifest.image_manifest(config, layers), tagged=tagged)
        with contextlib.suppress(Error):
            cache.write_record("pushed", sent.digest, True)
    progress.note(f"Uploaded {uploaded} of {len(stored)} layers; the registry had {len(stored) - uploaded}")
    return sent


def _layers_of(name: Reference | None, uploader: Uploader, like: Image) -> Sequence[Layer]:
    """Return the layers of an image in the registry, unless we have pushed it and so know them already."""
    if name is None:
        return ()
    repository = uploader.repository if name == uploader.reference else Repository(name, uploader.access)
    try:
        if not cache.read_record("pushed", repository.stated_digest(name.version)):
            return repository.image(like.config.platform).layers
    except Unreachable:
        raise
    except Error:  # It only saves work.
        pass
    return ()


def find_in_registry(
    uploader: Uploader, layer: Layer, known: Callable[[], Iterable[Layer]] = tuple
) -> Descriptor | None:
    """Return the layer's blob if the registry has it or can mount it. A layer with a digest keeps that digest."""

    def candidates() -> Iterator[Layer]:
        yield from _earlier_push(layer)
        yield from (other for other in known() if other.diff_id == layer.diff_id and other.media_type.endswith("gzip"))

    for blob in [layer] if layer.digest else candidates():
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
            raise Damaged(f"the layer {name} is truncated or damaged: {error}") from error
        if (found := f"sha256:{checked.hexdigest()}") != name:
            raise Damaged(f"the layer {name} is damaged: its bytes have the digest {found}")
        return Descriptor(kind, f"sha256:{blob_hash.hexdigest()}", file.tell())


def _gzipped(stream: Readable, on_input: Callable[[bytes], None]) -> Iterator[bytes]:
    with threads.pool() as pool:
        pending: deque[Future[bytes]] = deque()
        while chunk := stream.read(GZIP_MEMBER):
            pending.append(pool.submit(lambda data: bytes(deflate.gzip_compress(data, GZIP_LEVEL)), chunk))
            on_input(chunk)
            if len(pending) > limits.workers():
                yield pending.popleft().result()
        yield from (member.result() for member in pending)


def _record_path(diff_id: str) -> Path:
    return cache.directory("pushed") / diff_id.removeprefix("sha256:")


def _record_push(diff_id: str, blob: Descriptor, home: Reference) -> None:
    """Cache the blob's digest, so that a later push can look for the layer without compressing it first."""
    if blob.media_type.endswith("gzip"):
        with contextlib.suppress(Error), atomic.replace(_record_path(diff_id), 0o600, durable=False) as file:
            file.write(json.dumps([blob.digest, blob.size, home.repository]).encode())


def _earlier_push(layer: Layer) -> Iterator[Layer]:
    with contextlib.suppress(OSError, ValueError, TypeError, Error), _record_path(layer.diff_id).open("rb") as file:
        digest, size, home = json.load(file)
        if cache.is_ours(file) and DIGEST.fullmatch(digest):
            kind = manifest.DOCKER_LAYER
            yield replace(layer, digest=digest, size=int(size), media_type=kind, home=parse_reference(home))
