"""Finding a variant that was built earlier."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from imgbuild.engines.choose import STORES, candidates, stores
from imgbuild.engines.protocol import Store
from imgbuild.errors import Error
from imgbuild.oci.image import Config
from imgbuild.pipeline import labels
from imgbuild.pipeline.options import BuildOptions
from imgbuild.pipeline.stale import BaseNow, why_stale
from imgbuild.plan import Plan
from imgbuild.progress import Progress
from imgbuild.recipe.lock import apply_lock
from imgbuild.sources import engine_source


@dataclass(frozen=True)
class Found:
    engine: Store
    name: str
    config: Config


def engines_for(options: BuildOptions) -> list[Store]:
    """Return the working engines that store images, within --engine."""
    return list(stores(candidates(options.engine, STORES)))


def find_built(plan: Plan, options: BuildOptions, engines: Sequence[Store]) -> Found:
    """Find the newest build under the requested name or the default one."""
    names = [str(naming.platform_reference(plan)) for naming in (options, replace(options, image=None, push=False))]
    found = [Found(e, name, config) for name in dict.fromkeys(names) for e in engines if (config := e.config(name))]
    if not found:
        raise Error(f"{plan.variant} is not built yet", advice=f"Run: imgbuild build --variant {plan.variant}")
    return max(found, key=lambda candidate: candidate.config.created)


def why_outdated(found: Found, plan: Plan, options: BuildOptions) -> str | None:
    """For a command that does not know the build's options, and so takes its bases as they were."""
    recorded = found.config.runtime.labels
    for form in _forms(plan):
        if recorded.get(labels.INPUTS) == labels.inputs(form, options):
            plan = form
            break
    reason = why_stale(recorded, plan, options, lambda name: BaseNow.UNKNOWN) if labels.INPUTS in recorded else None
    return reason and f"{found.name} is not what a build would make now: {reason}"


def _forms(plan: Plan) -> Iterator[Plan]:
    """Yield the plan as a build may have had it."""
    yield plan
    with contextlib.suppress(Error):
        yield from (*apply_lock([plan]), *apply_lock([plan], bootstrap=True))


def source_of(plan: Plan, options: BuildOptions, progress: Progress) -> str:
    """A built variant as a SOURCE: its image in an engine, or else the SIF that Apptainer built."""
    sif = replace(options, formats=["sif"]).outputs(plan).sif
    try:
        found = find_built(plan, options, engines_for(options))
    except Error:
        if sif and sif.is_file():
            return str(sif)
        raise
    if reason := why_outdated(found, plan, options):
        progress.warn(f"{reason}. To renew it, run: imgbuild build --variant {plan.variant}")
    return engine_source(found.engine.name, found.name)
