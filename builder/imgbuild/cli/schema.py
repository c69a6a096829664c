from typing import Annotated

from imgbuild.cli import options


def schema(
    block: Annotated[bool, options.option("block", "Print the schema of blocks instead.")] = False,
    as_json: options.Json = False,
) -> None:
    """Print the JSON Schema of recipes, with which editors complete and check them.

    Example: imgbuild schema >imgbuild.schema.json
    """
    from imgbuild.recipe.schema import schema_text

    print(schema_text(block=block), end="")
