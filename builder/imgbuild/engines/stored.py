"""An engine's image as an `Image`. Layers are exported only when read, and only from that one upwards."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from imgbuild import cache
from imgbuild.engines.protocol import Store
from imgbuild.errors import Error
from imgbuild.oci.image import Config, Image, Layer, Opener, Readable
from imgbuild.oci.reference import Reference
from imgbuild.oci.writer import write_archive
from imgbuild.progress import Progress


@contextlib.contextmanager
def open_stored(engine: Store, config: Config, progress: Progress) -> Iterator[Image]:
    with contextlib.ExitStack() as stack:
        exported: dict[str, Opener] = {}

        def opened(diff_id: str) -> contextlib.AbstractContextManager[Readable]:
            if diff_id not in exported:
                first, count = config.diff_ids.index(diff_id), len(config.diff_ids)
                folder = stack.enter_context(cache.scratch())
                with progress.task(f"Exporting {count - first} of {count} layers from {engine.name}") as task:
                    exported.update(stack.enter_context(engine.export(config, first, folder, task)))
            return exported[diff_id]()

        yield Image(config, tuple(Layer(diff_id, functools.partial(opened, diff_id)) for diff_id in config.diff_ids))


def store(engine: Store, image: Image, name: Reference, parent: Config, progress: Progress) -> None:
    """Put an image into an engine. If that has `parent`, it is first offered only the layers above it."""
    with progress.task(f"Loading {name} into {engine.name}") as task, cache.scratch() as scratch:
        archive = scratch / "image.tar"
        if engine.config(parent.digest):
            write_archive(image, archive, task.advance, [str(name)], parent.diff_ids)
            # Docker's containerd store reads every layer.
            with contextlib.suppress(Error):
                return engine.load(archive)
        write_archive(image, archive, task.advance, [str(name)])
        return engine.load(archive)
