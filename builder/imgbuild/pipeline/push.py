"""`imgbuild push`: publishing variants that were built earlier."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from imgbuild.errors import Error
from imgbuild.pipeline import labels
from imgbuild.pipeline.checkouts import with_current_commits
from imgbuild.pipeline.find import engines_for, find_built, why_outdated
from imgbuild.pipeline.options import BuildOptions
from imgbuild.pipeline.publish import by_variant, check_publishing, planned, publish_variant
from imgbuild.pipeline.result import Built
from imgbuild.plan import Plan
from imgbuild.progress import SILENT, Progress
from imgbuild.recipe.lock import apply_lock
from imgbuild.system import cache


def push(plans: Sequence[Plan], options: BuildOptions, progress: Progress = SILENT) -> Iterator[Built]:
    """Push variants that are built already, under the requested name or the default one."""
    options = replace(options.for_plans(plans), push=True)
    for plan in plans:
        planned(plan, options)  # Validates the names.
    engines = engines_for(options)
    built = {plan: find_built(plan, options, engines) for plan in plans}
    for plan, found in built.items():
        with_current_commits(apply_lock([plan])[0], offline=False)  # The commit last seen may be an old one.
        if reason := why_outdated(found, plan, options):
            advice = f"Run `imgbuild build --variant {plan.variant}`, and give both commands the same --set and --base."
            if found.config.runtime.labels.get(labels.SUBSTITUTE):
                advice = "Build it again, with --bootstrap if that base is what you want to publish."
            raise Error(reason, advice=advice)
    check_publishing(plans, options, progress)
    for plan, found in built.items():
        found.engine.tag(found.config.digest, options.platform_reference(plan))
    with cache.pruned_afterwards(progress):
        for per_platform in by_variant(plans).values():
            images = [(plan, built[plan].engine, built[plan].config.digest) for plan in per_platform]
            yield from publish_variant(images, options, progress)
