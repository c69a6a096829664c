"""Finding blocks, and binding their typed parameters."""

import functools
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imgbuild.errors import Error, Place, bad_input, suggest
from imgbuild.plan import ACCEPT_LICENCE
from imgbuild.recipe import models, values
from imgbuild.recipe.document import Items, Table, Text, read_document
from imgbuild.recipe.expressions import Scope
from imgbuild.recipe.words import Names, Word, as_text

TYPES = ("string", "int", "bool", "list")
TYPE_ALIASES = {"str": "string", "text": "string", "integer": "int", "boolean": "bool"}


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

    def __str__(self) -> str:
        return self.name


class Blocks:
    """The bundled blocks, overridden by those in `blocks/` beside a recipe. Each is read on first use."""

    def __init__(self, recipe_directory: Path) -> None:
        self._bundled = {path.stem: path for path in yaml_files(bundled_directory() / "blocks")}
        self.paths = self._bundled | {path.stem: path for path in yaml_files(recipe_directory / "blocks")}
        self._read = functools.cache(_read_block)  # Blocks compare by identity, so each is made once.

    def get(self, name: str, at: Place | None = None, caller: Block | None = None) -> Block:
        """Look a block up. A bundled `caller` always gets the bundled one, even if the recipe overrides it."""
        if name not in self.paths:
            raise bad_input(f'unknown block "{name}"', at, suggest(name, self.paths, "Blocks"))
        if not re.fullmatch(r"[\w.+-]+", name, re.ASCII):
            raise bad_input(f'the block name "{name}" may only have letters, digits and "_.+-"', at)
        from_bundled = caller and caller.path == self._bundled.get(caller.name)
        return self._read(self._bundled[name] if from_bundled else self.paths[name])


def _read_block(path: Path) -> Block:
    model = models.validate(models.Block, *read_document(path))
    if bool(model.build) != bool(model.outputs) and not (model.build and model.install):
        raise bad_input('"build" and "outputs" go together, and this block has only one', model.at)
    if model.licence and ACCEPT_LICENCE not in model.params:
        advice = f"Add `{ACCEPT_LICENCE}: {{type: bool, default: false}}` to its params."
        raise bad_input("a block with a licence needs a parameter that accepts it", model.licence.at, advice)
    is_bundled = path.resolve().parent == (bundled_directory() / "blocks").resolve()
    return Block(path.stem, path, model, is_bundled)


def type_of(parameter: models.Parameter) -> str:
    if parameter.type is None:
        return "list" if isinstance(parameter.default, list) else "string"
    kind = TYPE_ALIASES.get(parameter.type, str(parameter.type))
    if kind not in TYPES:
        raise bad_input(f'unknown type "{kind}"', parameter.type.at, suggest(kind, TYPES, "Types"))
    return kind


@dataclass(frozen=True)
class Setting:
    """A parameter's value from the recipe's `params`, or from `--set`, in which case `at` is None."""

    value: Any
    at: Place | None = None


def bind(block: Block, step: models.Step, caller: Scope, settings: Mapping[str, Setting]) -> Scope:
    """Return the scope inside a block. A parameter comes from `settings`, else the step's `with`, else its default."""
    declared = {str(name): parameter for name, parameter in block.model.params.items()}
    named = [*((name, name.at) for name in step.arguments), *((name, found.at) for name, found in settings.items())]
    for name, where in named:
        if name not in declared:
            raise bad_input(f'the block "{block}" has no parameter "{name}"', where, suggest(name, declared, "It has"))
    bound: dict[str, Any] = {}
    inside = Scope({**caller.names, "params": Names("params", bound, bound.__getitem__)})
    for name, parameter in declared.items():
        if name in settings:
            setting = settings[name]
        elif (given := step.arguments.get(Text(name, step.at))) is not None:
            if isinstance(given, Items) and type_of(parameter) == "list":
                _check_items(name, given, caller, choices=values.words(inside, parameter.choices), others=declared)
            setting = Setting(caller.value(given), given.at)
        elif parameter.default is not None:
            setting = Setting(inside.value(parameter.default), parameter.default.at)
        else:
            advice = f"Add `with: {{{name}: ...}}` to the step."
            raise bad_input(f'the block "{block}" needs the parameter "{name}"', step.at, advice)
        if setting.at is None and type_of(parameter) == "list":
            setting = Setting(values.split_option(setting.value))
        try:
            bound[name] = _typed_value(name, parameter, setting, inside)
        except Error as error:
            if setting.at:
                raise
            raise bad_input(f"--set {block}.{name}: {error.summary}", advice=error.advice) from error
    return inside


def _check_items(name: str, items: Items, scope: Scope, *, choices: Sequence[str], others: Container[str]) -> None:
    """Report a list's fault at its item."""
    for item in items:
        if isinstance(item, Table):
            key = next(iter(item), "")
            advice = f'"{key}" is a parameter of its own, beside "{name}".' if key in others else ""
            raise bad_input(f'an item of "{name}" is text, and this is a mapping', item.at, advice)
    for word in values.placed_words(scope, items) if choices else ():
        if word not in choices:
            raise bad_input(f'"{name}" cannot be "{word}"', word.at, suggest(word, choices, "Choices"))


def _typed_value(name: str, parameter: models.Parameter, setting: Setting, scope: Scope) -> Any:
    value, at = setting.value, setting.at or parameter.at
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
