from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from imgbuild.cli import options
from imgbuild.cli.options import option


def module(
    image: Annotated[str, typer.Argument(help="A .sqsh, a SIF, or a SOURCE as for convert.", metavar="IMAGE")],
    commands: Annotated[list[str], typer.Argument(help="The image's programs to offer.", metavar="COMMAND...")],
    output: Annotated[Path, typer.Option(help="The module's own directory.", metavar="DIR")],
    name: Annotated[
        str | None, typer.Option(help="The module's. Default: the image's.", metavar="NAME[/VERSION]")
    ] = None,
    platform: options.Platform = None,
    engine: Annotated[str, option("engine", "Where an image's name is looked for.", "NAME")] = "auto",
    insecure: options.Insecure = False,
    as_json: options.Json = False,
) -> None:
    """Write wrappers and a modulefile, with which colleagues run an image's programs as plain commands.

    Example: imgbuild module out/tools-latest.sif --output /shared/tools samtools bcftools
    """
    from imgbuild import shell
    from imgbuild.cli.display import display
    from imgbuild.registry.credentials import Access
    from imgbuild.run.module import write_module
    from imgbuild.sources import Conversion, Source, source_named

    source, conversion = Source(source_named(image, engine)), Conversion("gzip", platform, Access(insecure=insecure))
    written = write_module(source, conversion, commands, output, name, display())
    if as_json:
        options.print_json(asdict(written))
        return
    print(f"Wrote {', '.join(wrapper.name for wrapper in written.wrappers)} in {output / 'bin'}. To use them:")
    print(f"  module use {shell.quote(str(output.absolute() / 'modulefiles'))}\n  module load {written.name}")
