"""A recipe with its schema, and a workflow. Nothing that exists is overwritten."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from imgbuild.errors import Error, bad_input
from imgbuild.init.draft import Remark
from imgbuild.init.translate import name_for, translate
from imgbuild.init.workflow import WORKFLOW, workflow_text
from imgbuild.progress import Progress
from imgbuild.recipe import schema
from imgbuild.recipe.blocks import yaml_files
from imgbuild.recipe.resolve import Overrides, Recipe
from imgbuild.system import atomic

SCHEMA_LINE = f"# yaml-language-server: $schema={schema.NAME}\n"


@dataclass(frozen=True)
class Started:
    recipe: Path | None
    workflow: Path | None
    remarks: Sequence[Remark]


def write_starter(
    recipe: Path, *, source: Path | None, context: Path | None, target: str, github: bool, progress: Progress
) -> Started:
    """Write the starter or a translation of `source`. With `github`, write a workflow, and a recipe only if needed."""
    files, remarks = {}, list[Remark]()
    if source or not github or not (recipe.exists() or yaml_files(Path("recipes"))):
        name = name_for(recipe.resolve().parent)
        if source:
            text, remarks = translate(source, name, recipe=recipe, context_directory=context, target=target)
        else:
            text = Path(__file__).with_name("starter.yaml").read_text("utf-8")
            text = text.replace("myimage".ljust(25), name.ljust(25), 1)
        files[recipe] = SCHEMA_LINE + text
    if github:
        files[WORKFLOW] = workflow_text(recipe, progress)
    for path in files:
        if path.exists() or path.is_symlink():
            advice = "Remove it" + (", or name another file with --recipe." if path == recipe else ".")
            raise bad_input(f"{path} exists already", advice=advice)
        atomic.check_writable(path)
    if recipe in files and not recipe.with_name(schema.NAME).exists():
        files[recipe.with_name(schema.NAME)] = schema.schema_text()
    for path, text in files.items():
        with atomic.replace(path) as file:
            file.write(text.encode())
    for remark in remarks:
        progress.warn(str(remark))
    started = Started(recipe if recipe in files else None, WORKFLOW if github else None, remarks)
    if source:
        try:
            Recipe(recipe).plan("latest", Overrides(context=Path("/")))
        except Error as error:
            if all(part.summary.endswith("must be set") for part in error.parts or [error]):
                return started
            progress.warn(f"the recipe needs fixing before it builds:\n{error}")
    return started
