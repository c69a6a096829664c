"""Options that several commands share. Each can also be set as IMGBUILD_<OPTION>."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from imgbuild.errors import bad_input

if TYPE_CHECKING:
    from imgbuild.plan import Plan


def option(name: str, help: str, metavar: str | None = None) -> Any:
    variable = "IMGBUILD_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", help=help, metavar=metavar, envvar=variable, show_envvar=False)


RecipeFile = Annotated[
    Path | None,
    option("recipe", "The recipe; else ./imgbuild.yaml, ./recipes/*.yaml or the bundled ones.", "FILE"),
]
Variants = Annotated[list[str] | None, option("variant", "A variant or a glob; may be repeated.", "NAME")]
All = Annotated[bool, option("all", "Every variant.")]
Settings = Annotated[list[str] | None, option("set", "Override a var of the recipe, or BLOCK.PARAMETER.", "NAME=VALUE")]
Base = Annotated[str | None, option("base", "Another base image, also for build stages.", "REF")]
Platform = Annotated[str | None, option("platform", "Such as linux/arm64; else this machine's.", "PLATFORM")]
ContextFolder = Annotated[Path | None, option("context", "Let copy steps reach all of this folder.", "FOLDER")]
Image = Annotated[str | None, option("image", "The repository; else localhost/<name>.", "REPOSITORY")]
TagSuffix = Annotated[str, option("tag-suffix", "Added to the variant's name to make the tag.", "TEXT")]
Compression = Annotated[str, option("compression", "gzip runs everywhere; zstd is quicker.", "gzip|zstd")]
KeepOwners = Annotated[bool, option("keep-owners", "Keep the owners of files; else all belong to root.")]
Json = Annotated[bool, option("json", "Print the result as JSON.")]


def chosen_plans(
    recipe: Path | None,
    variants: list[str] | None,
    everything: bool,
    settings: list[str] | None = None,
    base: str | None = None,
    platform: str | None = None,
    context: Path | None = None,
) -> list[Plan]:
    from imgbuild.recipe.choose import choose, find_recipes
    from imgbuild.recipe.resolve import Overrides

    values = {}
    for setting in settings or ():
        name, equals, value = setting.partition("=")
        if not equals or not name:
            raise bad_input(f'--set takes NAME=VALUE, not "{setting}"')
        if value != value.encode(errors="replace").decode():
            raise bad_input(f"--set {name}: the value is not UTF-8 text")
        values[name] = value
    patterns = [*(name for given in variants or () for name in given.split(",")), *["*"] * everything]
    return choose(find_recipes(recipe), patterns, Overrides(values, base, platform, context))


def within_licences(plans: list[Plan], variants: list[str] | None) -> list[Plan]:
    """Leaves out, with a warning, what only `--all` or a glob has chosen and needs a licence accepted."""
    named = {name.replace("+", "-") for given in variants or () for name in given.split(",")}
    kept = [plan for plan in plans if not plan.licences or plan.variant in named] or plans
    for plan in plans:
        if plan not in kept:
            needed = " ".join(licence.setting for licence in plan.licences)
            print(f"warning: leaving out {plan.variant}, which needs {needed}", file=sys.stderr)
    return kept


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))
