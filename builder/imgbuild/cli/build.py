from pathlib import Path
from typing import Annotated

from imgbuild.cli import options
from imgbuild.cli.options import option


def build(
    recipe: options.RecipeFile = None,
    variant: options.Variants = None,
    everything: options.All = False,
    settings: options.Settings = None,
    base: options.Base = None,
    platform: options.Platforms = None,
    context: options.ContextFolder = None,
    image: options.Image = None,
    tag_suffix: options.TagSuffix = "",
    push: Annotated[bool, option("push", "Push the image, and confirm its digest.")] = False,
    formats: options.Formats = None,
    output: options.Output = Path("out"),
    compression: options.Compression = "gzip",
    keep_owners: options.KeepOwners = False,
    sbom: options.Sbom = False,
    sbom_format: options.SbomFormat = "cyclonedx",
    engine: options.Engine = "auto",
    jobs: Annotated[int, option("jobs", "How many variants to build side by side.", "N")] = 1,
    bootstrap: options.Bootstrap = False,
    pull: Annotated[bool, option("pull", "Pull or bootstrap the base again.")] = False,
    locked: options.Locked = False,
    network: options.Network = None,
    secret: options.Secrets = None,
    no_cache: Annotated[bool, option("no-cache", "Run every step again.")] = False,
    cache_from: options.CacheFrom = None,
    cache_to: options.CacheTo = None,
    insecure: options.Insecure = False,
    dry_run: Annotated[bool, option("dry-run", "Check everything, and say what would be made.")] = False,
    summary: options.Summary = None,
    as_json: options.Json = False,
) -> None:
    """Build, bake, check and tag; then convert and push, if asked.

    \b
    Example: imgbuild build --variant mpich-glvnd --bootstrap --format sqsh,sif
    """
    plans = options.chosen_plans(recipe, variant, everything, settings, base, platform, context)
    plans = options.within_licences(plans, variant)
    plans = plans if bootstrap else options.with_lock(plans, locked)

    from imgbuild.building.build import build_each, preview
    from imgbuild.building.options import BuildOptions
    from imgbuild.cli.display import display
    from imgbuild.cli.summary import report

    asked = BuildOptions(
        image=image,
        tag_suffix=tag_suffix,
        engine=engine,
        bootstrap=bootstrap,
        pull=pull,
        push=push,
        formats=options.items(formats),
        output=output,
        compression=compression,
        keep_owners=keep_owners,
        network=network,
        secrets=secret or (),
        no_cache=no_cache,
        locked=locked,
        insecure=insecure,
        jobs=jobs,
        cache_from=cache_from or (),
        cache_to=cache_to,
        sbom=sbom_format if sbom else None,
        named_base=base,
    )
    if dry_run:
        report(preview(plans, asked), as_json)
    else:
        report(build_each(plans, asked, display()), as_json, summary)
