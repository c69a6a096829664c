"""`matrix --changed`: which variants differ from the images in their registry."""

from collections.abc import Sequence
from dataclasses import replace

from imgbuild.engines.bootstrap import distribution_of
from imgbuild.errors import Error
from imgbuild.oci.image import Config
from imgbuild.oci.manifest import NoSuchPlatform
from imgbuild.oci.reference import parse_reference
from imgbuild.pipeline.bases import peek_at_base
from imgbuild.pipeline.find import engines_for
from imgbuild.pipeline.options import BuildOptions
from imgbuild.pipeline.stale import BaseNow, why_stale
from imgbuild.plan import Plan
from imgbuild.progress import Progress
from imgbuild.registry.repository import NotFound, Repository
from imgbuild.system import limits, threads
from imgbuild.system.once import Once

REQUESTS_AT_ONCE = 4


def changed_plans(plans: Sequence[Plan], options: BuildOptions, progress: Progress) -> list[Plan]:
    """Return every plan of each variant that has changed on any platform. A registry failure raises an Error."""
    options, bases = replace(options, push=True), Once[Config]()
    at_once = min(REQUESTS_AT_ONCE, limits.connections())
    reasons = threads.each(lambda plan: _why_changed(plan, options, bases, progress), plans, at_once=at_once)
    for plan, reason in zip(plans, reasons, strict=True):
        progress.note(f"{plan.variant}, {plan.platform}: {reason or 'up to date'}")
    variants = {plan.variant for plan, reason in zip(plans, reasons, strict=True) if reason}
    return [plan for plan in plans if plan.variant in variants]


def local_base(plan: Plan, name: str, options: BuildOptions) -> Config:
    """Return the config of a .sqsh or SIF, or of a `localhost/` base from the first engine that has it."""
    if source := dict(plan.base_files).get(name):
        return peek_at_base(source, plan.platform, options)
    if config := next(filter(None, (engine.config(name) for engine in engines_for(options))), None):
        return config
    raise Error(f"no engine has the base {name}, and localhost is no registry")


def _why_changed(plan: Plan, options: BuildOptions, bases: Once[Config], progress: Progress) -> str | None:
    try:
        published = Repository(options.reference(plan), options.access, progress).image(plan.platform).config
    except (NotFound, NoSuchPlatform):
        return "not published yet"
    if not plan.platform.accepts(published.platform):
        return "not published yet"

    def pulled(name: str) -> Config:
        if (reference := parse_reference(plan.pinned(name))).local:
            return local_base(plan, name, options)
        return Repository(reference, options.access, progress).image(plan.platform).config

    def base_now(name: str) -> Config | BaseNow:
        if options.bootstrap and distribution_of(parse_reference(name), plan.platform):
            return BaseNow.BOOTSTRAPPED
        return bases.get((plan.pinned(name), plan.platform), pulled, name)

    return why_stale(published.runtime.labels, plan, options, base_now, published.diff_ids)
