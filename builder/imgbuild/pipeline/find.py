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
from imgbuild.plan import Plan
from imgbuild.progress import SILENT, Progress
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


def find_built(plan: Plan, options: BuildOptions, engines: Sequence[Store], progress: Progress) -> Found:
    """Find the newest build under the requested name or the default one, and warn if it is out of date."""
    names = [str(naming.platform_reference(plan)) for naming in (options, replace(options, image=None, push=False))]
    found = [Found(e, name, config) for name in dict.fromkeys(names) for e in engines if (config := e.config(name))]
    if not found:
        raise Error(f"{plan.variant} is not built yet", advice=f"Run: imgbuild build --variant {plan.variant}")
    newest = max(found, key=lambda candidate: candidate.config.created)
    stated = newest.config.runtime.labels.get(labels.INPUTS)
    if (
        stated
        and progress is not SILENT
        and all(stated != labels.inputs(form, labels.record(form)) for form in _forms(plan))
    ):
        progress.warn(
            f"{newest.name} is not what a build would make now: the recipe, its files, --set, --base or imgbuild "
            f"itself differ. To renew it, run: imgbuild build --variant {plan.variant}"
        )
    return newest


def _forms(plan: Plan) -> Iterator[Plan]:
    """Yield the plan as a build may have had it."""
    yield plan
    with contextlib.suppress(Error):
        yield from (*apply_lock([plan]), *apply_lock([plan], bootstrap=True))


def source_of(plan: Plan, options: BuildOptions, progress: Progress) -> str:
    """A built variant as a SOURCE: its image in an engine, or else the SIF that Apptainer built."""
    sif = replace(options, formats=["sif"]).outputs(plan).sif
    try:
        found = find_built(plan, options, engines_for(options), progress)
    except Error:
        if sif and sif.is_file():
            return str(sif)
        raise
    return engine_source(found.engine.name, found.name)
