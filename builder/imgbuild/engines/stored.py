"""An engine's image as an `Image`. Reading a layer exports it and those above it, and no others."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from imgbuild.engines.builtin.engine import Builtin
from imgbuild.engines.protocol import DockerfileEngine, Store
from imgbuild.errors import Error
from imgbuild.oci.image import Config, Image, Layer, Opener, Readable
from imgbuild.oci.reference import Reference
from imgbuild.oci.writer import write_archive
from imgbuild.progress import Progress
from imgbuild.system import cache


@contextlib.contextmanager
def open_stored(engine: Store, config: Config, progress: Progress) -> Iterator[Image]:
    if isinstance(engine, Builtin):
        yield engine.image(config)
        return
    assert isinstance(engine, DockerfileEngine)
    with contextlib.ExitStack() as stack:
        exported: dict[str, Opener] = {}

        def open_layer(diff_id: str) -> contextlib.AbstractContextManager[Readable]:
            if diff_id not in exported:
                first, count = config.diff_ids.index(diff_id), len(config.diff_ids)
                directory = stack.enter_context(cache.scratch())
                with progress.task(f"Exporting {count - first} of {count} layers from {engine.name}") as task:
                    exported.update(stack.enter_context(engine.export(config, first, directory=directory, task=task)))
            return exported[diff_id]()

        layers = (Layer(diff_id, functools.partial(open_layer, diff_id)) for diff_id in config.diff_ids)
        yield Image(config, tuple(layers))


def store(engine: Store, image: Image, name: Reference, *, parent: Config | None, progress: Progress) -> str:
    """Load an image into an engine, and return its ID there. If the engine has `parent`, its layers are not sent."""
    with progress.task(f"Loading {name} into {engine.name}") as task, cache.scratch() as scratch:
        if isinstance(engine, Builtin):
            return engine.add(image, name, task)

        def load(without: Sequence[str]) -> str:
            write_archive(image, scratch / "image.tar", task.advance, names=[str(name)], without=without)
            engine.load(scratch / "image.tar")
            if (config := engine.config(str(name))) is None:
                raise Error(f"{engine.name} does not have {name} after loading it")
            return config.digest

        if parent and engine.loads_top_layers and engine.config(parent.digest):
            with contextlib.suppress(Error):
                return load(parent.diff_ids)
        return load(())
