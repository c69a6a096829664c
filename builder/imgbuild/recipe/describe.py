"""Recipes and blocks as plain data, for `list`."""

from collections.abc import Iterable
from typing import Any

from imgbuild.errors import shown
from imgbuild.recipe.blocks import Blocks, type_of
from imgbuild.recipe.document import Node, Table, Text
from imgbuild.recipe.resolve import Recipe


def variants(recipes: Iterable[Recipe]) -> list[dict[str, Any]]:
    return [{"name": variant, "recipe": shown(recipe.path)} for recipe in recipes for variant in recipe.variants]


def blocks(recipe: Recipe) -> list[dict[str, Any]]:
    library = Blocks(recipe.path.parent)
    return [
        {
            "name": block.name,
            "description": str(block.model.description or "").strip(),
            "file": shown(block.path),
            "params": [
                {
                    "name": str(name),
                    "type": type_of(parameter),
                    "default": None if parameter.default is None else _plain(parameter.default),
                    "choices": parameter.choices.split()
                    if isinstance(parameter.choices, Text)
                    else [str(choice) for choice in parameter.choices or ()],
                    "description": str(parameter.description or "").strip(),
                }
                for name, parameter in block.model.params.items()
            ],
        }
        for block in map(library.get, sorted(library.paths))
    ]


def _plain(node: Node) -> Any:
    if isinstance(node, Table):
        return {str(key): _plain(value) for key, value in node.items()}
    return str(node) if isinstance(node, Text) else [_plain(item) for item in node]
