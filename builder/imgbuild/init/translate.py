"""From a Dockerfile, a definition file or a project to the text of a recipe."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from imgbuild.errors import Place, bad_input, shown
from imgbuild.init.context import Context
from imgbuild.init.definition import from_definition, is_definition
from imgbuild.init.dockerfile import from_dockerfile
from imgbuild.init.draft import Draft, Given, Remark
from imgbuild.init.project import from_project, kind_of, source_file
from imgbuild.recipe.document import read_text

BAKE_OFF = "bake: false    # without this line, what .bashrc sets reaches jobs too"


def name_for(directory: Path) -> str:
    return re.sub(r"[^a-z0-9]+", "-", directory.resolve().name.lower())[:60].strip("-") or "myimage"


def read_source(
    source: Path, contexts: Sequence[Path], *, recipe_directory: Path | None = None, given: Given | None = None
) -> tuple[Draft, Context]:
    """Read a file in the one of `contexts` that fits it best. By default, the recipe lies in that context."""
    text, label = read_text(source), shown(source)
    if given and given.target and is_definition(text):
        raise bad_input(f"--target is for a Dockerfile, and {label} is a definition file")
    for directory in contexts:
        if not directory.is_dir():
            raise bad_input(f"--context {directory} is not a directory")

    def attempt(directory: Path) -> tuple[Draft, Context]:
        read = from_definition if is_definition(text) else from_dockerfile
        preserve = read is from_dockerfile and not recipe_directory
        context = Context(directory, (recipe_directory or directory).resolve(), preserve)
        return read(label, text, context, given or Given()), context

    # `docker build -f docker/Dockerfile .` is common too, so take the context in which fewer sources are missing.
    attempts = map(attempt, dict.fromkeys(directory.resolve() for directory in contexts))
    return min(attempts, key=lambda made: sum("there is no" in remark.text for remark in made[0].remarks))


def translate(
    source: Path, name: str, *, recipe: Path, context_directory: Path | None, target: str
) -> tuple[str, list[Remark]]:
    """Return the text for `recipe`, and remarks on where it differs from `source`."""
    given, source = source, source_file(source)
    if kind_of(source):
        draft = from_project(source, recipe.parent, whole_directory=given.is_dir())
        if not source.resolve().is_relative_to(recipe.parent.resolve()):
            common = os.path.relpath(os.path.commonpath([source.resolve(), recipe.resolve()]))
            draft.remarks.append(Remark(draft.at, f"it is outside the recipe's directory: pass --context {common}"))
        return "\n".join(draft.lines(name)).rstrip() + "\n", draft.remarks
    beside_recipe = [recipe.parent] if recipe.parent.is_dir() else []
    contexts = [context_directory] if context_directory else [source.parent, *beside_recipe]
    draft, context = read_source(source, contexts, recipe_directory=recipe.parent, given=Given(target=target))
    lines, notes = list[str](draft.lines(name)), []
    if "bake" not in draft.keys:
        lines.append(BAKE_OFF)
    if any("from: ../" in line or "from: ..," in line for line in lines):
        directory = context_directory or os.path.relpath(context.directory)
        notes.append(f"it copies from outside the recipe's directory: pass --context {directory}")
    if not context.reads_dockerignore and (context.directory / ".dockerignore").exists():
        notes.append(
            "only a .dockerignore beside the recipe, or in the directory that `build --context` names, is read"
        )
    remarks = draft.remarks + [Remark(Place(shown(source)), note) for note in notes]
    return "\n".join(lines) + "\n", sorted(remarks, key=lambda remark: remark.at.line)
