"""An engine's image as an `Image`, exported only if one of its layers is actually read."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from imgbuild import cache
from imgbuild.engines.protocol import Store
from imgbuild.oci.archive import open_archive
from imgbuild.oci.image import Config, Image, Layer, Readable
from imgbuild.progress import Progress


@contextlib.contextmanager
def open_stored(engine: Store, config: Config, progress: Progress) -> Iterator[Image]:
    with contextlib.ExitStack() as stack:

        @functools.cache
        def exported() -> Image:
            archive = stack.enter_context(cache.scratch()) / "image.tar"
            with progress.task(f"Exporting the image from {engine.name}"):
                engine.save(config.digest, archive)
            return stack.enter_context(open_archive(archive, "", config.platform))

        def opened(number: int) -> contextlib.AbstractContextManager[Readable]:
            return exported().layers[number].open()

        layers = (Layer(diff_id, functools.partial(opened, n)) for n, diff_id in enumerate(config.diff_ids))
        yield Image(config, tuple(layers))
