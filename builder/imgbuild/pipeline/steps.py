"""Having an engine run a plan's steps, with the host's settings and the user's secrets, and reporting on them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from imgbuild.engines.auth import registry_auth
from imgbuild.engines.buildah import Buildah
from imgbuild.engines.builtin.engine import Builtin
from imgbuild.engines.builtin.stages import Job
from imgbuild.engines.host import MIN_PASSWORD, HostSettings
from imgbuild.engines.protocol import BuildRequest, DockerfileEngine, Engine, FileEngine
from imgbuild.engines.steplog import StepFailed, StepLog
from imgbuild.engines.trace import Trace
from imgbuild.errors import Error, hide
from imgbuild.oci.reference import parse_reference
from imgbuild.pipeline.advice import advice_for, advice_on_pins
from imgbuild.pipeline.bases import Base
from imgbuild.pipeline.options import BuildOptions
from imgbuild.pipeline.reasons import Reasons
from imgbuild.plan import Origin, Plan, Run
from imgbuild.progress import Progress, Task
from imgbuild.render import context
from imgbuild.render.dockerfile import render_finish
from imgbuild.render.lower import HOST_SECRET, BuildInputs, lower
from imgbuild.system import cache, local

STEP_WARNING = "imgbuild: warning: "
# Now and then a message between Docker and its client is cut short. That is no step's fault, so we try once more.
CUT_SHORT = "failed to solve: rpc error: code = Internal desc = unexpected EOF"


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
    ) -> str:
        """Return the image's ID, or with Apptainer the path `sif`. A `shared` plan is a part of several variants."""
        options, secrets = self.options, self.options.read_secrets()
        stages = tuple(replace(stage, base=stage.base and bases[stage.base].name) for stage in plan.stages)
        plan = replace(plan, base=bases[plan.base].name, stages=stages, pins=(), captured=None)
        is_buildah = isinstance(self.engine, Buildah)
        inputs = replace(
            inputs,
            secrets=tuple(secrets),
            keeps_status=not sif,
            renames_to_ascii_only=is_buildah,
            checks_mount_points=is_buildah,
        )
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
        with (
            self._secret_files(secrets) as directory,
            progress.task(title) as shown,
            _reporting(plan, log, self.engine),
        ):
            task = _Warning(shown, progress)
            if isinstance(self.engine, Builtin):
                job = Job(plan, program, steps, task, progress, secrets=directory, log=log, no_cache=options.no_cache)
                image = self.engine.execute(job)
            else:
                new_trace = functools.partial(Trace, context.render(plan, inputs), task, steps)
                image = self._build_files(plan, new_trace, secrets=directory, log=log, sif=sif)
            steps.finish()
        if not shared:
            reasons.save()
        return image

    def _cache_may_be_stale(self, plan: Plan) -> bool:
        mounts = (mount for step in plan.every_step if isinstance(step, Run) for mount in step.mounts)
        return isinstance(self.engine, Buildah) and any(mount.stage for mount in mounts)

    def _new_log(self, plan: Plan) -> Path:
        suffix = f"-{plan.platform.architecture}" if self.options.several_platforms else ""
        log = cache.directory("logs") / f"{plan.name}-{plan.variant}{suffix}.build.log"
        log.unlink(missing_ok=True)
        return log

    @contextlib.contextmanager
    def _secret_files(self, secrets: Mapping[str, bytes]) -> Iterator[Path]:
        host_script = self.host.script(has_secrets=bool(secrets))
        for secret in secrets.values():
            if len(line := max(secret.decode(errors="replace").split("\n"), key=len).strip()) >= MIN_PASSWORD:
                hide(line)
        # The scratch directory around them is private. Inside a build, any user's step must be able to read them.
        with local.scratch() if isinstance(self.engine, Builtin) else cache.scratch() as scratch:
            (directory := scratch / "secrets").mkdir()
            directory.chmod(0o755)
            for name, content in {HOST_SECRET: host_script, **secrets}.items():
                (directory / name).write_bytes(content)
                (directory / name).chmod(0o444)
            yield directory

    def _build_files(
        self, plan: Plan, new_trace: Callable[[], Trace], *, secrets: Path, log: Path, sif: Path | None
    ) -> str:
        assert isinstance(self.engine, FileEngine)
        options, trace = self.options, new_trace()
        cache_from = [options.cache_reference(repository, plan) for repository in options.cache_from]
        cache_to = options.cache_reference(options.cache_to, plan) if options.cache_to else None
        remote = [*cache_from, cache_to] if cache_to else [*cache_from]
        if sif:  # Apptainer pulls the bases itself.
            remote += map(parse_reference, plan.bases)
        with cache.scratch() as scratch, registry_auth(remote, options.access) as auth:
            request = BuildRequest(
                directory=scratch / "context" / f"{plan.name}-{plan.variant}",
                result=sif or scratch / "id",
                platform=plan.platform,
                log=log,
                secrets=secrets,
                no_cache=options.no_cache or self._cache_may_be_stale(plan),
                cache_from=cache_from,
                cache_to=cache_to,
                auth=auth,
            )
            context.write_files(trace.context.files, request.directory, durable=False)
            built = self.engine.build(request, trace)
            if built.status and built.last_line.endswith(CUT_SHORT):
                built = self.engine.build(request, trace := new_trace())
            if built.status:
                raise StepFailed(trace.failed, trace.tail or built.tail)
            return str(sif) if sif else request.image_id()

    def finish(self, image: str, plan: Plan, *, variables: Mapping[str, str], labels: Mapping[str, str]) -> str:
        """Add the baked variables and the labels to the config, without rebuilding a layer. Return the new ID."""
        if isinstance(self.engine, Builtin):
            return self.engine.finish(image, variables, labels)
        assert isinstance(self.engine, DockerfileEngine)
        with self.engine.as_base(image) as name, cache.scratch() as scratch:
            text, arguments = render_finish(name, variables, labels)
            request = BuildRequest(scratch / "context", scratch / "id", plan.platform, arguments=arguments)
            request.directory.mkdir()
            (request.directory / "Dockerfile").write_text(text, "utf-8")
            self.engine.build(request, lambda line: None).checked("cannot add the baked variables and the labels")
            return request.image_id()


@dataclass(frozen=True)
class _Warning(Task):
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
