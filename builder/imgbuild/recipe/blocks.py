"""Finding blocks, and binding their typed parameters."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imgbuild.errors import Error, Place, bad_input, suggest
from imgbuild.plan import ACCEPT_LICENCE
from imgbuild.recipe import models, values
from imgbuild.recipe.document import Text, read_document
from imgbuild.recipe.expressions import Scope
from imgbuild.recipe.words import Names, Word, as_text

TYPES = ("string", "int", "bool", "list")
SPELLINGS = {"str": "string", "text": "string", "integer": "int", "boolean": "bool"}


def bundled_directory() -> Path:
    """The recipes that ship with imgbuild: inside the package, or at the top of a checkout."""
    package = Path(__file__).parents[1]
    return package / "bundled" if (package / "bundled").is_dir() else package.parents[1] / "recipes"


def yaml_files(directory: Path) -> list[Path]:
    return sorted(path for pattern in ("*.yaml", "*.yml") for path in directory.glob(pattern))


@dataclass(frozen=True, eq=False)
class Block:
    name: str
    path: Path
    model: models.Block
    is_bundled: bool


class Blocks:
    """The bundled blocks and those in `blocks/` beside a recipe, which win. Each is read when first used."""

    def __init__(self, recipe_directory: Path) -> None:
        self._bundled = {path.stem: path for path in yaml_files(bundled_directory() / "blocks")}
        self.paths = self._bundled | {path.stem: path for path in yaml_files(recipe_directory / "blocks")}
        self._read: dict[Path, Block] = {}

    def get(self, name: str, at: Place | None = None, user: Block | None = None) -> Block:
        """`user` is the block that asks. A bundled one gets bundled ones, whatever a recipe's own are called."""
        if name not in self.paths:
            raise bad_input(f'unknown block "{name}"', at, suggest(name, self.paths, "Blocks"))
        if not re.fullmatch(r"[\w.+-]+", name, re.ASCII):
            raise bad_input(f'the block name "{name}" may only have letters, digits and "_.+-"', at)
        path = self._bundled[name] if user and user.path == self._bundled.get(user.name) else self.paths[name]
        if path not in self._read:
            model = models.validate(models.Block, *read_document(path))
            if bool(model.build) != bool(model.outputs):
                raise bad_input('"build" and "outputs" go together, and this block has only one', model.at)
            if model.licence and ACCEPT_LICENCE not in model.params:
                advice = f"Add `{ACCEPT_LICENCE}: {{type: bool, default: false}}` to its params."
                raise bad_input("a block with a licence needs a parameter that accepts it", model.licence.at, advice)
            self._read[path] = Block(
                name, path, model, is_bundled=path.resolve().parent == (bundled_directory() / "blocks").resolve()
            )
        return self._read[path]


def type_of(parameter: models.Parameter) -> str:
    if parameter.type is None:
        return "list" if isinstance(parameter.default, list) else "string"
    kind = SPELLINGS.get(parameter.type, str(parameter.type))
    if kind not in TYPES:
        raise bad_input(f'unknown type "{kind}"', parameter.type.at, suggest(kind, TYPES, "Types"))
    return kind


@dataclass(frozen=True)
class Setting:
    """A parameter's value from the recipe's `params`, or with no place from the command line."""

    value: Any
    at: Place | None = None


def bind(block: Block, step: models.Step, caller: Scope, settings: Mapping[str, Setting]) -> Scope:
    """The scope inside a block: the caller's names, with the block's own `params`."""
    declared = {str(name): parameter for name, parameter in block.model.params.items()}
    named = [*((name, name.at) for name in step.arguments), *((name, found.at) for name, found in settings.items())]
    for name, where in named:
        if name not in declared:
            advice = suggest(name, declared, "It has")
            raise bad_input(f'the block "{block.name}" has no parameter "{name}"', where, advice)
    bound: dict[str, Any] = {}
    inside = Scope({**caller.names, "params": Names("params", bound, bound.__getitem__)})
    for key, parameter in declared.items():
        if setting := settings.get(key):
            bound[key] = _set(block, key, setting, inside)
            continue
        if (given := step.arguments.get(Text(key, step.at))) is not None:
            value, at = caller.value(given), given.at
        elif parameter.default is not None:
            value, at = inside.value(parameter.default), parameter.default.at
        else:
            advice = f"Add `with: {{{key}: ...}}` to the step."
            raise bad_input(f'the block "{block.name}" needs the parameter "{key}"', step.at, advice)
        bound[key] = _typed(key, parameter, value, at, inside)
    return inside


def _set(block: Block, name: str, setting: Setting, scope: Scope) -> Any:
    parameter = block.model.params[Text(name, block.model.at)]
    if setting.at:
        return _typed(name, parameter, setting.value, setting.at, scope)
    value = values.set_list(setting.value) if type_of(parameter) == "list" else setting.value
    try:
        return _typed(name, parameter, value, parameter.at, scope)
    except Error as error:
        raise bad_input(f"--set {block.name}.{name}: {error.summary}", advice=error.advice) from error


def _typed(name: str, parameter: models.Parameter, value: Any, at: Place, scope: Scope) -> Any:
    kind = type_of(parameter)
    if kind != "list" and isinstance(value, list):
        raise bad_input(f'"{name}" takes one {kind}, not a list', at)
    items = values.split_list(value, at) if kind == "list" else [as_text(value, at)]
    choices = values.words(scope, parameter.choices)
    for item in items:
        if choices and item not in choices:
            raise bad_input(f'"{name}" cannot be "{item}"', at, suggest(item, choices, "Choices"))
    if kind == "list":
        return [Word(item) for item in items]
    if kind == "string":
        return Word(items[0])
    return values.integer(items[0], at) if kind == "int" else values.boolean(items[0], at)
