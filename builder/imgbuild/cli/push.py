from imgbuild.cli import options
from imgbuild.cli.variants import Variants


def push(
    chosen: Variants,
    naming: options.Naming,
    publishing: options.Publishing,
    platform: options.Platforms = None,
    engine: options.StoreEngine = "auto",
    insecure: options.Insecure = False,
    as_json: options.Json = False,
) -> None:
    """Push variants that are built already, and confirm their digests.

    Example: imgbuild push --variant mpich-glvnd --image registry.example.org/team/hpc
    """
    from imgbuild.cli.display import display
    from imgbuild.cli.summary import report, summarised
    from imgbuild.pipeline.push import push

    asked = options.build_options(naming, **publishing.values(), engine=engine, insecure=insecure)
    variants = list(chosen.variant or ())
    with summarised(publishing.summary, variants) as done:
        plans = chosen.licensed(chosen.plans(platform))
        variants[:] = [plan.variant for plan in plans]
        report(push(plans, asked, display()), as_json, done)
