"""A recipe's blocks as plain data, for `list --blocks`."""

from typing import Any

from imgbuild.errors import shown
from imgbuild.recipe.blocks import type_of
from imgbuild.recipe.document import Text
from imgbuild.recipe.models import Parameter
from imgbuild.recipe.resolve import Recipe


def blocks(recipe: Recipe) -> list[dict[str, Any]]:
    return [
        {
            "name": block.name,
            "description": (block.model.description or "").strip(),
            "file": shown(block.path),
            "params": [_parameter(name, parameter) for name, parameter in block.model.params.items()],
        }
        for block in map(recipe.blocks.get, sorted(recipe.blocks.paths))
    ]


def _parameter(name: Text, parameter: Parameter) -> dict[str, Any]:
    choices = parameter.choices
    return {
        "name": name,
        "type": type_of(parameter),
        "default": parameter.default,
        "choices": choices.split() if isinstance(choices, Text) else choices or [],
        "description": (parameter.description or "").strip(),
    }
