"""Building one plan into an image: bases, downloads, steps, baking and labels."""

import os
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from imgbuild.engines.host import host_settings
from imgbuild.engines.protocol import Finish, Made
from imgbuild.environment.report import REPORT, Report, announce, parse_report
from imgbuild.errors import Error, Place
from imgbuild.oci.image import timestamp
from imgbuild.pipeline import labels
from imgbuild.pipeline.advice import KEEPING_OWNERS, likely_mistakes
from imgbuild.pipeline.bases import Base, Bases, engine_for
from imgbuild.pipeline.checkouts import checkout, with_current_commits
from imgbuild.pipeline.entrypoint import note_entrypoint, whole_command
from imgbuild.pipeline.managers import check_managers
from imgbuild.pipeline.options import BuildOptions
from imgbuild.pipeline.private import exposures, without_own_files, without_secrets
from imgbuild.pipeline.steps import StepRunner
from imgbuild.plan import Copy, Env, Fetch, Git, Labels, Origin, Plan, Step, Variable
from imgbuild.progress import SILENT, Progress
from imgbuild.render.stage import BuildInputs
from imgbuild.system import limits, threads
from imgbuild.system.once import Once


class ImageBuilder:
    """Chooses an engine and builds plans with it. Thread-safe."""

    def __init__(self, options: BuildOptions, progress: Progress) -> None:
        self._options = options
        with threads.pool(1) as pool:  # Both wait for other programs.
            host = pool.submit(host_settings, options.snapshot)
            self.engine, self._host = engine_for(options, host.result), host.result()
        progress.note(f"Engine: {self.engine.description}")
        if self._host.on_loopback and not options.network and not self.engine.traits.is_in_process:
            progress.note("A proxy or mirror is on this machine, so steps use the host's network.")
        self.bases = Bases(self.engine, options, self._host, progress)
        self._steps = StepRunner(self.engine, options, self._host)
        self._adjustment = ""
        self._adjusting = threading.Lock()
        self._downloads: Once[Path] = Once()
        self._parts: Once[Made] = Once()

    def build(
        self, plan: Plan, progress: Progress, *, sif: Path | None = None, shared: Sequence[tuple[str, Plan]] = ()
    ) -> tuple[str, Report]:
        """Build and bake an image. Return its ID, or with Apptainer the path `sif`, and what baking found.

        `shared` has the parts that other variants need too, which are built first and only once.
        """
        options = self._options
        asked = without_own_files(with_current_commits(plan, progress, offline=not options.push), options.summary)
        plan = without_secrets(asked, options, progress)
        for mistake in dict.fromkeys([*likely_mistakes(plan), *exposures(plan, options.allow_files)]):
            progress.warn(mistake)
        fetches = {step.sha256: step for step in plan.every_step if isinstance(step, Fetch)}
        paths = threads.each(
            lambda step: self._download(step, progress), fetches.values(), at_once=limits.connections()
        )
        downloads = dict(zip(fetches, paths, strict=True))
        repositories = (step for step in plan.every_step if isinstance(step, Git))
        checkouts = {step: self._downloads.get(step, checkout, step, progress) for step in repositories}
        bases = self.bases.provide(plan)
        base = bases[plan.base]
        plan = _without_repeats(plan, base.config.runtime.env if base.config else {})
        with self._adjusting:
            if self._adjustment != (adjustment := self.engine.adjust_to(base.name)):
                self._adjustment = adjustment
                progress.note(adjustment)
        check_managers(self.engine, plan, bases)
        archives = {found.name: found.archive for found in bases.values() if found.archive}
        runtime = base.config.runtime if base.config else None
        to_pull = base.to_pull.runtime if base.to_pull else None
        inputs = BuildInputs(
            private=True, base=runtime, to_pull=to_pull, archives=archives, downloads=downloads, checkouts=checkouts
        )
        # Only now, since the user may have gone on editing during the downloads.
        change_times, digest, recorded = _change_times(plan), labels.inputs(asked, options), labels.record(plan)
        if (store := self.engine.store) is None:
            all_labels = self._labels(plan, bases, digest, created=int(time.time()))
            step = Labels(Origin(Place(str(plan.recipe))), tuple(all_labels.items()))
            plan = replace(plan, steps=(*plan.steps, step))
            self._steps.run(plan, bases, replace(inputs, record=recorded), progress, sif=sif)
            report = self._read_report(str(sif), plan, progress)
            if sif and report.closed:
                from imgbuild.pipeline.repairs import warn_of_modes

                warn_of_modes(sif, plan, progress)
            return str(sif), report
        for key, part in shared:
            part = without_secrets(without_own_files(with_current_commits(part), options.summary), options, SILENT)
            self._parts.get(key, self._steps.run, part, bases, inputs, progress, shared=True)
        image, lost_owners = self._steps.run(plan, bases, replace(inputs, record=recorded), progress)
        if lost_owners:
            progress.warn(f"this machine cannot keep the owners that steps set, and {lost_owners}.\n{KEEPING_OWNERS}")
        report, config = self._read_report(image, plan, progress), store.config(image)
        # Nothing says which version of a file that has been edited meanwhile a step has seen.
        digest = digest if _change_times(plan) == change_times else "edited during the build"
        all_labels = self._labels(plan, bases, digest, created=config.created if config else 0)
        if lost_owners and labels.LOST_OWNERS not in labels.from_recipe(plan):
            all_labels[labels.LOST_OWNERS] = lost_owners
        cmd = whole_command(plan, inputs.base, report) if inputs.base else ()
        image = store.finish(image, plan.platform, Finish(report.baked | report.defaults, all_labels, cmd))
        if base.config and (report.closed or base.config.runtime.volumes) and (built := store.config(image)):
            from imgbuild.pipeline.repairs import repair

            image = repair(store, built, plan, base=base.config, progress=progress)
        if inputs.base and inputs.base.entrypoint and plan.entrypoint != "keep":
            note_entrypoint(self.engine, image, plan, base=inputs.base, report=report, progress=progress)
        return image, report

    def _download(self, step: Fetch, progress: Progress) -> Path:
        from imgbuild.pipeline.downloads import download

        return self._downloads.get(step.sha256, download, step, progress)

    def _labels(self, plan: Plan, bases: Mapping[str, Base], inputs: str, created: int) -> dict[str, str]:
        base, epoch = bases[plan.base], os.environ.get("SOURCE_DATE_EPOCH")
        contents = (labels.BOOTSTRAPPED if b.bootstrapped else b.contents for b in bases.values())
        more = {
            f"{labels.OCI}created": timestamp(int(epoch) if epoch else created),
            f"{labels.OCI}base.digest": base.digest,
            labels.BASE_CONTENTS: " ".join(found or "unknown" for found in contents),
            labels.INPUTS: inputs,
        }
        if base.bootstrapped:
            more[f"{labels.OCI}base.name"] = base.name
        if substitutes := [name for name, found in bases.items() if found.substitute]:
            more[labels.SUBSTITUTE] = " ".join(substitutes)
        inherited = base.config.runtime.labels if base.config else {}
        found = labels.standard_labels(plan, self._options.reference(plan).tag, more)
        return {name: text for name, text in found.items() if text or name in inherited}

    def _read_report(self, image: str, plan: Plan, progress: Progress) -> Report:
        report = parse_report(self.engine.read(image, REPORT))
        announce(report, progress)
        if plan.captured is not None and (locked := dict(plan.captured)) != report.baked:
            names = sorted({name for name, _ in locked.items() ^ report.baked.items()})
            stale = f"imgbuild.lock is stale: the start-up files of {plan.variant} now differ in {', '.join(names)}"
            # A lock file of version 1 or 2 has no time, and is from before such variables were kept.
            are_new = not plan.locked_at and report.from_entrypoint.keys() >= set(names)
            if self._options.locked and not plan.upgraded and not are_new:
                raise Error(stale, advice="Run `imgbuild lock`, and commit the file.")
            progress.warn(stale)
        return report


def _change_times(plan: Plan) -> list[int | None]:
    """Return each copied file's ctime, which shows an edit even if that has been undone."""
    steps = (step for step in plan.every_step if isinstance(step, Copy))
    paths = (f"{step.source}{name and '/'}{name}" for step in steps for name in step.members or [""])
    return list(map(_changed_at, paths))


def _changed_at(path: str) -> int | None:
    try:
        return os.lstat(path).st_ctime_ns
    except OSError:
        return None


def _without_repeats(plan: Plan, in_base: Mapping[str, str]) -> Plan:
    """Add nothing to a base's comma-separated list that it has. Older NVIDIA hooks fail on "all" with anything else."""

    def new_items(variable: Variable) -> str:
        present = in_base.get(variable.name, "").split(",")
        return ",".join(item for item in variable.value.split(",") if not {item, "all"} & set(present))

    def change(step: Step) -> Step:
        if not isinstance(step, Env):
            return step
        found = (replace(one, value=new_items(one)) if one.separator == "," else one for one in step.variables)
        return replace(step, variables=tuple(one for one in found if one.value or one.separator != ","))

    return replace(plan, steps=tuple(map(change, plan.steps)))
