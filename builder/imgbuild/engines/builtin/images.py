"""The built-in engine's images, which are files in the cache:

tags/      for each name: an image's ID, and the digest under which it was pulled
images/    for each ID: the config, and a `StoredLayer` for each layer
blobs/     the layers that were pulled or loaded, byte for byte, so that they can be pushed again
layers/    the conversion cache, which alone holds the layers that we have built

The cache may lose any of these at any time. An image that lacks one is not there.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, BinaryIO, cast

import zstandard

from imgbuild.convert.codec import CODECS, Codec
from imgbuild.convert.layers import Packed, open_packed, pack_layers, pack_new_layer
from imgbuild.errors import Error, afresh_if_stale
from imgbuild.oci.image import Config, Image, Layer, Readable, parse_config
from imgbuild.oci.layer import CHUNK, DAMAGE, decompressed
from imgbuild.oci.members import Member, TarStream
from imgbuild.oci.reference import DIGEST, Reference, parse_reference
from imgbuild.progress import Progress, Task, Within
from imgbuild.system import cache, limits, threads


@dataclass(frozen=True)
class StoredLayer:
    diff_id: str
    blob: str = ""  # The digest of its file in blobs/. A layer that we have built has none.
    size: int | None = None
    media_type: str = ""  # Set if a manifest has named the blob.
    home: str = ""  # A repository that has the blob.


@dataclass(frozen=True)
class StoredImage:
    config: Config
    layers: tuple[StoredLayer, ...]


class Images:
    """Every file that has been found stays open, so that no pruning can take it from this process."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        weakref.finalize(self, self._stack.close)
        self._packs: dict[str, Callable[[], Packed]] = {}
        self._blobs: dict[str, BinaryIO] = {}
        self._found: dict[str, StoredImage] = {}
        self._packing = threading.Lock()  # Stages that start together wait for one of them to compress their base.

    def find(self, name: str) -> StoredImage | None:
        """Look up a name or an ID."""
        with contextlib.suppress(Error, TypeError, KeyError):
            digest = name if DIGEST.fullmatch(name) else self._tag(parse_reference(name))["image"]
            if digest in self._found:
                return self._found[digest]
            record = cache.read_record("images", digest)
            config = parse_config(record["config"].encode())
            layers = tuple(StoredLayer(**fields) for fields in record["layers"])
            if config.digest == digest and all(map(self.has, layers)):
                return self._found.setdefault(digest, StoredImage(config, layers))
        return None

    def save(self, config: Config, layers: Sequence[StoredLayer]) -> str:
        record = {"config": config.data.decode(), "layers": list(map(asdict, layers))}
        cache.write_record("images", config.digest, record)
        self._found[config.digest] = StoredImage(config, tuple(layers))
        return config.digest

    def tag(self, image: str, reference: Reference, pulled_as: str = "") -> None:
        cache.write_record("tags", _key(reference), {"image": image, "pulled_as": pulled_as})

    def pulled_as(self, reference: Reference) -> str:
        return self._tag(reference).get("pulled_as", "")

    def _tag(self, reference: Reference) -> dict[str, str]:
        return dict(cache.read_record("tags", _key(reference)) or {})

    def has(self, layer: StoredLayer) -> bool:
        return self._open_blob(layer) if layer.blob else self._open_pack(layer.diff_id)

    def _open_blob(self, layer: StoredLayer) -> bool:
        if layer.blob not in self._blobs:
            with contextlib.suppress(OSError):
                file = self._stack.enter_context(_blob_path(layer.blob).open("rb"))
                if cache.is_ours(file) and os.fstat(file.fileno()).st_size == layer.size:
                    cache.mark_used(_blob_path(layer.blob))
                    self._blobs[layer.blob] = file
        return layer.blob in self._blobs

    def _open_pack(self, diff_id: str) -> bool:
        for codec in CODECS.values():
            if diff_id not in self._packs and (load := open_packed(diff_id, codec, self._stack, thorough=False)):
                self._packs[diff_id] = functools.cache(load)
        return diff_id in self._packs

    def packed(self, layers: Sequence[StoredLayer], codec: Codec, progress: Progress) -> list[Packed]:
        """Return these layers in the conversion cache's form, after compressing the blobs that are not there yet."""
        if not all(layer.diff_id in self._packs for layer in layers):
            with self._packing:
                self._pack(layers, codec, progress)
        return [self._packs[layer.diff_id]() for layer in layers]

    def _pack(self, layers: Sequence[StoredLayer], codec: Codec, progress: Progress) -> None:
        if missing := [layer for layer in layers if not self._open_pack(layer.diff_id)]:
            fallback = Path(tempfile.gettempdir())
            try:
                packs, _ = pack_layers(list(map(self.layer, missing)), codec, fallback, self._stack, progress)
            except Error:
                for layer in missing:  # So that the next build pulls a damaged blob again.
                    _blob_path(layer.blob).unlink(missing_ok=True)
                raise
            for packed in packs.values():
                self._remember(packed)

    def _remember(self, packed: Packed) -> None:
        self._packs[packed.diff_id] = lambda: packed

    def add_layer(self, members: Iterable[Member], codec: Codec) -> StoredLayer | None:
        """Store a new layer. Return None if it would be empty."""
        packed = pack_new_layer(members, codec)
        self._stack.enter_context(packed.file)
        self._remember(packed)
        return StoredLayer(packed.diff_id) if packed.listing else None

    def add_image(self, image: Image, advance: Callable[[int], None]) -> str:
        """Store an image from elsewhere, and return its ID."""
        config = parse_config(image.config.data)  # Docker's and podman's ID is not the digest of what they tell us.
        return self.save(config, [self._add_blob(layer, advance) for layer in image.layers])

    def pull(self, image: Image, codec: Codec, task: Task) -> str:
        """Like `add_image`, for an image that keeps its own blobs in blobs/. They are compressed as they arrive."""

        def keep(layer: Layer) -> None:
            with layer.open() as stream:
                while stream.read(CHUNK):
                    pass

        def missing() -> list[Layer]:
            return list({layer.digest: layer for layer in image.layers if not self._open_blob(_stored(layer))}.values())

        for layer in missing():  # It may be there, but cut short or another user's.
            _blob_path(str(layer.digest)).unlink(missing_ok=True)
        packs, _ = pack_layers(missing(), codec, Path(tempfile.gettempdir()), self._stack, Within(task))
        for packed in packs.values():
            self._remember(packed)
        threads.each(lambda layer: afresh_if_stale(lambda: keep(layer)), missing(), at_once=limits.connections())
        return self.add_image(image, task.advance)

    def _add_blob(self, layer: Layer, advance: Callable[[int], None]) -> StoredLayer:
        stored = _stored(layer)
        if layer.digest and self._open_blob(stored):
            return stored
        hashed = hashlib.sha256()
        with cache.scratch() as scratch, layer.open() as stream:
            with (scratch / "blob").open("wb") as file:
                try:
                    source = stream if layer.digest else _compressed(stream)
                    while chunk := source.read(CHUNK):
                        hashed.update(chunk)
                        advance(file.write(chunk))
                except DAMAGE as error:
                    raise Error(f"the layer {layer.diff_id} is truncated or damaged: {error}") from error
                stored = replace(stored, blob=f"sha256:{hashed.hexdigest()}", size=file.tell())
            if layer.digest not in (None, stored.blob):
                raise Error(f"the layer {layer.digest} is damaged: its bytes have the digest {stored.blob}")
            self._blobs[stored.blob] = self._stack.enter_context((scratch / "blob").open("rb"))
            (scratch / "blob").replace(cache.directory("blobs") / _blob_path(stored.blob).name)
        return stored

    def layer(self, stored: StoredLayer) -> Layer:
        if not stored.blob:
            load = self._packs[stored.diff_id]
            return Layer(stored.diff_id, lambda: contextlib.nullcontext(TarStream(load().members())))
        # Opened anew, so that each reader has its own position.
        path = Path(f"/proc/self/fd/{self._blobs[stored.blob].fileno()}")
        digest, home = stored.blob if stored.media_type else None, parse_reference(stored.home) if stored.home else None
        return Layer(stored.diff_id, lambda: path.open("rb"), digest, stored.size, stored.media_type, home)


def _stored(layer: Layer) -> StoredLayer:
    home = layer.home.repository if layer.home else ""
    return StoredLayer(layer.diff_id, layer.digest or "", layer.size, layer.media_type, home)


def _key(reference: Reference) -> str:
    return f"{reference.repository} {reference.version}"


def _blob_path(digest: str) -> Path:
    return cache.root() / "blobs" / digest.removeprefix("sha256:")


def _compressed(stream: Readable) -> Readable:
    return zstandard.ZstdCompressor().stream_reader(cast(IO[bytes], decompressed(stream)))
