from pathlib import Path
from typing import Annotated

from imgbuild.cli import options


def init(
    recipe: Annotated[Path, options.option("recipe", "The file to write.", "FILE")] = Path("imgbuild.yaml"),
    as_json: options.Json = False,
) -> None:
    """Write a commented starter recipe.

    Example: imgbuild init
    """
    from imgbuild.recipe.starter import write_starter

    write_starter(recipe)
    if as_json:
        options.print_json({"recipe": recipe})
    else:
        print(f"Wrote {recipe}. Edit it, then run: imgbuild build --format sqsh,sif")
