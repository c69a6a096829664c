from typing import Annotated, Any

from imgbuild.cli import options
from imgbuild.errors import shown


def list_(
    recipe: options.RecipeFile = None,
    blocks: Annotated[bool, options.option("blocks", "List blocks and their parameters instead.")] = False,
    as_json: options.Json = False,
) -> None:
    """List the variants, one a line.

    Example: imgbuild list --blocks
    """
    from imgbuild.recipe import describe
    from imgbuild.recipe.choose import find_recipes

    recipes = find_recipes(recipe)
    variants = [{"name": name, "recipe": shown(each.path)} for each in recipes for name in each.variants]
    found: list[dict[str, Any]] = describe.blocks(recipes[0]) if blocks else variants
    if as_json:
        options.print_json(found)
        return
    for item in found:
        print(f"{item['name']:<18} {item['description']}".rstrip() if blocks else item["name"])
        for parameter in item.get("params", ()):
            default = "required" if parameter["default"] is None else f"default {parameter['default']!r}"
            kind = " | ".join(parameter["choices"]) or parameter["type"]
            print(f"    {parameter['name']:<14} {parameter['description']} ({kind}; {default})")
