from pathlib import Path
from typing import Annotated

from imgbuild.cli import options
from imgbuild.cli.building import Building
from imgbuild.cli.options import option
from imgbuild.cli.variants import Variants, platforms, with_lock
from imgbuild.errors import bad_input


def build(
    chosen: Variants,
    naming: options.Naming,
    publishing: options.Publishing,
    caching: options.Caching,
    building: Building,
    push: Annotated[bool, option("push", "Push the image, and confirm its digest.")] = False,
    jobs: Annotated[int, option("jobs", "How many variants to build in parallel.", "N")] = 1,
    file: Annotated[Path | None, option("file", "Build a Dockerfile, a definition or a project.", "FILE")] = None,
    build_args: Annotated[list[str] | None, option("build-arg", "An argument of --file.", "NAME=VALUE")] = None,
    target: Annotated[str, option("target", "The stage of --file to build. Default: its last.", "STAGE")] = "",
    platform: options.Platforms = None,
    dry_run: Annotated[bool, option("dry-run", "Check everything, and say what would be made.")] = False,
    as_json: options.Json = False,
) -> None:
    """Build, bake, check and tag; then convert and push, if asked.

    Example: imgbuild build --variant mpich-glvnd --bootstrap --format sqsh,sif
    """
    from imgbuild.cli.display import display
    from imgbuild.cli.summary import report, summarised
    from imgbuild.pipeline.build import build_each, preview

    more = {**publishing.values(), "push": push, "jobs": jobs, "named_base": chosen.base}
    asked = options.build_options(naming, caching, building, **more)
    progress = display()
    variants = list(chosen.variant or ())
    with summarised(None if dry_run else publishing.summary, variants) as done:
        if file:
            from imgbuild.init.direct import plans_of_file

            if chosen != Variants(context=chosen.context, base=chosen.base) or building.locked:
                raise bad_input("--file goes with none of --recipe, --variant, --all, --set and --locked")
            plans = plans_of_file(
                file,
                asked,
                progress,
                arguments=build_args or (),
                platforms=platforms(platform),
                context=chosen.context,
                target=target,
            )
        elif target:
            raise bad_input("--target goes with --file", advice="A recipe's variants are chosen with --variant.")
        elif build_args:
            raise bad_input("--build-arg goes with --file", advice="A recipe's vars are set with --set.")
        else:
            plans = chosen.licensed(chosen.plans(platform))
            plans = with_lock(plans, building.locked, bootstrap=building.bootstrap)
        variants[:] = [plan.variant for plan in plans]
        report(preview(plans, asked) if dry_run else build_each(plans, asked, progress), as_json, done)
