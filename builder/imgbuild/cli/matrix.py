import json
from pathlib import Path
from typing import Annotated

import typer

from imgbuild.cli import options
from imgbuild.cli.options import option
from imgbuild.cli.variants import Variants, with_lock
from imgbuild.errors import bad_input, check_choice

MAX_JOBS = 256
BAKE_CONTEXTS = Path("out/bake")


def matrix(
    chosen: Variants,
    naming: options.Naming,
    caching: options.Caching,
    platform: options.Platforms = None,
    changed: Annotated[bool, option("changed", "Only those that differ from what --image holds.")] = False,
    # IMGBUILD_FORMAT and IMGBUILD_OUTPUT are meant for `build`, so these two are not read from the environment.
    form: Annotated[
        str, typer.Option("--format", help="bake: for `docker buildx bake`.", metavar="github|bake")
    ] = "github",
    output: Annotated[Path, typer.Option(help="Where a bake file's contexts go.", metavar="DIR")] = BAKE_CONTEXTS,
    bootstrap: Annotated[bool, option("bootstrap", "The images are built with --bootstrap.")] = False,
    locked: options.Locked = False,
    network: options.Network = None,
    allow_files: options.AllowFiles = None,
    insecure: options.Insecure = False,
    as_json: options.Json = False,
) -> None:
    """Print the variants as a matrix for GitHub Actions, or as a file for buildx.

    Example: imgbuild matrix --changed --image registry.example.org/team/hpc
    """
    check_choice("format", form, ("github", "bake"))
    if changed and naming.image is None:
        raise bad_input("--changed needs --image, the repository to compare with")
    plans = chosen.licensed(chosen.plans(platform, default_all=True), may_be_empty=True)
    plans = with_lock(plans, locked, bootstrap=bootstrap)
    if changed or form == "bake":
        from imgbuild.cli.display import Lines
        from imgbuild.pipeline.bakefile import bake_file
        from imgbuild.pipeline.matrix import changed_plans

        asked = options.build_options(
            naming, caching, bootstrap=bootstrap, network=network, insecure=insecure, allow_files=allow_files
        )
        plans = changed_plans(plans, asked, Lines()) if changed else plans
        if form == "bake":
            options.print_json(bake_file(plans, asked, output, Lines()))
            return
    names = dict.fromkeys(plan.variant for plan in plans)
    if len(names) > MAX_JOBS:
        raise bad_input(f"{len(names)} variants are over GitHub's limit of {MAX_JOBS}", advice="Choose with --variant.")
    print(json.dumps({"include": [{"variant": name} for name in names]}))
