import time
from dataclasses import asdict
from typing import Annotated

import typer

from imgbuild.cli import options
from imgbuild.errors import bad_input

SOURCES = "docker://NAME, docker-daemon:NAME, containers-storage:NAME, or the path of an archive or OCI layout."


def convert(
    source: Annotated[str, typer.Argument(help=SOURCES, metavar="SOURCE", show_default=False)],
    files: options.Files,
    platform: options.Platform = None,
    insecure: options.Insecure = False,
    as_json: options.Json = False,
) -> None:
    """Convert any image to a .sqsh, a SIF or both, with no root and nothing unpacked.

    Example: imgbuild convert docker-daemon:app:1.0 --sqsh app.sqsh --sif app.sif
    """
    started = time.monotonic()
    from imgbuild.cli.display import display, duration
    from imgbuild.cli.summary import file_lines, run_lines
    from imgbuild.convert.outputs import convert_image
    from imgbuild.convert.published import fetch_published
    from imgbuild.registry.credentials import Access
    from imgbuild.sources import open_source, refuse_overwriting, registry_name

    outputs, progress = files.outputs(), display()
    if not outputs.paths:
        raise bad_input("say what to write, with --sqsh FILE, --sif FILE or both")
    outputs.check()
    refuse_overwriting(source, outputs.paths)
    access, name = Access(insecure=insecure), registry_name(source)
    if not (converted := name and fetch_published(name, outputs, access.with_default_host(name), progress)):
        with open_source(source, platform, progress, access) as image:
            converted = convert_image(image, outputs, progress)
    if as_json:
        options.print_json({"source": source, "sqsh": files.sqsh, "sif": files.sif, **asdict(converted)})
        return
    reused = f"{converted.layers - converted.compressed} of {converted.layers} layers were cached"
    took = duration(time.monotonic() - started)
    print(f"\nConverted in {took}; {reused}" if converted.layers else f"\nDone in {took}")
    print(*file_lines(*outputs.paths), "Run it:", *run_lines(files.sqsh, files.sif, gpu=converted.gpu), sep="\n")
