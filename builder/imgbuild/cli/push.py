from pathlib import Path

from imgbuild.cli import options


def push(
    recipe: options.RecipeFile = None,
    variant: options.Variants = None,
    everything: options.All = False,
    settings: options.Settings = None,
    base: options.Base = None,
    platform: options.Platforms = None,
    context: options.ContextFolder = None,
    image: options.Image = None,
    tag_suffix: options.TagSuffix = "",
    formats: options.Formats = None,
    output: options.Output = Path("out"),
    compression: options.Compression = "gzip",
    keep_owners: options.KeepOwners = False,
    sbom: options.Sbom = False,
    sbom_format: options.SbomFormat = "cyclonedx",
    engine: options.StoreEngine = "auto",
    insecure: options.Insecure = False,
    summary: options.Summary = None,
    as_json: options.Json = False,
) -> None:
    """Push variants that are built already, and confirm their digests.

    \b
    Example: imgbuild push --variant mpich-glvnd --image registry.example.org/team/hpc
    """
    plans = options.chosen_plans(recipe, variant, everything, settings, base, platform, context)
    plans = options.within_licences(plans, variant)

    from imgbuild.building import deliver
    from imgbuild.building.options import BuildOptions
    from imgbuild.cli.display import display
    from imgbuild.cli.summary import report

    asked = BuildOptions(
        image=image,
        tag_suffix=tag_suffix,
        engine=engine,
        formats=options.items(formats),
        output=output,
        compression=compression,
        keep_owners=keep_owners,
        insecure=insecure,
        sbom=sbom_format if sbom else None,
    )
    report(deliver.push(plans, asked, display()), as_json, summary)
