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
    platform: options.Platform = None,
    context: options.ContextFolder = None,
    image: options.Image = None,
    tag_suffix: options.TagSuffix = "",
    push: Annotated[bool, option("push", "Push the image, and confirm its digest.")] = False,
    formats: Annotated[list[str] | None, option("format", "Also write these files.", "sqsh,sif")] = None,
    output: Annotated[Path, option("output", "Where those files go.", "FOLDER")] = Path("out"),
    compression: options.Compression = "gzip",
    keep_owners: options.KeepOwners = False,
    engine: Annotated[str, option("engine", "auto, docker, podman, buildah or apptainer.", "NAME")] = "auto",
    bootstrap: Annotated[bool, option("bootstrap", "Make the base with mmdebstrap; no registry is used.")] = False,
    pull: Annotated[bool, option("pull", "Pull or bootstrap the base again.")] = False,
    network: Annotated[str | None, option("network", "The network of steps, such as host or none.", "NAME")] = None,
    secret: Annotated[
        list[str] | None, option("secret", "Shown to run steps as /run/secrets/NAME.", "id=NAME,src=FILE")
    ] = None,
    no_cache: Annotated[bool, option("no-cache", "Run every step again.")] = False,
    dry_run: Annotated[bool, option("dry-run", "Check everything, and say what would be made.")] = False,
    as_json: options.Json = False,
) -> None:
    """Build, bake, check and tag; then push and convert, if asked.

    Example: imgbuild build --variant mpich-glvnd --bootstrap --format sqsh,sif
    """
    plans = options.chosen_plans(recipe, variant, everything, settings, base, platform, context)
    plans = options.within_licences(plans, variant)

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
        formats=[name.strip() for given in formats or () for name in given.split(",") if name.strip()],
        output=output,
        compression=compression,
        keep_owners=keep_owners,
        network=network,
        secrets=secret or (),
        no_cache=no_cache,
    )
    report(preview(plans, asked) if dry_run else build_each(plans, asked, display()), as_json)
