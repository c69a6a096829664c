"""The build: validate the request, then build, check, tag and publish each variant."""

import functools
import math
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from imgbuild.engines.choose import candidates
from imgbuild.engines.protocol import Store
from imgbuild.errors import Error, bad_input, check_choice
from imgbuild.pipeline.bases import check_bootstrappable
from imgbuild.pipeline.checks import run_checks
from imgbuild.pipeline.image import ImageBuilder
from imgbuild.pipeline.installed import check_installed
from imgbuild.pipeline.options import BuildOptions
from imgbuild.pipeline.parallel import in_parallel
from imgbuild.pipeline.publish import by_variant, check_publishing, planned, publish_variant, write_sbom
from imgbuild.pipeline.result import Built
from imgbuild.pipeline.shared import shared_parts
from imgbuild.plan import Plan
from imgbuild.progress import SILENT, Progress
from imgbuild.runtimes.sandbox import SANDBOXES
from imgbuild.system import atomic, cache, limits, local, process, threads


def preview(plans: Sequence[Plan], options: BuildOptions) -> list[Built]:
    """Check the request without starting anything, and say what it would make."""
    options = options.for_plans(plans)
    if options.engine == "apptainer":
        _check_apptainer(options)
    if options.engine == "builtin" and (options.cache_from or options.cache_to):
        advice = "Docker, podman and buildah do. To keep its cache between CI jobs, keep IMGBUILD_CACHE."
        raise bad_input("the built-in engine uses no cache in a registry", advice=advice)
    check_choice("sandbox", options.sandbox, ["auto", *SANDBOXES])
    if options.jobs < 1:
        raise bad_input("--jobs must be 1 or more")
    if options.locked and options.bootstrap:
        raise bad_input("--locked pins the bases in their registries, so it cannot go with --bootstrap")
    candidates(options.engine)  # This call and the next three only validate.
    cache.limit()
    options.read_secrets()
    options.agents()
    for plan in plans:
        for licence in plan.licences:
            summary = f"{plan.variant} holds software whose licence only you can accept: {licence.terms}"
            raise bad_input(summary, advice=f"Read it, and if you agree, pass {licence.setting}")
        if options.bootstrap:
            check_bootstrappable(plan)
        for repository in filter(None, [*options.cache_from, options.cache_to]):
            options.cache_reference(repository, plan)
    return [_planned_sif(plan, options) if options.engine == "apptainer" else planned(plan, options) for plan in plans]


def build(plans: Sequence[Plan], options: BuildOptions | None = None, progress: Progress = SILENT) -> list[Built]:
    """Build, bake, check and tag; then convert and push, if asked. Fails at the end if any variant has failed."""
    results = list(build_each(plans, options or BuildOptions(), progress))
    if failures := list(dict.fromkeys(built.error for built in results if built.error)):
        raise Error("\n\n".join(failures))
    return results


def build_each(plans: Sequence[Plan], options: BuildOptions, progress: Progress) -> Iterator[Built]:
    """Yield results as they finish. If one of several variants fails, it gets an `error` and the others continue."""
    preview(plans, options)
    options, variants = options.for_plans(plans), by_variant(plans)
    builder = _VariantBuilder(plans, options, progress, keep_going=len(variants) > 1)
    for plan in plans:
        builder.images.bases.check_tools(plan)
    check_publishing(plans, options, progress)
    work = {name: functools.partial(builder.build, per_platform) for name, per_platform in variants.items()}
    # Without another result, the image in the cache is all that the user gets.
    is_the_result, started = (
        builder.images.engine.traits.is_in_process and not (options.formats or options.push),
        time.time(),
    )
    try:
        with cache.pruned_afterwards(progress, spares_its_own=is_the_result):
            for results in in_parallel(work, options.jobs, progress):
                yield from results
    finally:
        local.prune(cache.limit(), started if is_the_result else math.inf)


def _check_apptainer(options: BuildOptions) -> None:
    if options.push or "sqsh" in options.formats or options.cache_from or options.cache_to:
        summary = "Apptainer builds only a SIF: it can neither push an image, nor write a .sqsh, nor use a cache"
        raise bad_input(
            summary, advice="Every other engine can push and write a .sqsh, and --engine builtin needs no root."
        )
    if options.network not in (None, "host") or options.compression != "gzip" or options.ssh:
        raise bad_input("Apptainer builds with the host's network, its own compression, and no ssh agent")


def _planned_sif(plan: Plan, options: BuildOptions) -> Built:
    return replace(planned(plan, replace(options, formats=["sif"])), image=None)


class _VariantBuilder:
    def __init__(self, plans: Sequence[Plan], options: BuildOptions, progress: Progress, *, keep_going: bool) -> None:
        self.options, self.keep_going = options, keep_going
        self.images = ImageBuilder(options, progress)
        sharing = options.jobs > 1 and not options.no_cache
        self.parts = dict(zip(plans, shared_parts(plans), strict=True)) if sharing else {}
        # One variant is published at a time: it keeps the cores and the network busy, and the next reuses its layers.
        self.publishing = threading.Lock()

    def build(self, plans: Sequence[Plan], progress: Progress) -> list[Built]:
        """Build and publish one variant, given its plan for each platform."""
        started, engine = time.monotonic(), self.images.engine
        try:
            if engine.store and engine.traits.is_in_process and self._is_quick_rebuild(plans):
                results = self._rebuild(engine.store, plans[0], progress)
            elif engine.store:
                images = [(plan, engine.store, self._image(engine.store, plan, progress)) for plan in plans]
                with self.publishing:
                    results = publish_variant(images, self.options, progress)
            else:
                results = [self._sif(plan, progress) for plan in plans]
        except Error as error:
            if not self.keep_going:
                raise
            results = [Built(plan.variant, platform=str(plan.platform), error=str(error)) for plan in plans]
        return [replace(built, engine=engine.name, seconds=time.monotonic() - started) for built in results]

    def _image(self, engine: Store, plan: Plan, progress: Progress) -> str:
        image, _ = self.images.build(plan, progress, shared=self.parts.get(plan, ()))
        self._accept(engine, image, plan, progress)
        return image

    def _accept(self, engine: Store, image: str, plan: Plan, progress: Progress) -> None:
        check_installed(engine, image, plan, progress, locked=self.options.locked)
        run_checks(engine, image, plan, self.options, progress)
        engine.tag(image, self.options.platform_reference(plan))

    def _is_quick_rebuild(self, plans: Sequence[Plan]) -> bool:
        paths, options = self.options.outputs(plans[0]).paths, self.options
        is_alone = len(plans) == options.jobs == 1 and not options.sbom and limits.workers() > 1
        return is_alone and bool(paths) and all(path.exists() for path in paths)

    def _rebuild(self, engine: Store, plan: Plan, progress: Progress) -> list[Built]:
        """Write the files while the checks run, since that is mostly a wait for the disk."""
        image, _ = self.images.build(plan, progress)
        with process.stopped_on_error(threads.pool(1)) as pool:
            checks = pool.submit(self._accept, engine, image, plan, progress)
            return publish_variant([(plan, engine, image)], self.options, progress, wait_for_checks=checks.result)

    def _sif(self, plan: Plan, progress: Progress) -> Built:
        built = _planned_sif(plan, self.options)
        assert built.sif is not None
        with atomic.staged(built.sif) as partial:
            self.images.build(plan, progress, sif=partial)
            check_installed(self.images.engine, str(partial), plan, progress, locked=self.options.locked)
            run_checks(self.images.engine, str(partial), plan, self.options, progress)
        write_sbom(built.sif, plan, self.options, progress)
        return built
