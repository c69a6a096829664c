"""Having an engine run a plan's steps, with the host's settings and the user's secrets, and reporting on them."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from imgbuild.engines.host import MIN_PASSWORD, HostSettings
from imgbuild.engines.protocol import Engine, Job, Made
from imgbuild.engines.steplog import StepFailed, StepLog
from imgbuild.errors import Error, hide
from imgbuild.pipeline.advice import advice_for, advice_on_pins
from imgbuild.pipeline.bases import Base
from imgbuild.pipeline.options import BuildOptions
from imgbuild.pipeline.reasons import Reasons
from imgbuild.plan import Origin, Plan, Run
from imgbuild.progress import Progress, Task
from imgbuild.render.lower import lower
from imgbuild.render.stage import HOST_SECRET, BuildInputs
from imgbuild.system import cache

STEP_WARNING = "imgbuild: warning: "


@dataclass(frozen=True)
class StepRunner:
    engine: Engine
    options: BuildOptions
    host: HostSettings

    def run(
        self,
        plan: Plan,
        bases: Mapping[str, Base],
        inputs: BuildInputs,
        progress: Progress,
        *,
        sif: Path | None = None,
        shared: bool = False,
    ) -> Made:
        """Only Apptainer writes `sif`. A `shared` plan is a part of several variants."""
        options, secrets, agents = self.options, self.options.read_secrets(), self.options.agents()
        is_clean = options.no_cache or options.locked
        sif = None if self.engine.store else sif
        stages = tuple(replace(stage, base=stage.base and bases[stage.base].name) for stage in plan.stages)
        plan = replace(plan, base=bases[plan.base].name, stages=stages, pins=(), captured=None)
        inputs = replace(inputs, secrets=tuple(secrets), agents=tuple(agents), copying=self.engine.traits.copying)
        program = lower(plan, inputs)
        reasons = Reasons(plan, program, {base.name: base.contents for base in bases.values()}, self.engine.name)

        def why(stage: str, origin: Origin | None) -> str:
            if self._cache_may_be_stale(plan):
                return f"{self.engine.name}'s cache overlooks changes in mounted files, unlike --engine builtin"
            if sif or options.no_cache:
                return "Apptainer has no cache" if sif else "of --no-cache"
            return "it is not in the cache" if shared else reasons.why(stage, origin)

        steps, log = StepLog(program, progress, why), self._new_log(plan)
        title = f"Building what {plan.variant} shares" if shared else f"Building {plan.variant}"
        for secret in secrets.values():
            if len(line := max(secret.decode(errors="replace").split("\n"), key=len).strip()) >= MIN_PASSWORD:
                hide(line)
        with progress.task(title) as shown, _reporting(plan, log, self.engine):
            job = Job(
                plan,
                inputs,
                program,
                steps=steps,
                task=_TaskWithWarnings(shown, progress),
                progress=progress,
                log=log,
                secrets={HOST_SECRET: self.host.script(has_secrets=bool(secrets), is_clean=is_clean), **secrets},
                agents=agents,
                no_cache=options.no_cache or self._cache_may_be_stale(plan),
                is_clean=is_clean,
                cache_from=[options.cache_reference(repository, plan) for repository in options.cache_from],
                cache_to=options.cache_reference(options.cache_to, plan) if options.cache_to else None,
                access=options.access,
                sif=sif,
            )
            made = self.engine.build(job)
            steps.finish()
        if not shared:
            reasons.save()
        return made

    def _cache_may_be_stale(self, plan: Plan) -> bool:
        mounts = (mount for step in plan.every_step if isinstance(step, Run) for mount in step.mounts)
        return not self.engine.traits.sees_changed_mounts and any(mount.stage for mount in mounts)

    def _new_log(self, plan: Plan) -> Path:
        suffix = f"-{plan.platform.architecture}" if self.options.several_platforms else ""
        log = cache.directory("logs") / f"{plan.name}-{plan.variant}{suffix}.build.log"
        log.unlink(missing_ok=True)
        return log


@dataclass(frozen=True)
class _TaskWithWarnings(Task):
    """Passes a build's output on, and shows step.sh's warnings, which would scroll away with it."""

    task: Task
    progress: Progress

    def output(self, line: str) -> None:
        if line.startswith(STEP_WARNING):
            self.progress.warn("".join(filter(str.isprintable, line.removeprefix(STEP_WARNING))))
        self.task.output(line)


@contextlib.contextmanager
def _reporting(plan: Plan, log: Path, engine: Engine) -> Iterator[None]:
    try:
        yield
    except StepFailed as failure:
        origin, summary = failure.origin, f"the build of {plan.variant} failed"
        if origin:
            inside = f", in {origin.file.rpartition('/')[2]}:{origin.at.line}" if origin.used_at else ""
            summary = f"this step of {plan.variant} failed{inside}"
        advice = advice_on_pins(failure.output, plan) or advice_for(failure.output, engine.name, origin)
        raise Error(
            summary,
            at=origin.own_place if origin else None,
            details=failure.output,
            advice=f"{advice}The whole log is in {log}",
        ) from None
