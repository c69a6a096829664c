"""From a Dockerfile or a definition file to the text of a recipe."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path

from imgbuild.engines.choose import STORES, stores
from imgbuild.engines.protocol import Store
from imgbuild.errors import Error, Place, bad_input, shown
from imgbuild.importing.copies import Context
from imgbuild.importing.definition import from_definition, is_definition
from imgbuild.importing.dockerfile import from_dockerfile
from imgbuild.importing.draft import Remark
from imgbuild.oci.image import Runtime
from imgbuild.oci.reference import parse_reference
from imgbuild.recipe.document import read_text

BAKE_OFF = "bake: false    # without this line, what .bashrc sets reaches jobs too"


def imported(source: Path, name: str, recipe_folder: Path, context_folder: Path | None) -> tuple[str, list[Remark]]:
    """The recipe's text, and what it does not do as the source does."""
    source = source / "Dockerfile" if source.is_dir() else source
    if context_folder and not context_folder.is_dir():
        raise bad_input(f"--context {context_folder} is not a folder")
    text, label = read_text(source), shown(source)

    def attempt(folder: Path) -> tuple[str, list[Remark]]:
        context = Context(folder.resolve(), recipe_folder.resolve())
        if is_definition(text):
            draft = from_definition(label, text, context)
        else:
            draft = from_dockerfile(label, text, context, _base_runtime)
        lines = [*draft.lines(name), *[BAKE_OFF] * ("bake" not in draft.keys)]
        if any("from: ../" in line or "from: ..," in line for line in lines):
            draft.remarks.append(
                Remark(Place(label), f"it copies from outside the recipe's folder: pass --context {folder}")
            )
        if context.folder != context.recipe_folder and (folder / ".dockerignore").exists():
            draft.remarks.append(Remark(Place(label), "only a .dockerignore beside the recipe is read"))
        return "\n".join(lines) + "\n", sorted(draft.remarks, key=lambda remark: remark.at.line)

    # `docker build -f docker/Dockerfile .` is as common as a Dockerfile in its context.
    folders = [context_folder] if context_folder else dict.fromkeys([source.parent, recipe_folder])
    return min(map(attempt, folders), key=lambda made: sum("there is no" in remark.text for remark in made[1]))


@functools.cache
def _engines() -> Sequence[Store]:
    with contextlib.suppress(Error):
        return list(stores(STORES))
    return ()


def _base_runtime(name: str) -> Runtime | None:
    """No registry is asked."""
    with contextlib.suppress(Error):
        parse_reference(name)
        return next((config.runtime for engine in _engines() if (config := engine.config(name))), None)
    return None
