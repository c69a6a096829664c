"""A variant's image as it would be built now, for `run` and `submit`."""

import contextlib
from dataclasses import replace

from imgbuild.engines.bootstrap import distribution_of
from imgbuild.engines.choose import candidates
from imgbuild.errors import Error
from imgbuild.oci.reference import parse_reference
from imgbuild.pipeline import labels
from imgbuild.pipeline.build import build_each, preview
from imgbuild.pipeline.find import Found, engines_for, find_built
from imgbuild.pipeline.matrix import local_base
from imgbuild.pipeline.options import BuildOptions
from imgbuild.plan import Plan
from imgbuild.progress import SILENT, Progress
from imgbuild.sources import engine_source


def current_source(plan: Plan, options: BuildOptions, progress: Progress) -> str:
    """Build the variant unless it is up to date, and return it as a SOURCE."""
    source, found = _look(plan, options)
    if source:
        return source
    [built] = build_each([plan], _as_last_time(found, plan, options) if found else options, progress)
    return engine_source(built.engine, built.image) if built.engine and built.image else str(built.sif)


def built_source(plan: Plan, options: BuildOptions) -> str | None:
    """Return the variant as a SOURCE if it is up to date."""
    return _look(plan, options)[0]


def _look(plan: Plan, options: BuildOptions) -> tuple[str | None, Found | None]:
    """Return the SOURCE if it is up to date, and the last build if an engine has one."""
    preview([plan], options)
    if (
        options.engine == "apptainer"
        and not (options.pull or options.no_cache)
        and (sif := _current_sif(plan, options))
    ):
        return sif, None
    found = None
    with contextlib.suppress(Error):
        found = find_built(plan, options, engines_for(options), SILENT)
    if found and _is_current(found, plan, options):
        return engine_source(found.engine.name, found.name), found
    return None, found


def _current_sif(plan: Plan, options: BuildOptions) -> str | None:
    from imgbuild.convert.readback import open_converted
    from imgbuild.convert.recorded import labels_of

    sif = replace(options, formats=["sif"]).outputs(plan).sif
    if not sif or not sif.is_file() or plan.base_files:
        return None
    with contextlib.suppress(Error), open_converted(sif) as files:
        if labels_of(files).get(labels.INPUTS) == labels.inputs(plan, labels.record(plan)):
            return str(sif)
    return None


def _is_current(found: Found, plan: Plan, options: BuildOptions) -> bool:
    recorded = found.config.runtime.labels
    if options.pull or options.no_cache or recorded.get(labels.INPUTS) != labels.inputs(plan, labels.record(plan)):
        return False
    contents = recorded.get(labels.BASE_CONTENTS, "").split()
    if options.bootstrap and labels.BOOTSTRAPPED not in contents:
        return False
    return all(_has_base(found, plan, name, options) for name in plan.bases) and plan.platform.accepts(
        found.config.platform
    )


def _has_base(found: Found, plan: Plan, name: str, options: BuildOptions) -> bool:
    """A base may have been rebuilt or pulled again since, under the same name."""
    contents = found.config.runtime.labels.get(labels.BASE_CONTENTS, "").split()
    if name in dict(plan.base_files):
        return local_base(plan, name, options).contents in contents
    if labels.BOOTSTRAPPED in contents and distribution_of(parse_reference(name), plan.platform):
        return True
    return (base := found.engine.config(plan.pinned(name))) is None or base.contents in contents


def _as_last_time(found: Found, plan: Plan, options: BuildOptions) -> BuildOptions:
    """Keep a base that was bootstrapped on purpose, and the built-in engine if its cache has the steps."""
    recorded = found.config.runtime.labels
    if labels.BOOTSTRAPPED in recorded.get(labels.BASE_CONTENTS, "") and labels.SUBSTITUTE not in recorded:
        may = distribution_of(parse_reference(plan.base), plan.platform) and not options.locked and not plan.pins
        options = replace(options, bootstrap=options.bootstrap or bool(may))
    if len(candidates(options.engine)) > 1 and found.engine.name == "builtin" and not options.cache_from:
        options = replace(options, engine="builtin")
    return options
