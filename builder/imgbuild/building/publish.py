"""Pushing, with the result confirmed by the registry itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from imgbuild.building.find import find_built, stores
from imgbuild.building.options import BuildOptions
from imgbuild.building.result import Built
from imgbuild.engines.protocol import Store
from imgbuild.errors import Error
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
    engines = stores(options)
    built = [find_built(plan, options, engines) for plan in plans]
    for plan, found in zip(plans, built, strict=True):
        if meant := found.config.runtime.labels.get(SUBSTITUTE_LABEL):
            raise Error(
                f"{plan.variant} was built on a bootstrapped base, because {meant} could not be pulled",
                advice="Build it again, with --bootstrap if that base is what you want to publish.",
            )
    results = []
    for plan, reference, found in zip(plans, references, built, strict=True):
        Repository(reference).ping()
        found.engine.tag(found.config.digest, reference)
        digest = publish(found.engine, reference, progress)
        results.append(Built(plan.variant, str(reference), digest, engine=found.engine.name, pushed=True))
    return results
