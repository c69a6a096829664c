"""The build, in its order: base, downloads, steps, baking, checks, tag, push, conversion."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from imgbuild import atomic, cache
from imgbuild.building.base import Base, Bases, check_bootstrappable
from imgbuild.building.cautions import cautions
from imgbuild.building.checks import run_checks
from imgbuild.building.downloads import download
from imgbuild.building.options import BuildOptions
from imgbuild.building.publish import SUBSTITUTE_LABEL, publish
from imgbuild.building.result import Built
from imgbuild.convert.metadata import warn_of_uncarried
from imgbuild.convert.outputs import convert_image
from imgbuild.engines.choose import ENGINES, STORES, candidates, working
from imgbuild.engines.host import host_settings
from imgbuild.engines.protocol import Job, Store
from imgbuild.engines.stored import open_stored
from imgbuild.engines.trace import Trace
from imgbuild.environment.report import READ_REPORT, Report, announce, parse_report, survey_command
from imgbuild.errors import Error, Place, bad_input
from imgbuild.oci.image import Runtime
from imgbuild.oci.registry import Repository
from imgbuild.plan import Fetch, Labels, Origin, Plan
from imgbuild.progress import SILENT, Progress
from imgbuild.render import context
from imgbuild.render.dockerfile import render_baked
from imgbuild.render.lower import HOST_SECRET, Supplied
from imgbuild.shell import join


def preview(plans: Sequence[Plan], options: BuildOptions) -> list[Built]:
    """Check the request without starting anything, and say what it would make."""
    if options.engine == "apptainer":
        _check_apptainer(options)
        options = replace(options, formats=["sif"])
    candidates(options.engine)
    cache.limit()
    options.read_secrets()
    results = []
    for plan in plans:
        for licence in plan.licences:
            summary = f"{plan.variant} holds software whose licence only you can accept: {licence.terms}"
            raise bad_input(summary, advice=f"Read it, and if you agree, pass {licence.setting}")
        outputs = options.outputs(plan)
        outputs.check()
        if options.bootstrap:
            check_bootstrappable(plan)
        image = None if options.engine == "apptainer" else str(options.reference(plan))
        results.append(Built(plan.variant, image, sqsh=outputs.sqsh, sif=outputs.sif))
    return results


def build(plans: Sequence[Plan], options: BuildOptions | None = None, progress: Progress = SILENT) -> list[Built]:
    return list(build_each(plans, options or BuildOptions(), progress))


def build_each(plans: Sequence[Plan], options: BuildOptions, progress: Progress) -> Iterator[Built]:
    preview(plans, options)
    builder = _Builder(options, progress)
    for plan in plans:
        builder.bases.check_tools(plan)
    if options.push and plans:
        Repository(options.reference(plans[0])).ping()
    try:
        yield from map(builder.build, plans)
    finally:
        cache.prune(cache.limit())


def _check_apptainer(options: BuildOptions) -> None:
    if options.push or "sqsh" in options.formats:
        advice = "Docker, podman and buildah can."
        raise bad_input("Apptainer builds only a SIF: it can neither push an image nor write a .sqsh", advice=advice)
    if options.network not in (None, "host") or options.compression != "gzip":
        raise bad_input("Apptainer builds with the host's network and its own compression")


class _Builder:
    def __init__(self, options: BuildOptions, progress: Progress) -> None:
        self.options = options
        self.progress = progress
        self.host = host_settings()
        needs_store = options.push or "sqsh" in options.formats or options.network not in (None, "host")
        network = options.network or ("host" if self.host.on_loopback else None)
        self.engine = next(working(candidates(options.engine, STORES if needs_store else ENGINES), network))
        progress.note(f"Engine: {self.engine.description}")
        if network and not options.network:
            progress.note("A proxy or mirror is on this machine, so steps use the host's network.")
        self.bases = Bases(self.engine, options, self.host, progress)
        self.adjustment = ""

    def build(self, plan: Plan) -> Built:
        started = time.monotonic()
        for caution in cautions(plan):
            self.progress.warn(caution)
        downloads = {s.sha256: download(s, self.progress) for s in plan.every_step if isinstance(s, Fetch)}
        base = self.bases.provide(plan)
        if self.adjustment != (adjustment := self.engine.adjust_to(base.name)):
            self.adjustment = adjustment
            self.progress.note(adjustment)
        if base.substitute:
            label = Labels(Origin(Place(str(plan.recipe))), ((SUBSTITUTE_LABEL, plan.base),))
            plan = replace(plan, steps=(*plan.steps, label))
        plan = replace(plan, base=base.name)
        with cache.scratch() as scratch:
            if isinstance(self.engine, Store):
                built = self._build_image(self.engine, plan, base, downloads, scratch)
            else:
                built = self._build_sif(plan, base, downloads, scratch)
        return replace(built, engine=self.engine.name, seconds=time.monotonic() - started)

    def _build_sif(self, plan: Plan, base: Base, downloads: dict[str, Path], scratch: Path) -> Built:
        sif = replace(self.options, formats=["sif"]).outputs(plan).sif
        assert sif is not None
        with atomic.staged(sif) as partial:
            self._run_steps(plan, base, downloads, scratch, partial)
            self._read_report(str(partial))
            run_checks(self.engine, str(partial), plan, self.progress)
        return Built(plan.variant, sif=sif)

    def _build_image(self, engine: Store, plan: Plan, base: Base, downloads: dict[str, Path], scratch: Path) -> Built:
        image = self._run_steps(plan, base, downloads, scratch, scratch / "id").image_id()
        report = self._read_report(image)
        if report.baked:
            image = self._add_env(engine, image, report.baked, plan, scratch)
        if base.runtime and base.runtime.entrypoint and plan.entrypoint != "keep":
            self._explain_entrypoint(image, plan, base.runtime, report)
        run_checks(engine, image, plan, self.progress)
        reference, outputs = self.options.reference(plan), self.options.outputs(plan)
        engine.tag(image, reference)
        digest = publish(engine, reference, self.progress) if self.options.push else image
        gpu = False
        if (config := engine.config(image)) is None:
            raise Error(f"{reference} was removed from {engine.name} during the build")
        if not outputs.paths:
            warn_of_uncarried(config.runtime, self.progress)
        else:
            with open_stored(engine, config, self.progress) as stored:
                gpu = convert_image(stored, outputs, self.progress).gpu
        return Built(plan.variant, str(reference), digest, outputs.sqsh, outputs.sif, pushed=self.options.push, gpu=gpu)

    def _run_steps(self, plan: Plan, base: Base, downloads: dict[str, Path], scratch: Path, result: Path) -> Job:
        secrets = {
            HOST_SECRET: self.host.script().encode(errors="surrogateescape"),
            **self.options.read_secrets(),
        }
        name = f"{plan.name}-{plan.variant}"
        log = cache.folder("logs") / f"{name}.build.log"
        job = Job(
            scratch / "context" / name,
            result,
            plan.platform,
            log,
            scratch / "secrets",
            {},
            self.options.no_cache,
        )
        _write_secrets(scratch / "secrets", secrets)
        rendered = context.render(plan, Supplied(base.runtime, base.archive, downloads, tuple(secrets)))
        context.write(rendered, job.folder)
        log.unlink(missing_ok=True)
        with self.progress.task(f"Building {plan.variant}") as task:
            trace = Trace(rendered, task)
            built = self.engine.build(job, trace)
            if built.status:
                origin = trace.failed
                raise Error(
                    f"this step of {plan.variant} failed" if origin else f"the build of {plan.variant} failed",
                    at=origin.at if origin else None,
                    details=trace.tail or built.tail,
                    advice=f"The whole log is in {log}",
                )
        return job

    def _read_report(self, image: str) -> Report:
        report = parse_report(self.engine.run(image, READ_REPORT).checked("cannot read what was baked").stdout)
        announce(report, self.progress)
        return report

    def _add_env(self, engine: Store, image: str, variables: dict[str, str], plan: Plan, scratch: Path) -> str:
        """Change the config alone; no layer is built again."""
        with engine.as_base(image) as name:
            text, arguments = render_baked(name, variables)
            job = Job(scratch / "env", scratch / "env-id", plan.platform, arguments=arguments)
            job.folder.mkdir()
            (job.folder / "Dockerfile").write_text(text, "utf-8")
            engine.build(job, lambda line: None).checked("cannot add the baked variables to ENV")
        return job.image_id()

    def _explain_entrypoint(self, image: str, plan: Plan, base: Runtime, report: Report) -> None:
        self.progress.note(f"Removed the base's entrypoint: {join(base.entrypoint)}")
        if plan.entrypoint != "bake":
            found = parse_report(self.engine.run(image, survey_command(base, files=False)).stdout)
            if lost := [name for name, value in found.baked.items() if report.image.get(name) != value]:
                self.progress.warn(f"it set {', '.join(lost)}, now lost; `entrypoint: bake` keeps what it sets")


def _write_secrets(folder: Path, secrets: dict[str, bytes]) -> None:
    # The scratch folder around them is private. Inside a build, any user's step must be able to read them.
    folder.mkdir()
    folder.chmod(0o755)
    for name, content in secrets.items():
        (folder / name).write_bytes(content)
        (folder / name).chmod(0o444)
