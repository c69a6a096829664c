"""Options that several commands share. Each can also be set as IMGBUILD_<OPTION>."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from imgbuild.errors import Error, bad_input

if TYPE_CHECKING:
    from imgbuild.plan import Plan


def option(name: str, help: str, metavar: str | None = None, complete: Callable[..., list[str]] | None = None) -> Any:
    variable = "IMGBUILD_" + name.upper().replace("-", "_")
    return typer.Option(
        f"--{name}", help=help, metavar=metavar, envvar=variable, show_envvar=False, autocompletion=complete
    )


def _variant_names(incomplete: str) -> list[str]:
    from imgbuild.recipe.choose import find_recipes

    try:
        return [name for recipe in find_recipes(None) for name in recipe.variants if name.startswith(incomplete)]
    except Error:
        return []


SourceOrVariant = Annotated[
    str | None, typer.Argument(help="As for convert, or a .sqsh or SIF; else a built variant.", metavar="SOURCE")
]
RecipeFile = Annotated[
    Path | None,
    option("recipe", "The recipe; else ./imgbuild.yaml, ./recipes/*.yaml or the bundled ones.", "FILE"),
]
Variants = Annotated[
    list[str] | None, option("variant", "A variant or a glob; may be repeated.", "NAME", _variant_names)
]
All = Annotated[bool, option("all", "Every variant.")]
Settings = Annotated[list[str] | None, option("set", "Override a var of the recipe, or BLOCK.PARAMETER.", "NAME=VALUE")]
Base = Annotated[str | None, option("base", "Another base image, also for build stages.", "REF")]
Platform = Annotated[str | None, option("platform", "Such as linux/arm64; else this machine's.", "PLATFORM")]
Platforms = Annotated[str | None, option("platform", "One, or several with commas between.", "linux/ARCH,...")]
ContextFolder = Annotated[Path | None, option("context", "Let copy steps reach all of this folder.", "FOLDER")]
Image = Annotated[str | None, option("image", "The repository; else localhost/<name>.", "REPOSITORY")]
TagSuffix = Annotated[str, option("tag-suffix", "Added to the variant's name to make the tag.", "TEXT")]
Sqsh = Annotated[Path | None, option("sqsh", "Write a squashfs for enroot and pyxis.", "FILE")]
Sif = Annotated[Path | None, option("sif", "Write a SIF for Apptainer.", "FILE")]
StoreEngine = Annotated[str, option("engine", "auto, docker, podman or buildah.", "NAME")]
Compression = Annotated[str, option("compression", "gzip runs everywhere; zstd is quicker.", "gzip|zstd")]
KeepOwners = Annotated[bool, option("keep-owners", "Keep the owners of files; else all belong to root.")]
Formats = Annotated[list[str] | None, option("format", "Also write these files; a push publishes them.", "sqsh,sif")]
Output = Annotated[Path, option("output", "Where those files go.", "FOLDER")]
Engine = Annotated[str, option("engine", "auto, docker, podman, buildah or apptainer.", "NAME")]
Network = Annotated[str | None, option("network", "The network of steps, such as host or none.", "NAME")]
Secrets = Annotated[list[str] | None, option("secret", "Shown to run steps as /run/secrets/NAME.", "id=NAME,src=FILE")]
Bootstrap = Annotated[bool, option("bootstrap", "Make the base with mmdebstrap; no registry is used.")]
Locked = Annotated[bool, option("locked", "Fail unless imgbuild.lock is there and up to date.")]
CacheFrom = Annotated[list[str] | None, option("cache-from", "Take built steps from a registry.", "REPOSITORY")]
CacheTo = Annotated[str | None, option("cache-to", "Keep built steps in a registry.", "REPOSITORY")]
Sbom = Annotated[bool, option("sbom", "Write a bill of materials, with syft.")]
SbomFormat = Annotated[str, option("sbom-format", "Its format.", "cyclonedx|spdx")]
Summary = Annotated[Path | None, option("summary", "Append a Markdown table of the results.", "FILE")]
Insecure = Annotated[bool, option("insecure", "Check no registry's certificate, and allow plain HTTP.")]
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
    """One for each variant and platform."""
    from imgbuild.oci.platform import parse_platform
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
    recipes, patterns = find_recipes(recipe), [*items(variants), *["*"] * everything]
    platforms = dict.fromkeys(str(parse_platform(name)) for name in items([platform or ""]) or [""])
    return [plan for name in platforms for plan in choose(recipes, patterns, Overrides(values, base, name, context))]


def with_lock(plans: list[Plan], locked: bool) -> list[Plan]:
    from imgbuild.cli.display import Lines
    from imgbuild.recipe.lock import apply_lock

    return apply_lock(plans, locked, Lines())


def items(given: list[str] | None) -> list[str]:
    """Of an option that may be repeated, and takes commas."""
    return [name.strip() for text in given or () for name in text.split(",") if name.strip()]


def within_licences(plans: list[Plan], variants: list[str] | None, may_be_none: bool = False) -> list[Plan]:
    """Leaves out, with a warning, what only `--all` or a glob has chosen and needs a licence accepted."""
    named = {name.replace("+", "-") for name in items(variants)}
    kept = [plan for plan in plans if not plan.licences or plan.variant in named]
    kept = kept if kept or may_be_none else plans
    for plan in plans:
        if plan not in kept:
            needed = " ".join(licence.setting for licence in plan.licences)
            print(f"warning: leaving out {plan.variant}, which needs {needed}", file=sys.stderr)
    return kept


def one_platform(platform: str | None) -> str | None:
    if platform and "," in platform:
        raise bad_input("this command takes one --platform at a time")
    return platform


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))
