from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from imgbuild.cli import options
from imgbuild.cli.options import option

if TYPE_CHECKING:
    from imgbuild.adapt.image import Changes


def adapt(
    source: Annotated[str, typer.Argument(help="As for convert.", metavar="SOURCE")],
    files: options.Files,
    tag: Annotated[str | None, option("tag", "Put the new image into an engine under this name.", "REF")] = None,
    push: Annotated[bool, option("push", "Send it to the registry of --tag instead.")] = False,
    entrypoint: Annotated[
        str, option("entrypoint", "auto bakes a wrapper, and strips any other.", "auto|strip|keep|bake")
    ] = "auto",
    exclude: Annotated[list[str] | None, option("exclude", "Do not bake this variable or alias.", "GLOB")] = None,
    no_bake: Annotated[bool, option("no-bake", "Read no start-up file.")] = False,
    sandbox: Annotated[str, option("sandbox", "auto, namespace, enroot, buildah or apptainer.", "NAME")] = "auto",
    engine: options.StoreEngine = "auto",
    platform: options.Platform = None,
    insecure: options.Insecure = False,
    as_json: options.Json = False,
) -> None:
    """Repair somebody else's image for clusters, with one small layer. It needs no daemon and no root.

    \b
    Example: imgbuild adapt docker://registry.example.org/vendor/app:1 --sif app.sif
    """
    from imgbuild.adapt.adapt import Target, adapt
    from imgbuild.adapt.image import AdaptOptions
    from imgbuild.cli.display import display
    from imgbuild.cli.findings import finding_lines
    from imgbuild.cli.summary import file_lines, image_lines, run_lines

    asked = AdaptOptions(
        entrypoint, bake=not no_bake, exclude=exclude or (), sandbox=sandbox, compression=files.compression
    )
    target = Target(files.outputs(), tag=tag, push=push, engine=engine, insecure=insecure)
    adapted = adapt(source, platform, asked, target, display())
    sqsh, sif = files.sqsh, files.sif
    if as_json:
        options.print_json({"source": source, "sqsh": sqsh, "sif": sif, "pushed": push, **asdict(adapted)})
        return
    print(f"\nAdapted {source}", *_change_lines(adapted.changes), sep="\n")
    print("Wrote:", *image_lines(adapted.image, adapted.digest, push), *file_lines(sqsh, sif), sep="\n")
    if commands := list(run_lines(sqsh, sif, adapted.gpu, adapted.engine, adapted.image)):
        print("Run it:", *commands, sep="\n")
    if left := [finding for finding in adapted.findings if finding.severity != "note"]:
        print("\nNot repaired:", *finding_lines(left), sep="\n")


def _change_lines(changes: "Changes") -> Iterator[str]:
    from imgbuild.cli.display import printable, size
    from imgbuild.shell import join

    told = {
        "removed the entrypoint": join(changes.entrypoint),
        "set": ", ".join(changes.variables),
        "made commands of": ", ".join(changes.commands),
        "let every user read what jobs need in": ", ".join(changes.opened),
        "added a layer of": f"{size(changes.layer_size)}, with {len(changes.files)} files",
    }
    yield from (printable(f"  {what} {text}") for what, text in told.items() if text)
