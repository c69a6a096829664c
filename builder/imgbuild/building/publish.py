"""Pushing, with the result confirmed by the registry itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from imgbuild.building.options import BuildOptions
from imgbuild.building.result import Built
from imgbuild.engines.choose import STORES, candidates, working
from imgbuild.engines.protocol import Store
from imgbuild.errors import Error
from imgbuild.oci.image import Config
from imgbuild.oci.reference import Reference
from imgbuild.oci.registry import Repository
from imgbuild.plan import Plan
from imgbuild.progress import SILENT, Progress

SUBSTITUTE_LABEL = "imgbuild.base.substitutes"
"""On an image whose base was bootstrapped during an outage; it names the base that was meant."""


def publish(engine: Store, reference: Reference, progress: Progress) -> str:
    with progress.task(f"Pushing {reference}") as task:
        sent = engine.push(reference, task)
        served = Repository(reference).digest()
        if served != sent:
            raise Error(
                f"after the push, the registry serves another image as {reference}",
                details=f"  sent    {sent}\n  served  {served}",
                advice="Somebody may have pushed the same tag meanwhile, or a proxy may hold an old copy.",
            )
    return sent


def push(plans: Sequence[Plan], options: BuildOptions, progress: Progress = SILENT) -> list[Built]:
    """Push variants that are built already, under the name asked for or under their default one."""
    references = [replace(options, push=True).reference(plan) for plan in plans]
    engines = working(candidates(options.engine, STORES), building=False)
    stores = [engine for engine in engines if isinstance(engine, Store)]
    found = [_find(plan, options, stores) for plan in plans]
    results = []
    for plan, reference, (engine, config) in zip(plans, references, found, strict=True):
        Repository(reference).ping()
        engine.tag(config.digest, reference)
        digest = publish(engine, reference, progress)
        results.append(Built(plan.variant, str(reference), digest, engine=engine.name, pushed=True))
    return results


def _find(plan: Plan, options: BuildOptions, stores: Sequence[Store]) -> tuple[Store, Config]:
    names = [str(options.reference(plan)), str(replace(options, image=None, push=False).reference(plan))]
    found = [(store, config) for name in names for store in stores if (config := store.config(name))]
    if not found:
        raise Error(f"{plan.variant} is not built yet", advice=f"Run: imgbuild build --variant {plan.variant}")
    # After a rebuild under the default name, the other name still points to the earlier push.
    engine, config = max(found, key=lambda pair: pair[1].created)
    if meant := config.runtime.labels.get(SUBSTITUTE_LABEL):
        raise Error(
            f"{plan.variant} was built on a bootstrapped base, because {meant} could not be pulled",
            advice="Build it again, with --bootstrap if that base is what you want to publish.",
        )
    return engine, config
