"""The files of a stage, after some of its steps."""

import threading
from collections.abc import Iterable

from imgbuild.convert.codec import Codec
from imgbuild.convert.layers import Packed
from imgbuild.convert.merged import MergedFiles
from imgbuild.engines.builtin.images import Images, StoredLayer
from imgbuild.oci.image import digest_of
from imgbuild.oci.merge import Tree
from imgbuild.progress import Progress


class Snapshot:
    """Layers are merged only when someone asks for the files, so a cached step reads none."""

    def __init__(self, layers: Iterable[StoredLayer], images: Images, codec: Codec, progress: Progress) -> None:
        self.layers = list(layers)
        self._images, self._codec, self._progress = images, codec, progress
        self._files, self._merged = MergedFiles(Tree(progress.warn)), 0
        self._lock = threading.Lock()  # Several stages may copy from this one at once.

    def key(self, count: int | None = None) -> str:
        """Return a digest of the first `count` layers, or of all."""
        return digest_of(" ".join(layer.diff_id for layer in self.layers[:count]).encode()).removeprefix("sha256:")

    @property
    def base_count(self) -> int:
        """How many layers have come from elsewhere. Ours follow them."""
        return max((count for count, layer in enumerate(self.layers, 1) if layer.blob), default=0)

    def packed(self, start: int, end: int | None = None) -> list[Packed]:
        return self._images.packed(self.layers[start:end], self._codec, self._progress)

    def files(self) -> MergedFiles:
        with self._lock:
            for packed in self.packed(self._merged):
                self._files.tree.apply_listed(packed)
                self._merged += 1
        return self._files

    def fork(self) -> "Snapshot":
        return Snapshot(self.layers, self._images, self._codec, self._progress)

    def first(self, count: int) -> "Snapshot":
        if count == len(self.layers):
            return self
        return Snapshot(self.layers[:count], self._images, self._codec, self._progress)
