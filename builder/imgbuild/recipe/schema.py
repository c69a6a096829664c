"""A JSON Schema of recipes and blocks, made from the models, for editors."""

import json
from typing import Any

from imgbuild.recipe import models
from imgbuild.recipe.blocks import bundled_directory, yaml_files

NAME = "imgbuild.schema.json"
DESCRIPTIONS = {
    "name": "The image's name, in lower case",
    "base": "The image to start from",
    "vars": "Values for ${{ vars.NAME }}; --set overrides one",
    "params": "Parameters of blocks",
    "stages": "Build stages, for `copy` steps to take files from",
    "steps": "What to do, in order",
    "matrix": "Axes; each combination of their values is a variant",
    "exclude": "Names or globs to leave out",
    "variants": "Variants by name",
    "extends": "The variant to start from",
    "entrypoint": "strip, keep, bake, or a list of words",
    "cmd": "The default command",
    "bake": "false, or which start-up files to read and what to leave out",
    "checks": "Commands that must succeed before the image is tagged",
    "sites": "Clusters by name, with defaults for the options of `imgbuild submit --site NAME`",
    "packages": "Install with the base's package manager",
    "fetch": "Download a file, and verify its sha256",
    "git": "Check out a git repository, with your own credentials",
    "sources": "In a block: copy paths that are relative to the recipe, without what git ignores",
    "late": "Copy it after any following packages and bundled blocks, so that an edit does not install those again",
    "mounts": "What this step alone sees: a stage's files, the project's, or a cache",
    "workdir": "Make a directory, and enter it",
    "copy": "Copy from beside the recipe, or from a stage",
    "file": "Write a file",
    "run": "A script for a fresh bash -e",
    "shell": "Another interpreter for `run`, such as [python3, -c]",
    "env": "Literal values, or {prepend: DIR} and {append: DIR}",
    "alias": "Install commands that work like shell aliases",
    "user": "Later run steps, and the image, run as this user",
    "labels": "Add labels",
    "use": "Insert a block",
    "with": "The block's parameters",
    "when": "A condition",
}


def schema_text(*, block: bool = False) -> str:
    """Return the schema of recipes, or with `block` that of blocks."""
    document = (models.Block if block else models.Recipe).model_json_schema()
    blocks = [path.stem for path in yaml_files(bundled_directory() / "blocks")]
    examples = {"use": blocks, "entrypoint": ["strip", "keep", "bake"]}
    for model in (document, *document["$defs"].values()):
        del model["properties"][" at"]
        model["required"].remove(" at")
        model["additionalProperties"] = False
        for key, field in model["properties"].items():
            field.pop("title", None)
            field.pop("default", None)
            if key in DESCRIPTIONS:
                field["description"] = DESCRIPTIONS[key]
            if key in examples:
                field["examples"] = examples[key]
    document |= {"$schema": "https://json-schema.org/draft/2020-12/schema", "patternProperties": {"^x-": {}}}
    return json.dumps(_blanks_allowed(document), indent=1, sort_keys=True) + "\n"


def _blanks_allowed(node: Any) -> Any:
    """Allow null for every list and mapping, and shorten an `anyOf` of bare types to a list of types."""
    if isinstance(node, list):
        return list(map(_blanks_allowed, node))
    if not isinstance(node, dict):
        return node
    if (forms := node.get("anyOf")) and all(list(form) == ["type"] for form in forms):
        del node["anyOf"]
        return node | {"type": [form["type"] for form in forms]}
    blank = {"type": [node["type"], "null"]} if node.get("type") in ("array", "object") else {}
    return {key: _blanks_allowed(value) for key, value in node.items()} | blank
