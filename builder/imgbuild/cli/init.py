import sys
from pathlib import Path
from typing import Annotated

import typer

from imgbuild.cli import options
from imgbuild.cli.options import option


def init(
    recipe: Annotated[Path, option("recipe", "The file to write.", "FILE")] = Path("imgbuild.yaml"),
    source: Annotated[Path | None, option("from", "A project, Dockerfile or definition file.", "PATH")] = None,
    context: Annotated[Path | None, option("context", "The build context of --from.", "DIR")] = None,
    target: Annotated[str, option("target", "The stage of --from to translate. Default: its last.", "STAGE")] = "",
    github: Annotated[bool, option("github", "Write a workflow that builds and publishes the variants.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write a commented starter recipe, or one for your project, its Dockerfile or its definition file.

    Example: imgbuild init --from .
    """
    from imgbuild.cli.display import Lines
    from imgbuild.init.project import found_in, kind_of, source_file
    from imgbuild.init.starter import write_starter
    from imgbuild.recipe.schema import NAME

    found = [] if source or github else found_in(recipe.parent)
    if found and not as_json and not recipe.exists() and sys.stdin.isatty() and sys.stdout.isatty():
        source = recipe.parent if typer.confirm(f"Write the recipe from {found[0]}?", default=True) else None
        found = []
    started = write_starter(recipe, source=source, context=context, target=target, github=github, progress=Lines())
    if as_json:
        remarks = [{"file": remark.at.file, "line": remark.at.line, "text": remark.text} for remark in started.remarks]
        options.print_json({"recipe": started.recipe, "workflow": started.workflow, "remarks": remarks, "found": found})
        return
    if started.recipe:
        print(f"Wrote {recipe}. Edit it, then run: imgbuild build --format sqsh,sif")
        print(f"It points editors to {recipe.with_name(NAME)}, for completion.")
    if found:
        print(f"That is a starter, but this directory has {', '.join(path.name for path in found)}.")
        print(f"For a recipe that builds your project: rm {recipe} && imgbuild init --from {recipe.parent}")
    if source and kind_of(source := source_file(source)):
        print(f"It builds from {source}. To build it and run a command in it: imgbuild run -- COMMAND")
    elif source:
        print(f"It is a literal translation of {source}. Build it, then check it: imgbuild doctor --variant latest")
    if started.workflow:
        print(f"Wrote {started.workflow}. Its first lines say what to set for the repository.")
