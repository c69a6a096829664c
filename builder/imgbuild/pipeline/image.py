"""Building one plan into an image: bases, downloads, steps, baking and labels."""

import os
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from imgbuild.engines.auth import registry_auth
from imgbuild.engines.choose import ENGINES, STORES, candidates, working
from imgbuild.engines.host import host_settings
from imgbuild.engines.protocol import BuildRequest, Store
from imgbuild.engines.trace import Trace
from imgbuild.environment.report import READ_REPORT, Report, announce, parse_report, survey_command
from imgbuild.errors import Error, Place
from imgbuild.oci.image import RuntimeConfig, timestamp
from imgbuild.oci.reference import parse_reference
from imgbuild.pipeline import labels
from imgbuild.pipeline.advice import advice_for, likely_mistakes
from imgbuild.pipeline.bases import Base, Bases
from imgbuild.pipeline.downloads import download
from imgbuild.pipeline.options import BuildOptions
from imgbuild.pipeline.parallel import Once
from imgbuild.plan import Fetch, Labels, Origin, Plan
from imgbuild.progress import Progress
from imgbuild.render import context
from imgbuild.render.dockerfile import render_finish
from imgbuild.render.lower import HELPERS, HOST_SECRET, BuildInputs
from imgbuild.shell import join
from imgbuild.system import cache


class ImageBuilder:
    """Chooses an engine and builds plans with it. Thread-safe."""

    def __init__(self, options: BuildOptions, progress: Progress) -> None:
        self._options = options
        self._host = host_settings()
        cached = options.cache_from or options.cache_to
        needs_store = options.push or "sqsh" in options.formats or options.network not in (None, "host") or cached
        network = options.network or ("host" if self._host.on_loopback else None)
        self.engine = next(working(candidates(options.engine, STORES if needs_store else ENGINES), network))
        progress.note(f"Engine: {self.engine.description}")
        if network and not options.network:
            progress.note("A proxy or mirror is on this machine, so steps use the host's network.")
        self.bases = Bases(self.engine, options, self._host, progress)
        self._adjustment = ""
        self._adjusting = threading.Lock()
        self._downloads: Once[Path] = Once()
        self._parts: Once[str] = Once()

    def build(
        self, plan: Plan, progress: Progress, *, sif: Path | None = None, shared: Sequence[tuple[str, Plan]] = ()
    ) -> tuple[str, Report]:
        """Build and bake an image. Return its ID, or with Apptainer the path `sif`, and what baking found.

        `shared` has the parts that other variants need too, which are built first and only once.
        """
        for mistake in likely_mistakes(plan):
            progress.warn(mistake)
        downloads = {
            step.sha256: self._downloads.get(step.sha256, download, step, progress)
            for step in plan.every_step
            if isinstance(step, Fetch)
        }
        bases = self.bases.provide(plan)
        base, recorded = bases[plan.base], labels.record(plan)
        with self._adjusting:
            if self._adjustment != (adjustment := self.engine.adjust_to(base.name)):
                self._adjustment = adjustment
                progress.note(adjustment)
        archives = {found.name: found.archive for found in bases.values() if found.archive}
        runtime = base.config.runtime if base.config else None
        inputs = BuildInputs(private=True, base=runtime, archives=archives, downloads=downloads)
        if not isinstance(self.engine, Store):
            all_labels = self._labels(plan, bases, recorded, created=int(time.time()))
            step = Labels(Origin(Place(str(plan.recipe))), tuple(all_labels.items()))
            plan = replace(plan, steps=(*plan.steps, step))
            self._run_steps(plan, bases, replace(inputs, record=recorded), progress, sif=sif)
            return str(sif), self._read_report(str(sif), plan, progress)
        for key, part in shared:
            self._parts.get(key, self._run_steps, part, bases, inputs, progress, shared=True)
        image = self._run_steps(plan, bases, replace(inputs, record=recorded), progress)
        report, config = self._read_report(image, plan, progress), self.engine.config(image)
        all_labels = self._labels(plan, bases, recorded, created=config.created if config else 0)
        image = _finish(self.engine, image, plan, variables=report.baked, all_labels=all_labels)
        if inputs.base and inputs.base.entrypoint and plan.entrypoint != "keep":
            self._note_entrypoint(image, plan, base=inputs.base, report=report, progress=progress)
        return image, report

    def _labels(self, plan: Plan, bases: Mapping[str, Base], recorded: bytes, created: int) -> dict[str, str]:
        base, epoch = bases[plan.base], os.environ.get("SOURCE_DATE_EPOCH")
        contents = (labels.BOOTSTRAPPED if b.bootstrapped else b.contents for b in bases.values())
        more = {
            f"{labels.OCI}created": timestamp(int(epoch) if epoch else created),
            f"{labels.OCI}base.digest": base.digest,
            labels.BASE_CONTENTS: " ".join(filter(None, contents)),
        }
        if base.bootstrapped:
            more[f"{labels.OCI}base.name"] = base.name
        if substitutes := [name for name, found in bases.items() if found.substitute]:
            more[labels.SUBSTITUTE] = " ".join(substitutes)
        inherited = base.config.runtime.labels if base.config else {}
        found = labels.standard_labels(plan, self._options.reference(plan).tag, recorded, more)
        return {name: text for name, text in found.items() if text or name in inherited}

    def _run_steps(
        self,
        plan: Plan,
        bases: Mapping[str, Base],
        inputs: BuildInputs,
        progress: Progress,
        *,
        sif: Path | None = None,
        shared: bool = False,
    ) -> str:
        """Run the engine on a plan. Return the image's ID, or with Apptainer the path `sif`."""
        options, title = self._options, f"what {plan.variant} shares" if shared else plan.variant
        stages = tuple(replace(stage, base=stage.base and bases[stage.base].name) for stage in plan.stages)
        plan = replace(plan, base=bases[plan.base].name, stages=stages, pins=(), captured=None)
        host_script = self._host.script().encode(errors="surrogateescape") + (HELPERS / "step.sh").read_bytes()
        secrets = options.read_secrets()
        rendered = context.render(plan, replace(inputs, secrets=tuple(secrets)))
        name = f"{plan.name}-{plan.variant}"
        suffix = f"-{plan.platform.architecture}" if options.several_platforms else ""
        log = cache.directory("logs") / f"{name}{suffix}.build.log"
        log.unlink(missing_ok=True)
        cache_from = [options.cache_reference(repository, plan) for repository in options.cache_from]
        cache_to = options.cache_reference(options.cache_to, plan) if options.cache_to else None
        remote = [*cache_from, cache_to] if cache_to else [*cache_from]
        if sif:  # Apptainer pulls the bases itself.
            remote += map(parse_reference, plan.bases)
        with (
            cache.scratch() as scratch,
            registry_auth(remote, options.access) as auth,
            progress.task(f"Building {title}") as task,
        ):
            request = BuildRequest(
                directory=scratch / "context" / name,
                result=sif or scratch / "id",
                platform=plan.platform,
                log=log,
                secrets=scratch / "secrets",
                no_cache=options.no_cache,
                cache_from=cache_from,
                cache_to=cache_to,
                auth=auth,
            )
            _write_secrets(scratch / "secrets", {HOST_SECRET: host_script, **secrets})
            context.write_files(rendered.files, request.directory)
            trace = Trace(rendered, task)
            built = self.engine.build(request, trace)
            if built.status:
                origin = trace.failed
                raise Error(
                    f"this step of {plan.variant} failed" if origin else f"the build of {plan.variant} failed",
                    at=origin.at if origin else None,
                    details=trace.tail or built.tail,
                    advice=f"{advice_for(trace.tail)}The whole log is in {log}",
                )
            return str(sif) if sif else request.image_id()

    def _read_report(self, image: str, plan: Plan, progress: Progress) -> Report:
        report = parse_report(self.engine.run(image, READ_REPORT).checked("cannot read what was baked").stdout)
        announce(report, progress)
        if plan.captured is not None and (locked := dict(plan.captured)) != report.baked:
            names = sorted({name for name, _ in locked.items() ^ report.baked.items()})
            stale = f"imgbuild.lock is stale: the start-up files of {plan.variant} now differ in {', '.join(names)}"
            if self._options.locked and not plan.upgraded:
                raise Error(stale, advice="Run `imgbuild lock`, and commit the file.")
            progress.warn(stale)
        return report

    def _note_entrypoint(self, image: str, plan: Plan, base: RuntimeConfig, report: Report, progress: Progress) -> None:
        progress.note(f"Removed the base's entrypoint: {join(base.entrypoint)}")
        if plan.entrypoint != "bake":
            found = parse_report(self.engine.run(image, survey_command(base, files=False)).stdout)
            if lost := [name for name, value in found.baked.items() if report.image.get(name) != value]:
                progress.warn(f"it set {', '.join(lost)}, now lost; `entrypoint: bake` keeps what it sets")


def _finish(engine: Store, image: str, plan: Plan, variables: Mapping[str, str], all_labels: Mapping[str, str]) -> str:
    """Add the baked variables and the labels to the config, without rebuilding a layer. Return the new ID."""
    with engine.as_base(image) as name, cache.scratch() as scratch:
        text, arguments = render_finish(name, variables, all_labels)
        request = BuildRequest(scratch / "context", scratch / "id", plan.platform, arguments=arguments)
        request.directory.mkdir()
        (request.directory / "Dockerfile").write_text(text, "utf-8")
        engine.build(request, lambda line: None).checked("cannot add the baked variables and the labels")
        return request.image_id()


def _write_secrets(directory: Path, secrets: dict[str, bytes]) -> None:
    # The scratch directory around them is private. Inside a build, any user's step must be able to read them.
    directory.mkdir()
    directory.chmod(0o755)
    for name, content in secrets.items():
        (directory / name).write_bytes(content)
        (directory / name).chmod(0o444)
