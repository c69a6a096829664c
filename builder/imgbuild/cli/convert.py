import time
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from typing import Annotated

import typer

from imgbuild.cli import options
from imgbuild.errors import bad_input

SOURCES = "docker://NAME, docker-daemon:NAME, containers-storage:NAME, builtin:NAME, a .sqsh, a SIF or an archive."


def convert(
    source: Annotated[str, typer.Argument(help=SOURCES, metavar="SOURCE", show_default=False)],
    files: options.Files,
    tag: options.Tag = None,
    engine: options.StoreEngine = "auto",
    platform: options.Platform = None,
    insecure: options.Insecure = False,
    as_json: options.Json = False,
) -> None:
    """Convert any image to a .sqsh, a SIF or both, with no root and nothing unpacked; or load it into an engine.

    Example: imgbuild convert docker-daemon:app:1.0 --sqsh app.sqsh --sif app.sif
    """
    started = time.monotonic()
    from imgbuild.cli.display import display, duration
    from imgbuild.cli.summary import file_lines, image_lines, run_lines
    from imgbuild.convert.outputs import Converted, convert_image
    from imgbuild.convert.published import fetch_published
    from imgbuild.oci.image import Image
    from imgbuild.oci.platform import parse_platform
    from imgbuild.registry.credentials import Access
    from imgbuild.sources import Loading, for_platform, open_in_registry, open_source, refuse_overwriting, registry_name
    from imgbuild.system import cache

    outputs, progress = files.outputs(), display()
    if not outputs.paths and not tag:
        raise bad_input("say what to write, with --sqsh FILE, --sif FILE or --tag NAME")
    outputs.check()
    refuse_overwriting(source, outputs.paths)
    destination = Loading.of(source, tag, engine) if tag else None
    access, name = Access(insecure=insecure), registry_name(source)
    loaded: dict[str, str | None] = {"image": None, "engine": None}
    repository = None
    if name:
        from imgbuild.registry.repository import Repository

        repository = Repository(name, access.with_default_host(name), progress)
    converted = fetch_published(repository, outputs, progress) if repository and not tag else None
    if not converted:
        opened: AbstractContextManager[Image] = open_source(source, platform, progress, access)
        if repository:  # It has the manifest already.
            opened = open_in_registry(repository, parse_platform(platform), progress)
        with cache.pruned_afterwards(progress), opened as image:
            for_platform(image, source, platform)
            converted = Converted(image.config.digest, layers=0, compressed=0, written=False, gpu=False)
            if outputs.paths:
                converted = convert_image(image, outputs, progress)
            if destination:
                converted = replace(converted, digest=destination.load(image, progress))
                loaded = {"image": str(destination.name), "engine": destination.engine.name}
    if as_json:
        options.print_json({"source": source, "sqsh": files.sqsh, "sif": files.sif, **loaded, **asdict(converted)})
        return
    reused = f"{converted.layers - converted.compressed} of {converted.layers} layers were cached"
    took = duration(time.monotonic() - started)
    print(f"\nConverted in {took}; {reused}" if converted.layers else f"\nDone in {took}")
    print(*image_lines(loaded["image"], converted.digest, pushed=False), *file_lines(*outputs.paths), sep="\n")
    print("Run it:", *run_lines(files.sqsh, files.sif, gpu=converted.gpu, **loaded), sep="\n")
