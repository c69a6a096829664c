from dataclasses import asdict
from typing import Annotated

import typer

from imgbuild.cli import options
from imgbuild.cli.options import option


def adapt(
    source: Annotated[str, typer.Argument(help="As for convert.", metavar="SOURCE")],
    files: options.Files,
    tag: options.Tag = None,
    push: Annotated[bool, option("push", "Send it to the registry of --tag instead.")] = False,
    entrypoint: Annotated[
        str, option("entrypoint", "auto bakes what it sets, and removes it.", "auto|strip|keep|bake")
    ] = "auto",
    exclude: Annotated[list[str] | None, option("exclude", "Do not bake this variable or alias.", "GLOB")] = None,
    no_bake: Annotated[bool, option("no-bake", "Do not read the image's start-up files.")] = False,
    sandbox: options.Sandbox = "auto",
    engine: options.StoreEngine = "auto",
    platform: options.Platform = None,
    insecure: options.Insecure = False,
    as_json: options.Json = False,
) -> None:
    """Repair a third-party image for clusters, with one small layer. It needs no daemon and no root.

    Example: imgbuild adapt docker://registry.example.org/vendor/app:1 --sif app.sif
    """
    from imgbuild.adapt.adapt import Target, adapt
    from imgbuild.adapt.image import AdaptOptions
    from imgbuild.cli.display import display, printable, size
    from imgbuild.cli.findings import finding_lines
    from imgbuild.cli.summary import file_lines, image_lines, run_lines
    from imgbuild.shell import join

    bake, compression = not no_bake, files.compression
    asked = AdaptOptions(entrypoint, bake=bake, exclude=exclude or (), sandbox=sandbox, compression=compression)
    target = Target(files.outputs(), tag=tag, push=push, engine=engine, insecure=insecure)
    adapted = adapt(source, platform, options=asked, target=target, progress=display())
    sqsh, sif = files.sqsh, files.sif
    if as_json:
        options.print_json({"source": source, "sqsh": sqsh, "sif": sif, "pushed": push, **asdict(adapted)})
        return
    changes = {
        "removed the entrypoint": join(adapted.changes.entrypoint),
        "kept it as the command": adapted.changes.entrypoint_command,
        "set": ", ".join(adapted.changes.variables),
        "made commands of": ", ".join(adapted.changes.commands),
        "made readable what jobs need in": ", ".join(adapted.changes.opened),
        "made writable in jobs": ", ".join(adapted.changes.writable),
        "added a layer of": f"{size(adapted.changes.layer_size)}, with {len(adapted.changes.files)} files",
    }
    print(f"\nAdapted {source}", *(printable(f"  {what} {text}") for what, text in changes.items() if text), sep="\n")
    print("Wrote:", *image_lines(adapted.image, adapted.digest, push), *file_lines(sqsh, sif), sep="\n")
    if commands := list(run_lines(sqsh, sif, gpu=adapted.gpu, engine=adapted.engine, image=adapted.image)):
        print("Run it:", *commands, sep="\n")
    if unrepaired := [finding for finding in adapted.findings if finding.severity != "note"]:
        print("\nNot repaired:", *finding_lines(unrepaired), sep="\n")
