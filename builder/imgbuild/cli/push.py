from typing import Annotated

from imgbuild.cli import options


def push(
    recipe: options.RecipeFile = None,
    variant: options.Variants = None,
    everything: options.All = False,
    settings: options.Settings = None,
    base: options.Base = None,
    platform: options.Platform = None,
    context: options.ContextFolder = None,
    image: options.Image = None,
    tag_suffix: options.TagSuffix = "",
    engine: Annotated[str, options.option("engine", "auto, docker, podman or buildah.", "NAME")] = "auto",
    as_json: options.Json = False,
) -> None:
    """Push variants that are built already, and confirm their digests.

    Example: imgbuild push --variant mpich-glvnd --image registry.example.org/team/hpc
    """
    plans = options.chosen_plans(recipe, variant, everything, settings, base, platform, context)
    plans = options.within_licences(plans, variant)

    from imgbuild.building import publish
    from imgbuild.building.options import BuildOptions
    from imgbuild.cli.display import display
    from imgbuild.cli.summary import report

    report(publish.push(plans, BuildOptions(image, tag_suffix, engine), display()), as_json)
