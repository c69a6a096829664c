from dataclasses import dataclass
from typing import Annotated

from imgbuild.cli import options
from imgbuild.cli.options import option
from imgbuild.cli.variants import Variants, with_lock


@dataclass(frozen=True)
class Building:
    """The options that go into BuildOptions as they are."""

    push: Annotated[bool, option("push", "Push the image, and confirm its digest.")] = False
    engine: options.Engine = "auto"
    jobs: Annotated[int, option("jobs", "How many variants to build in parallel.", "N")] = 1
    bootstrap: Annotated[bool, option("bootstrap", "Make the base with mmdebstrap; no registry is used.")] = False
    pull: Annotated[bool, option("pull", "Pull or bootstrap the base again.")] = False
    locked: options.Locked = False
    network: options.Network = None
    secrets: options.Secrets = None
    no_cache: Annotated[bool, option("no-cache", "Run every step again.")] = False
    insecure: options.Insecure = False


def build(
    chosen: Variants,
    naming: options.Naming,
    publishing: options.Publishing,
    caching: options.Caching,
    building: Building,
    platform: options.Platforms = None,
    dry_run: Annotated[bool, option("dry-run", "Check everything, and say what would be made.")] = False,
    as_json: options.Json = False,
) -> None:
    """Build, bake, check and tag; then convert and push, if asked.

    Example: imgbuild build --variant mpich-glvnd --bootstrap --format sqsh,sif
    """
    plans = chosen.licensed(chosen.plans(platform))
    plans = plans if building.bootstrap else with_lock(plans, building.locked)

    from imgbuild.cli.display import display
    from imgbuild.cli.summary import report
    from imgbuild.pipeline.build import build_each, preview

    asked = options.build_options(naming, caching, building, **publishing.values(), named_base=chosen.base)
    if dry_run:
        report(preview(plans, asked), as_json)
    else:
        report(build_each(plans, asked, display()), as_json, publishing.summary)
