from pathlib import Path
from typing import Annotated

from imgbuild.cli import options
from imgbuild.cli.options import option


def init(
    recipe: Annotated[Path, option("recipe", "The file to write.", "FILE")] = Path("imgbuild.yaml"),
    source: Annotated[Path | None, option("from", "A Dockerfile or definition file to translate.", "FILE")] = None,
    context: Annotated[Path | None, option("context", "The build context of --from.", "DIR")] = None,
    github: Annotated[bool, option("github", "Write a workflow that builds and publishes the variants.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write a commented starter recipe, or one that does what a Dockerfile does.

    Example: imgbuild init --from Dockerfile
    """
    from imgbuild.cli.display import Lines
    from imgbuild.init.starter import write_starter
    from imgbuild.recipe.schema import NAME

    started = write_starter(recipe, source=source, context=context, github=github, progress=Lines())
    if as_json:
        remarks = [{"file": remark.at.file, "line": remark.at.line, "text": remark.text} for remark in started.remarks]
        options.print_json({"recipe": started.recipe, "workflow": started.workflow, "remarks": remarks})
        return
    if started.recipe:
        print(f"Wrote {recipe}. Edit it, then run: imgbuild build --format sqsh,sif")
        print(f"It points editors to {recipe.with_name(NAME)}, for completion.")
    if source:
        print(f"It is a literal translation of {source}. Build it, then check it: imgbuild doctor --variant latest")
    if started.workflow:
        print(f"Wrote {started.workflow}. Its first lines say what to set for the repository.")
