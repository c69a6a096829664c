import json
from pathlib import Path
from typing import Annotated

import typer

from imgbuild.cli import options
from imgbuild.cli.options import option
from imgbuild.errors import bad_input, suggest

FORMATS = ("github", "bake")
MAX_JOBS = 256


def matrix(
    recipe: options.RecipeFile = None,
    variant: options.Variants = None,
    everything: options.All = False,
    settings: options.Settings = None,
    base: options.Base = None,
    platform: options.Platforms = None,
    context: options.ContextFolder = None,
    image: options.Image = None,
    tag_suffix: options.TagSuffix = "",
    changed: Annotated[bool, option("changed", "Only those that differ from what --image holds.")] = False,
    # IMGBUILD_FORMAT and IMGBUILD_OUTPUT are for build's files.
    form: Annotated[
        str, typer.Option("--format", help="bake: for `docker buildx bake`.", metavar="github|bake")
    ] = "github",
    output: Annotated[Path, typer.Option(help="Gets the build contexts of a bake file.", metavar="FOLDER")] = Path(
        "out/bake"
    ),
    bootstrap: Annotated[bool, option("bootstrap", "The images are built with --bootstrap.")] = False,
    locked: options.Locked = False,
    network: options.Network = None,
    cache_from: options.CacheFrom = None,
    cache_to: options.CacheTo = None,
    insecure: options.Insecure = False,
    as_json: options.Json = False,
) -> None:
    """Print the variants as a matrix for GitHub Actions, or as a file for buildx.

    \b
    Example: imgbuild matrix --changed --image registry.example.org/team/hpc
    """
    if form not in FORMATS:
        raise bad_input(f'unknown format "{form}"', advice=suggest(form, FORMATS, "Formats"))
    if changed and image is None:
        raise bad_input("--changed needs --image, the repository to compare with")
    plans = options.chosen_plans(recipe, variant, everything or not variant, settings, base, platform, context)
    plans = options.within_licences(plans, variant, may_be_none=True)
    plans = plans if bootstrap else options.with_lock(plans, locked)
    if changed or form == "bake":
        from imgbuild.building.options import BuildOptions
        from imgbuild.ci import bake, changes
        from imgbuild.cli.display import Lines

        asked = BuildOptions(
            image,
            tag_suffix,
            bootstrap=bootstrap,
            network=network,
            insecure=insecure,
            cache_from=cache_from or (),
            cache_to=cache_to,
        )
        plans = changes.changed(plans, asked, Lines()) if changed else plans
        if form == "bake":
            options.print_json(bake.bake_file(plans, asked, output))
            return
    names = dict.fromkeys(plan.variant for plan in plans)
    if len(names) > MAX_JOBS:
        raise bad_input(f"{len(names)} variants are over GitHub's limit of {MAX_JOBS}", advice="Choose with --variant.")
    print(json.dumps({"include": [{"variant": name} for name in names]}))
