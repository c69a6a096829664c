from typing import Annotated

import typer

from imgbuild.errors import bad_input, check_choice


def pyxis(
    action: Annotated[str, typer.Argument(metavar="get|release", show_default=False)],
    uri: Annotated[str | None, typer.Argument(help="An image, as enroot names it.", metavar="URI")] = None,
) -> None:
    """Import an image for a Slurm step. pyxis calls this, through the program imgbuild-pyxis.

    Example: imgbuild pyxis get docker://registry.example.org#team/app:1.0
    """
    from imgbuild.cli.display import Lines
    from imgbuild.cluster import importer

    check_choice("action", action, ("get", "release"))
    if (action == "get") != (uri is not None):
        raise bad_input("get takes a URI, and release takes none")
    if uri is None:
        importer.release()
    else:
        print(importer.get(uri, Lines()))
