"""Carries out a program's stages: each instruction from the cache, or else anew."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from imgbuild import environment
from imgbuild import plan as p
from imgbuild.convert.codec import CODECS, Codec
from imgbuild.engines.builtin import reuse
from imgbuild.engines.builtin.container import Command, Container
from imgbuild.engines.builtin.copy import ArchiveFiles, ContextFiles, Copying
from imgbuild.engines.builtin.images import Images, StoredImage, StoredLayer
from imgbuild.engines.builtin.mounts import moved_in, step_mounts
from imgbuild.engines.builtin.packages import package_mounts
from imgbuild.engines.builtin.resume import Earlier, Resumption, only_adds
from imgbuild.engines.builtin.snapshot import Snapshot
from imgbuild.engines.protocol import Job, Made
from imgbuild.engines.steplog import StepFailed, label
from imgbuild.errors import Error
from imgbuild.oci.image import DEFAULT_PATH, config_from_document, timestamp
from imgbuild.oci.members import Member, members_of
from imgbuild.oci.merge import Node
from imgbuild.plan.describe import fingerprint
from imgbuild.render.copies import LARGE_FILE
from imgbuild.render.instructions import Copy, Exec, Instruction, Source, Stage, described, stages_read_by
from imgbuild.runtimes.sandbox import Sandbox
from imgbuild.system import cache, limits, local, process, threads

# Increment this when the same step would make a different layer, so that cached steps run again.
REVISION = 3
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


class _Outcome(NamedTuple):
    lost_owners: str = ""
    is_resumed: bool = False


def _digests(file: Node[Any]) -> list[bytes]:
    return [file.content[0].digest(file.content[1])] if file.content and file.entry.size else []


class _StageBuild:
    def __init__(self, build: Build, stage: Stage) -> None:
        self._build, self._stage, self._is_image = build, stage, stage is build.job.program.stages[-1]
        self._base = base = build.bases[stage.base or build.job.plan.base]
        program = build.job.program
        is_in_image = stage in program.lineage(program.stages[-1])
        self._codec = build.codec if is_in_image else STAGE_CODEC
        self.snapshot = Snapshot(base.layers, build.images, build.codec, build.job.progress)
        self._env, self._labels = dict(base.config.runtime.env), dict(base.config.runtime.labels)
        self._env.setdefault("PATH", DEFAULT_PATH)
        self._workdir, self._created = "/", base.config.created
        self._outputs = [] if is_in_image else program.outputs_of(stage)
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
                self._cached(instruction, [lambda: setting], lambda: self._execute(instruction, setting))
            case _:
                raise AssertionError(f"the private form of a program has no {instruction}")

    def _snapshot_of(self, stage: str) -> Snapshot:
        return self._build.finished[stage].result().snapshot

    def _cached(
        self, instruction: Copy | Exec, inputs: Iterable[Callable[[], object]], make: Callable[[], _Outcome | None]
    ) -> None:
        """Add an instruction's layers. Each of `inputs` describes all else that it depends on, the cheapest first."""
        build, count, keys = self._build, len(self.snapshot.layers), []
        for describe in inputs:
            start = REVISION, str(build.job.plan.platform), self.snapshot.key()
            if record := self._find(key := fingerprint([*start, described(instruction), describe()])):
                created, diff_ids, outcome = record
                self.snapshot.layers += map(StoredLayer, diff_ids)
                break
            keys.append(key)
        else:
            build.job.steps.running(self._stage.name, instruction.origin)
            outcome = make() or _Outcome()
            created, diff_ids = int(time.time()), [layer.diff_id for layer in self.snapshot.layers[count:]]
        for key in keys:
            cache.write_record("steps", key, [created, diff_ids, *outcome])
        if outcome.lost_owners and instruction.origin:
            at = instruction.origin.own_place
            build.lost_owners.append(f"{Path(at.file).name}:{at.line} {outcome.lost_owners}")
        self._created = created
        text = f"COPY {instruction.to}" if isinstance(instruction, Copy) else f"RUN {' '.join(instruction.argv)}"
        self._history += [{"created": timestamp(created), "created_by": text}] * len(diff_ids)

    def _find(self, key: str) -> tuple[int, list[str], _Outcome] | None:
        job = self._build.job
        match None if job.no_cache else cache.read_record("steps", key):
            case [int(created), list(diff_ids), str(lost), bool(resumed)] if not (resumed and job.is_clean):
                if all(self._build.images.has(StoredLayer(diff_id)) for diff_id in diff_ids):
                    return created, diff_ids, _Outcome(lost, resumed)
        return None

    def _add_layer(self, members: Iterable[Member], codec: Codec | None = None) -> bool:
        task = self._build.job.task

        def watched() -> Iterator[Member]:
            for member in members:
                if self._build.children.stopped:
                    raise Error("the build was stopped")
                if member[0].size >= LARGE_FILE:
                    task.output(f"storing /{os.fsdecode(member[0].path)}")
                yield member

        if layer := self._build.images.add_layer(watched(), codec or self._codec):
            self.snapshot.layers.append(layer)
        return layer is not None

    def _add_rest(self, copying: Copying, stored: Collection[str]) -> None:
        rest = reuse.rest(copying.placed, stored, self.snapshot.files()) if stored else copying.placed
        self._add_layer(copying.members(rest))

    def _copy_from_context(self, copy: Copy, source: Source) -> None:
        def unpack() -> None:
            [(_, archive)] = source.files
            with local.scratch() as scratch, (scratch / "contents").open("w+b") as spool:
                files = ArchiveFiles(cast(Path, archive.content), spool)
                self._add_rest(Copying(copy, files, "/", self.snapshot.files(), int(time.time())), ())

        def make() -> None:
            files, stored = ContextFiles(source, source.digests, now := int(time.time())), set[str]()
            path = files.top + (next(iter(source.digests)) if copy.each else "")
            copying = Copying(copy, files, path, self.snapshot.files(), now)
            for identity, placed in reuse.shards(copying.placed):
                if record := self._find(key := fingerprint([REVISION, "shard", identity])):
                    self.snapshot.layers += map(StoredLayer, record[1])
                elif self._add_layer(copying.members(placed)):
                    cache.write_record("steps", key, [now, [self.snapshot.layers[-1].diff_id], *_Outcome()])
                stored.update(name for name, node in placed.items() if node.children is None)
            self._add_rest(copying, stored)

        self._cached(copy, [lambda: None], unpack if copy.unpack else make)

    def _copy_from_stage(self, copy: Copy, pattern: str, stage: Snapshot) -> None:
        @functools.cache
        def copying() -> Copying:
            return Copying(copy, stage.files(), pattern, self.snapshot.files(), int(time.time()))

        def contents() -> str:
            """A stage that has run again often makes the same files, and then the later steps stay cached."""
            hashed = hashlib.sha256()
            for entry, digests in members_of(copying().placed.items(), _digests):
                hashed.update(repr((entry._replace(mtime=0), *digests)).encode())
            return hashed.hexdigest()

        def make() -> None:
            grafts = reuse.grafts(copying().placed, stage, self._codec)
            self.snapshot.layers += grafts
            self._add_rest(copying(), {path for paths in grafts.values() for path in paths})

        self._cached(copy, [stage.key, contents], make)

    def _execute(self, step: Exec, setting: object) -> _Outcome:
        job, resumption = self._build.job, None
        if step.resumable and self._outputs:
            identity = [REVISION, str(job.plan.recipe), job.plan.variant, described(step), setting]
            resumption = Resumption(identity, self.snapshot)
        if resumption and not job.is_clean and (earlier := resumption.earlier(self._build.images)):
            start = self.snapshot.fork()
            self.snapshot.layers += earlier.layers
            with contextlib.suppress(StepFailed):
                return _Outcome(self._run(step, resumption, earlier), is_resumed=True)
            self.snapshot = start
        return _Outcome(self._run(step, resumption, Earlier()))

    def _run(self, step: Exec, resumption: Resumption | None, earlier: Earlier) -> str:
        """Run the step and store its layers. Return the note on owners that they lack, if any."""
        job, sandbox = self._build.job, self._build.sandbox

        def on_line(line: str) -> None:
            print(f"[{self._stage.name}] {line}", file=log)
            job.task.output(line)

        network = self._build.network and not step.offline
        command = Command(step.argv, self._env, self._workdir, step.user, network, step.may_change_user)
        secrets = [(str(self._build.secrets / name), f"/run/secrets/{name}", False) for name in step.secrets]
        # Only a bundled block is known to leave alone the files that it links to.
        linked = [mount for mount in step.mounts if mount.cache and step.origin and step.origin.used_at]
        with local.scratch() as scratch, job.log.open("a", 1, "utf-8") as log:
            on_line(label(step.origin))
            with contextlib.ExitStack() as stack:
                mounts = stack.enter_context(package_mounts(scratch)) if step.installs_packages else []
                mounts += [resumption.mount(earlier, scratch)] if resumption else []
                if others := [mount for mount in step.mounts if mount not in linked]:
                    given = step_mounts(others, job, self._snapshot_of, with_owners=sandbox.keeps_owners)
                    mounts += stack.enter_context(given)
                container = Container(sandbox, self.snapshot, command, mounts=secrets + mounts, scratch=scratch)
                for mount in linked:
                    stack.enter_context(moved_in(mount.cache, container.place(mount.to)))
                result = sandbox.follow(container.request, on_line, self._build.children)
            # Programs have many ways to say this, and some say nothing.
            why = "\n  No space left on device" if shutil.disk_usage(scratch).free < NEARLY_FULL else ""
            if not result.status:
                added = self._store(container, step, only_additions=bool(earlier.layers))
                if resumption:
                    resumption.save([*earlier.layers, *added], scratch)
            lost = container.lost_owners()
            container.finish()
        if result.status:
            raise StepFailed(step.origin, (result.tail or f"  {result.last_line}") + why)
        return lost

    def _store(self, container: Container, step: Exec, *, only_additions: bool) -> list[StoredLayer]:
        """Store the step's changes. What another stage will copy gets a layer that the image can share; return it."""
        (outputs, rest), before, added = container.changes(self._outputs), self.snapshot.files(), []
        self._build.job.task.output("storing what the step has written")
        if only_additions and not outputs and container.has_changed(self._outputs):
            raise StepFailed(step.origin, "")
        if outputs and self._add_layer(outputs, self._build.codec):
            if only_additions and not only_adds(self.snapshot.packed(-1)[0], before):
                raise StepFailed(step.origin, "")
            container.keep(outputs)
            added = self.snapshot.layers[-1:]
        if self._add_layer(rest):
            container.keep(rest)
        return added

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
