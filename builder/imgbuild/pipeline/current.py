"""A variant's image as it would be built now, for `run` and `submit`."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from imgbuild.engines.bootstrap import distribution_of
from imgbuild.engines.choose import candidates
from imgbuild.engines.protocol import Store
from imgbuild.errors import Error
from imgbuild.oci.image import Config
from imgbuild.oci.reference import parse_reference
from imgbuild.pipeline import labels
from imgbuild.pipeline.bases import config_to_pull, peek_at_base
from imgbuild.pipeline.build import build_each, preview
from imgbuild.pipeline.find import Found, engines_for, find_built
from imgbuild.pipeline.options import BuildOptions
from imgbuild.pipeline.stale import BaseNow, why_stale
from imgbuild.plan import Plan
from imgbuild.progress import Progress
from imgbuild.sources import Source, engine_source


def current_source(plan: Plan, options: BuildOptions, progress: Progress) -> Source:
    """Build the variant unless it is up to date."""
    source, found = _find_current(plan, options)
    if source:
        return source
    options = _keeping_bootstrap(found.config.runtime.labels, plan, options) if found else options
    if found and found.engine.name == "builtin" and len(candidates(options.engine)) > 1 and not options.cache_from:
        options = replace(options, engine="builtin")  # Its cache has the steps.
    [built] = build_each([plan], options, progress)
    if built.engine and built.image and built.digest:
        return Source(engine_source(built.engine, built.image), built.digest, str(plan.recipe))
    return Source(str(built.sif))


def is_built(plan: Plan, options: BuildOptions) -> bool:
    return _find_current(plan, options)[0] is not None


def _find_current(plan: Plan, options: BuildOptions) -> tuple[Source | None, Found | None]:
    """Return the image if it is up to date, and the last build if an engine has one."""
    preview([plan], options)
    may_reuse, found = not (options.pull or options.no_cache), None
    with contextlib.suppress(Error):
        found = find_built(plan, options, engines_for(options))
    if found and may_reuse and plan.platform.accepts(found.config.platform):
        if not _why_stale(found.config.runtime.labels, plan, options, found.engine):
            return Source(engine_source(found.engine.name, found.name), found.config.digest, str(plan.recipe)), found
    elif options.engine == "apptainer" and may_reuse:
        return _current_sif(plan, options), None
    return None, found


def _current_sif(plan: Plan, options: BuildOptions) -> Source | None:
    from imgbuild.convert.readback import open_converted
    from imgbuild.convert.recorded import labels_of

    sif = replace(options, formats=["sif"]).outputs(plan).sif
    if sif and sif.is_file():
        with contextlib.suppress(Error), open_converted(sif) as files:
            return None if _why_stale(labels_of(files), plan, options, None) else Source(str(sif))
    return None


def _why_stale(recorded: Mapping[str, str], plan: Plan, options: BuildOptions, engine: Store | None) -> str | None:
    """Without an `engine`, the build is Apptainer's, which pulls its bases every time."""
    options = _keeping_bootstrap(recorded, plan, options)

    def base_now(name: str) -> Config | BaseNow:
        if source := dict(plan.base_files).get(name):
            return peek_at_base(source, plan.platform, options)
        if options.bootstrap and distribution_of(parse_reference(name), plan.platform):
            return BaseNow.BOOTSTRAPPED
        if engine:
            return engine.config(plan.pinned(name)) or BaseNow.ABSENT
        return config_to_pull(plan.pinned(name), plan.platform, options) or BaseNow.UNKNOWN

    return why_stale(recorded, plan, options, base_now)


def _keeping_bootstrap(recorded: Mapping[str, str], plan: Plan, options: BuildOptions) -> BuildOptions:
    """Keep a base that was bootstrapped on purpose."""
    if labels.BOOTSTRAPPED in recorded.get(labels.BASE_CONTENTS, "") and not recorded.get(labels.SUBSTITUTE):
        is_possible = (
            distribution_of(parse_reference(plan.base), plan.platform) and not options.locked and not plan.pins
        )
        return replace(options, bootstrap=options.bootstrap or bool(is_possible))
    return options
