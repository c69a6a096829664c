"""Carries out a program's stages: each instruction from the cache, or else anew."""

import contextlib
import hashlib
import json
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import cast

from imgbuild import environment
from imgbuild import plan as p
from imgbuild.convert.codec import CODECS, Codec
from imgbuild.engines.builtin.container import Command, Container
from imgbuild.engines.builtin.copy import ArchiveFiles, ContextFiles, Copying
from imgbuild.engines.builtin.images import Images, StoredImage, StoredLayer
from imgbuild.engines.builtin.mounts import step_mounts
from imgbuild.engines.builtin.packages import package_mounts
from imgbuild.engines.builtin.snapshot import Snapshot
from imgbuild.engines.protocol import Job, Made
from imgbuild.engines.steplog import StepFailed, label
from imgbuild.errors import Error
from imgbuild.oci.files import Files
from imgbuild.oci.image import DEFAULT_PATH, config_from_document, timestamp
from imgbuild.oci.members import Member
from imgbuild.plan.describe import fingerprint
from imgbuild.render.instructions import Copy, Exec, Instruction, Source, Stage, described, stages_read_by
from imgbuild.runtimes.sandbox import Sandbox
from imgbuild.system import cache, limits, local, process, threads

# Increment this when the same step would make a different layer, so that cached steps run again.
REVISION = 2
# A build stage's layers are never converted, so they take the quickest compression.
STAGE_CODEC = CODECS["zstd"]
NEARLY_FULL = 1 << 20


@dataclass
class Build:
    job: Job
    images: Images
    sandbox: Sandbox
    bases: Mapping[str, StoredImage]
    _: KW_ONLY
    secrets: Path  # A directory with a file for each.
    network: bool
    codec: Codec
    children: process.Children = field(default_factory=process.Children)
    finished: dict[str, Future["_StageBuild"]] = field(default_factory=dict)
    lost_owners: list[str] = field(default_factory=list)
    _failures: list[Exception] = field(default_factory=list)

    def run(self) -> tuple[Made, Snapshot]:
        """Return the image and its files. Stages run side by side, and the first failure stops the others."""
        # A stage needs only earlier ones, so a full pool cannot hold up what its threads are waiting for.
        # There are more threads than cores, since stages also wait for the network, and the longest comes last.
        at_once = min(2 * limits.workers(), limits.connections())
        with threads.Pool(at_once if limits.workers() > 1 else 0) as pool:
            try:
                for stage in self.job.program.used_stages():
                    self.finished[stage.name] = last = pool.submit(self._stage, stage)
                for future in self.finished.values():
                    future.exception()
            except BaseException:
                self.children.stop()
                raise
        if self._failures:
            raise self._failures[0]
        return Made(last.result().save(), min(self.lost_owners, default="")), last.result().snapshot

    def _stage(self, stage: Stage) -> "_StageBuild":
        try:
            return _StageBuild(self, stage).run()
        except Exception as error:
            self._failures.append(error)
            self.children.stop()
            raise


class _StageBuild:
    def __init__(self, build: Build, stage: Stage) -> None:
        self._build, self._stage, self._is_image = build, stage, stage is build.job.program.stages[-1]
        self._base = base = build.bases[stage.base or build.job.plan.base]
        program = build.job.program
        self._codec = build.codec if stage in program.lineage(program.stages[-1]) else STAGE_CODEC
        self.snapshot = Snapshot(base.layers, build.images, build.codec, build.job.progress)
        self._env, self._labels = dict(base.config.runtime.env), dict(base.config.runtime.labels)
        self._env.setdefault("PATH", DEFAULT_PATH)
        self._workdir, self._created = "/", base.config.created
        self._history: list[dict[str, str]] = []
        if stage.parent:
            self._continue(build.finished[stage.parent].result())

    def _continue(self, parent: "_StageBuild") -> None:
        self.snapshot.layers = list(parent.snapshot.layers)
        self._env, self._labels, self._history = dict(parent._env), dict(parent._labels), list(parent._history)
        self._workdir, self._created = parent._workdir, parent._created

    def run(self) -> "_StageBuild":
        program, instructions = self._build.job.program, list(self._stage.instructions)
        if self._is_image:
            wrapper = self._base.config.runtime.entrypoint if self._build.job.plan.entrypoint == "bake" else ()
            bake = replace(program.bake, argv=(*program.bake.argv, "--", *wrapper)) if wrapper else program.bake
            instructions += [bake, *program.after_bake]
        for instruction in instructions:
            if self._build.children.stopped:
                raise Error("the build was stopped")
            try:
                self._apply(instruction)
            except Error as error:
                error.at = error.at or (instruction.origin.own_place if instruction.origin else None)
                raise
        self._build.job.steps.finish_stage(self._stage.name)
        return self

    def _apply(self, instruction: Instruction) -> None:
        match instruction:
            case p.Env():
                for variable in instruction.variables:
                    self._env[variable.name] = variable.applied_to(self._env.get(variable.name, ""))
            case p.Labels():
                self._labels |= dict(instruction.labels)
            case p.Workdir():
                self._workdir = instruction.path
            case Copy(source=Source() as source):
                self._copy_from_context(instruction, source)
            case Copy(source=str(pattern), stage=str(name)):
                self._copy_from_stage(instruction, pattern, self._snapshot_of(name))
            case Exec():
                # What a sandbox without owners has made must not pass for the real thing on another machine.
                setting = [self._env, self._workdir, self._build.network, self._build.sandbox.keeps_owners]
                setting += (self._snapshot_of(name).key() for name in stages_read_by(instruction))
                self._cached(instruction, [lambda: setting], lambda: self._execute(instruction))
            case _:
                raise AssertionError(f"the private form of a program has no {instruction}")

    def _snapshot_of(self, stage: str) -> Snapshot:
        return self._build.finished[stage].result().snapshot

    def _cached(
        self, instruction: Copy | Exec, inputs: Iterable[Callable[[], object]], make: Callable[[], str | None]
    ) -> None:
        """Add an instruction's layer. Each of `inputs` describes all else that it depends on; the cheapest is first.

        `make` returns what is to be said of owners that the layer lacks.
        """
        build, count, keys = self._build, len(self.snapshot.layers), []
        for describe in inputs:
            what = [REVISION, str(build.job.plan.platform), self.snapshot.key(), described(instruction), describe()]
            if not build.job.no_cache and (record := self._find(fingerprint(what))):
                created, diff_id, lost = record
                self.snapshot.layers += [StoredLayer(diff_id)] if diff_id else []
                break
            keys.append(fingerprint(what))
        else:
            build.job.steps.running(self._stage.name, instruction.origin)
            lost = make() or ""
            created, diff_id = int(time.time()), "".join(layer.diff_id for layer in self.snapshot.layers[count:])
        for key in keys:
            cache.write_record("steps", key, [created, diff_id, lost])
        if lost and instruction.origin:
            at = instruction.origin.own_place
            build.lost_owners.append(f"{Path(at.file).name}:{at.line} {lost}")
        self._created = created
        if diff_id:
            text = f"COPY {instruction.to}" if isinstance(instruction, Copy) else f"RUN {' '.join(instruction.argv)}"
            self._history.append({"created": timestamp(created), "created_by": text})

    def _find(self, key: str) -> tuple[int, str, str] | None:
        match cache.read_record("steps", key):
            case [int(created), str(diff_id), str(lost)] if not diff_id or self._build.images.has(StoredLayer(diff_id)):
                return created, diff_id, lost
        return None

    def _add_layer(self, members: Iterable[Member]) -> bool:
        def watched() -> Iterator[Member]:
            for member in members:
                if self._build.children.stopped:
                    raise Error("the build was stopped")
                yield member

        if layer := self._build.images.add_layer(watched(), self._codec):
            self.snapshot.layers.append(layer)
        return layer is not None

    def _copy_from_context(self, copy: Copy, source: Source) -> None:
        def make() -> None:
            now = int(time.time())
            with contextlib.ExitStack() as stack:
                files: Files
                if copy.unpack:
                    [(_, archive)] = source.files
                    spool = stack.enter_context((stack.enter_context(local.scratch()) / "contents").open("w+b"))
                    files, path = ArchiveFiles(cast(Path, archive.content), spool), "/"
                else:
                    files = ContextFiles(source, source.digests, now)
                    path = files.top + (next(iter(source.digests)) if copy.each else "")
                self._add_layer(Copying(copy, files, path, self.snapshot.files(), now).members())

        self._cached(copy, [lambda: None], make)

    def _copy_from_stage(self, copy: Copy, pattern: str, stage: Snapshot) -> None:
        def members() -> Iterator[Member]:
            return Copying(copy, stage.files(), pattern, self.snapshot.files(), int(time.time())).members()

        def contents() -> str:
            """A stage that has run again often makes the same files, and then the later steps stay cached."""
            hashed = hashlib.sha256()
            for entry, chunks in members():
                hashed.update(repr(entry._replace(mtime=0)).encode())
                for chunk in chunks:
                    hashed.update(chunk)
            return hashed.hexdigest()

        def make() -> None:
            self._add_layer(members())

        self._cached(copy, [stage.key, contents], make)

    def _execute(self, step: Exec) -> str:
        job, sandbox = self._build.job, self._build.sandbox

        def on_line(line: str) -> None:
            print(f"[{self._stage.name}] {line}", file=log)
            job.task.output(line)

        network = self._build.network and not step.offline
        command = Command(step.argv, self._env, self._workdir, step.user, network, step.may_change_user)
        secrets = [(str(self._build.secrets / name), f"/run/secrets/{name}", False) for name in step.secrets]
        with local.scratch() as scratch, job.log.open("a", 1, "utf-8") as log:
            on_line(label(step.origin))
            with contextlib.ExitStack() as stack:
                mounts = stack.enter_context(package_mounts(scratch)) if step.installs_packages else []
                if step.mounts:
                    given = step_mounts(step.mounts, job, self._snapshot_of, with_owners=sandbox.keeps_owners)
                    mounts += stack.enter_context(given)
                container = Container(sandbox, self.snapshot, command, mounts=secrets + mounts, scratch=scratch)
                result = sandbox.follow(container.request, on_line, self._build.children)
            # Programs have many ways to say this, and some say nothing.
            why = "\n  No space left on device" if shutil.disk_usage(scratch).free < NEARLY_FULL else ""
            has_layer = not result.status and self._add_layer(container.changes())
            lost = container.lost_owners()
            container.finish(new_layer=has_layer)
        if result.status:
            raise StepFailed(step.origin, (result.tail or f"  {result.last_line}") + why)
        return lost

    def save(self) -> str:
        """Store the image, with the config that the Dockerfile's closing instructions would give it."""
        plan, wanted = self._build.job.plan, self._build.job.program.runtime
        document = json.loads(self._base.config.data)
        runtime = replace(self._base.config.runtime, user=wanted.user, workdir=wanted.workdir, labels=self._labels)
        runtime = replace(runtime, env=self._env | {environment.MARKER: "declared"}, cmd=wanted.cmd or runtime.cmd)
        settings = {key: value for key, value in (document.get("config") or {}).items() if value}
        if plan.entrypoint != "keep":
            runtime = replace(runtime, entrypoint=wanted.entrypoint, cmd=wanted.cmd)
            settings = {key: value for key, value in settings.items() if key not in ("Entrypoint", "Cmd")}
            settings["Healthcheck"] = {"Test": ["NONE"]}  # It belongs to the service that the entrypoint started.
        layers = self.snapshot.layers
        config = {
            **self._base.config.platform.document(),
            "created": timestamp(self._created),
            "config": settings | runtime.document(),
            "rootfs": {"type": "layers", "diff_ids": [layer.diff_id for layer in layers]},
            "history": [*json.loads(config_from_document(document).data)["history"], *self._history],
        }
        return self._build.images.save(config_from_document(config), layers)
