"""From a Dockerfile or a definition file to the text of a recipe."""

from pathlib import Path

from imgbuild.errors import Place, bad_input, shown
from imgbuild.init.copies import Context
from imgbuild.init.definition import from_definition, is_definition
from imgbuild.init.dockerfile import from_dockerfile
from imgbuild.init.draft import Remark
from imgbuild.recipe.document import read_text

BAKE_OFF = "bake: false    # without this line, what .bashrc sets reaches jobs too"


def translate(source: Path, name: str, *, recipe: Path, context_directory: Path | None) -> tuple[str, list[Remark]]:
    """Return the text for `recipe`, and remarks on where it differs from `source`."""
    source = source / "Dockerfile" if source.is_dir() else source
    if context_directory and not context_directory.is_dir():
        raise bad_input(f"--context {context_directory} is not a directory")
    text, label = read_text(source), shown(source)

    def attempt(directory: Path) -> tuple[str, list[Remark]]:
        context = Context(directory.resolve(), recipe.parent.resolve())
        draft = from_definition(label, text, context) if is_definition(text) else from_dockerfile(label, text, context)
        lines, notes = list(draft.lines(name)), []
        if "bake" not in draft.keys:
            lines.append(BAKE_OFF)
        if any("from: ../" in line or "from: ..," in line for line in lines):
            notes.append(f"it copies from outside the recipe's directory: pass --context {directory}")
        if context.directory != context.recipe_directory and (directory / ".dockerignore").exists():
            notes.append("only a .dockerignore beside the recipe is read")
        remarks = draft.remarks + [Remark(Place(label), note) for note in notes]
        return "\n".join(lines) + "\n", sorted(remarks, key=lambda remark: remark.at.line)

    # `docker build -f docker/Dockerfile .` is common too, so take the context in which fewer sources are missing.
    directories = [context_directory] if context_directory else dict.fromkeys([source.parent, recipe.parent])
    return min(map(attempt, directories), key=lambda made: sum("there is no" in remark.text for remark in made[1]))
