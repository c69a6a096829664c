"""A variant's steps with its blocks inserted, and the build stages that they copy from."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from imgbuild import environment, plan
from imgbuild.errors import Error, Place, Problems, bad_input, suggest
from imgbuild.recipe import models, values
from imgbuild.recipe.bases import Bases
from imgbuild.recipe.blocks import Block, Blocks, Setting, bind, bundled_directory
from imgbuild.recipe.document import Text
from imgbuild.recipe.expressions import Scope
from imgbuild.recipe.files import SourceDirectory
from imgbuild.recipe.steps import StepResolver, script

MAX_STEPS = 2000
MAX_NESTING = 50
DESTDIR = "/staged"  # Where a block's `install` steps put what goes into the image.
MOUNTED = "/mounted"
NEEDED = f"{environment.HOME}/build/needed"

Settings = defaultdict[str, dict[str, Setting]]  # By block, then by parameter.


@dataclass
class Stage:
    """The image, or a build stage, while steps are added to it."""

    steps: list[plan.Step] = field(default_factory=list)
    checks: list[plan.Check] = field(default_factory=list)
    workdir: str = "/"
    blocks_with_params: list[tuple[Block, dict[str, Any]]] = field(default_factory=list)
    late: list[plan.Step] = field(default_factory=list)  # These wait until a step could need them.
    around_builds: list["Frame"] = field(default_factory=list)  # Uses of blocks that add to later blocks' build stages.
    continues: bool = False  # It starts from another stage, and not from a base.

    def add_late_steps(self) -> None:
        self.steps += self.late
        self.late = []

    def finish(self) -> tuple[plan.Step, ...]:
        self.add_late_steps()
        return tuple(self.steps)


@dataclass(frozen=True)
class Frame:
    """Where steps are written: in the recipe, or in one use of a block."""

    scope: Scope
    directory: SourceDirectory
    blocks: tuple[Block, ...] = ()  # The blocks that led here, from the outermost to the one that holds the steps.
    used_at: Place | None = None  # In a bundled block: the user's step that led here.

    @property
    def block(self) -> Block | None:
        return self.blocks[-1] if self.blocks else None


class Resolver:
    """Replaces `use` steps by their blocks' steps, and collects the build stages."""

    def __init__(
        self,
        recipe: Path,
        top: Frame,
        *,
        blocks: Blocks,
        bases: Bases,
        settings: Settings,
        stages: Mapping[str, models.Stage],
        groups: Sequence[str] = (),
    ) -> None:
        self.unused_groups = groups  # The first block that has a project takes them.
        self.warnings: list[str] = []
        self._bases = bases
        self._checkpoints: list[str] = []
        self.problems = Problems()
        self.used_blocks: set[str] = set()
        self.licences: dict[str, plan.Licence] = {}
        self.stages: list[plan.Stage] = []
        self.own_parts: list[plan.Step | plan.Check | str] = []
        self._recipe, self._top, self._blocks, self._settings, self._declared = recipe, top, blocks, settings, stages
        self._names_in_plan: dict[str, str] = {}
        self._open_stages: list[str] = []
        self._pending_comments: list[str] = []
        self._step_count = 0

    def _origin(self, at: Place, frame: Frame, comment: str = "") -> plan.Origin:
        block = frame.block
        file = f"blocks/{block.path.name}" if block else self._recipe.name
        if self._recipe.parent.name in ("recipes", bundled_directory().name) or (block and block.is_bundled):
            file = f"recipes/{file}"
        return plan.Origin(at, block=block.name if block else None, file=file, comment=comment, used_at=frame.used_at)

    def _record(self, part: plan.Step | plan.Check | str, block: Block | None) -> None:
        """Keep what the user wrote, for the lock file."""
        if not (block and block.is_bundled):
            self.own_parts.append(part)

    def add_steps(self, steps: Iterable[models.Step], stage: Stage, frame: Frame) -> None:
        for step in steps:
            self._step_count += 1
            if self._step_count == MAX_STEPS + 1:
                self.problems.add(bad_input(f"this variant has more steps than the limit of {MAX_STEPS:,}", step.at))
            if self._step_count > MAX_STEPS:
                return
            with self.problems.collecting(), _pointing_at_the_user(frame):
                if frame.scope.holds(step.when):
                    self._add_step(step, stage, frame)

    def _add_step(self, step: models.Step, stage: Stage, frame: Frame) -> None:
        if step.at.comment:
            self._pending_comments.append(step.at.comment)
        if step.use is not None:
            # The comment above a `use` goes to the first step of that block.
            self._use(step, step.use, stage, frame)
            self._pending_comments.clear()
            return
        origin = self._origin(step.at, frame, "\n".join(self._pending_comments))
        self._pending_comments.clear()
        resolver = StepResolver(origin, scope=frame.scope, directory=frame.directory, workdir=stage.workdir)
        for resolved in self._resolve(step, resolver):
            self._record(resolved, frame.block)
            if isinstance(resolved, plan.Copy) and resolved.late:
                stage.late.append(resolved)
                continue
            if not frame.used_at and not isinstance(resolved, _NEED_NO_FILES):
                stage.add_late_steps()
            stage.steps.append(resolved)
            if isinstance(resolved, plan.Workdir):
                stage.workdir = resolved.path

    def _resolve(self, step: models.Step, resolver: StepResolver) -> Iterator[plan.Step]:
        if step.sources is not None:
            yield from replace(resolver, directory=replace(self._top.directory, skips_products=True)).sources(
                step.sources
            )
        elif step.copy_ is not None and (source := step.copy_.stage) is not None:
            yield resolver.copy_from_stage(step.copy_, self._named_stage(resolver.scope.text(source), source.at))
        elif isinstance(resolved := resolver.resolve(step), plan.Run):
            yield replace(resolved, mounts=tuple(self._mount(mount, resolver) for mount in step.mounts))
        elif resolved:
            yield resolved

    def _mount(self, model: models.Mount, resolver: StepResolver) -> plan.Mount:
        source = None if model.source is None else Text(resolver.scope.text(model.source), model.source.at)
        if model.stage is not None:
            stage = self._named_stage(resolver.scope.text(model.stage), model.stage.at)
            return resolver.mount(model, stage=stage, source=values.image_path(source or "/", model.at, "/"))
        if source is None:
            return resolver.mount(model)
        # A stage of their own gives the project's files the same modes and links on every engine.
        preserve = values.flag(resolver.scope, model.preserve)
        self._record(copy := replace(resolver.selected(source, preserve=preserve), to=MOUNTED), None)
        return resolver.mount(model, stage=self._add_stage("build-mounted", Stage([copy])), source=MOUNTED)

    def add_checks(self, checks: Iterable[models.Check], stage: Stage, frame: Frame) -> None:
        for check in checks:
            with self.problems.collecting():
                if frame.scope.holds(check.when):
                    if not (text := script(frame.scope, check.run)):
                        raise bad_input("this check runs nothing", check.at)
                    expect = None if check.expect is None else frame.scope.text(check.expect).strip("\n")
                    stage.checks.append(plan.Check(self._origin(check.at, frame), text, expect))
                    self._record(stage.checks[-1], frame.block)

    def _named_stage(self, name: str, at: Place) -> str:
        """Resolve one of the recipe's `stages` on its first use. Return its name in the plan."""
        if name not in self._declared:
            raise bad_input(f'there is no stage "{name}"', at, suggest(name, self._declared, "Stages"))
        if name not in self._names_in_plan:
            values.check_nesting("stages copy from each other", self._open_stages, name, at=at, limit=MAX_NESTING)
            model, stage, base, frame = self._declared[name], Stage(), None, self._top
            if model.base is not None:
                base = self._bases.name(frame.scope.text(model.base), model.base.at)
                frame = replace(frame, scope=Scope({**frame.scope.names, "base": self._bases.facts(lambda: str(base))}))
            self._open_stages.append(name)
            self._record(f"stage {name} {base}", None)
            self.add_steps(model.steps, stage, frame)
            self._open_stages.pop()
            self._names_in_plan[name] = self._add_stage(f"build-{name}", stage, base=base)
        return self._names_in_plan[name]

    def _unused_name(self, stem: str) -> str:
        taken = [*(stage.name for stage in self.stages), *self._checkpoints]
        return plan.unused_name(re.sub(r"[^a-z0-9]+", "-", stem.lower()), taken)

    def _add_stage(self, stem: str, stage: Stage, **fields: Any) -> str:
        self.stages.append(plan.Stage(name := self._unused_name(stem), stage.finish(), **fields))
        return name

    def _use(self, step: models.Step, name: Text, stage: Stage, caller: Frame) -> None:
        block = self._blocks.get(caller.scope.text(name), name.at, caller.block)
        values.check_nesting("blocks use each other", caller.blocks, block, at=name.at, limit=MAX_NESTING)
        # Settings are for the recipe's own block, not for a bundled one that it overrides.
        settings = self._settings[block.name] if block.path == self._blocks.paths[block.name] else {}
        scope = bind(block, step, caller=caller.scope, settings=settings)
        model, params = block.model, dict(scope.names["params"])
        if block.is_bundled:
            given = {key: params[key] for key in step.arguments}
            self._record(f"use {block} {json.dumps(given, sort_keys=True)}", caller.block)
        if values.flag(scope, model.once) and (block, params) in stage.blocks_with_params:
            return
        stage.blocks_with_params.append((block, params))
        self.used_blocks.add(block.name)
        if model.reads is not None:
            scope = self._with_wanted(model.reads, step, scope, caller)
        beside, context = block.path.parent.resolve(), caller.directory.context
        if not beside.is_relative_to(context):
            context = beside
        directory = replace(caller.directory, path=beside, context=context, is_blocks=True)
        frame = Frame(
            scope, directory, (*caller.blocks, block), (caller.used_at or step.at) if block.is_bundled else None
        )
        if model.licence is not None and not params[plan.ACCEPT_LICENCE]:
            terms = values.one_line(scope.text(model.licence).strip(), model.licence.at, "a licence")
            self.licences[block.name] = plan.Licence(self._origin(model.licence.at, frame), terms)
        self._insert(block, stage, frame)
        self.add_checks(model.checks, stage, frame)
        if model.before_builds or model.after_builds:
            stage.around_builds.append(frame)

    def _with_wanted(self, kind: Text, step: models.Step, scope: Scope, caller: Frame) -> Scope:
        """Read the project's files that a block's parameters name, and give the result to its expressions."""
        from imgbuild.recipe.projects.wanted import Given, read_wanted

        placed = {str(name): values.placed_words(caller.scope, node) for name, node in step.arguments.items()}
        architecture = self._top.scope.names["arch"]
        given = Given(scope.names["params"], placed, step.at, self._top.directory, architecture)
        wanted = read_wanted(kind, given)
        if self.unused_groups and wanted.takes_groups:  # They are no part of what a lock file describes.
            wanted = replace(read_wanted(kind, replace(given, more_groups=self.unused_groups)), digest=wanted.digest)
            self.unused_groups = ()
        self.warnings += wanted.warnings
        if wanted.digest:
            self._record(f"files {wanted.digest}", caller.block)
        return Scope({**scope.names, "wanted": wanted.values})

    def _insert(self, block: Block, stage: Stage, frame: Frame) -> None:
        """Add a block's steps, with its build stages and the copies from them."""
        model, on_image = block.model, _builds_on_image(block, frame.scope)
        earlier, stage.late = (stage.late, []) if on_image else ([], stage.late)
        position, around = len(stage.steps), list(stage.around_builds)
        self.add_steps(model.steps, stage, frame)
        # Packages go first, so that a change to the built program does not install them again.
        while position < len(stage.steps) and isinstance(stage.steps[position], plan.Packages):
            position += 1
        inserted, parent, build = list(earlier), None, Stage()
        if on_image and (position or earlier or stage.continues):
            self._checkpoints.append(parent := self._unused_name(f"before-{block}"))
            inserted.append(plan.Checkpoint(self._origin(model.at, frame), parent))
            build.continues = True
            for other in around:
                self.add_steps(other.blocks[-1].model.before_builds, build, other)
        if model.build:
            self._record(f"build {block}", block)
            self.add_steps(model.build, build, frame)
        if model.outputs:
            paths = _output_paths(model, frame.scope, build.workdir)
            self._trim(build, around, paths)
            parent = self._add_stage(f"build-{block}", build, parent=parent)
            inserted.append(plan.Outputs(self._origin(model.outputs.at, frame), parent, paths))
            self._record(inserted[-1], block)
            build = Stage(continues=True)
        install = Stage(workdir=build.workdir, continues=True)
        self.add_steps(model.install, install, frame)
        if install.finish():
            self._trim(install, around, [DESTDIR])
            if build.finish():
                parent = self._add_stage(f"build-{block}", build, parent=parent)
            name = self._add_stage(f"install-{block}", install, parent=parent, late=True)
            if model.needs is not None:
                # The list is copied first. It seldom changes, so an edit installs nothing again.
                origin = self._origin(
                    replace(model.needs.at, source="install the libraries that it loads", column=1), frame
                )
                listing, source = (
                    f"{NEEDED}/{name}",
                    values.image_path(frame.scope.text(model.needs), model.needs.at, "/"),
                )
                stage.late += (
                    plan.CopyFromStage(origin, name, source, listing),
                    plan.Packages(origin, (), listed_in=listing),
                )
            at = replace(model.install[0].at, source=f"copy what it has installed in {DESTDIR}", column=1)
            stage.late.append(plan.CopyFromStage(self._origin(at, frame), name, DESTDIR, "/"))
        stage.steps[position:position] = inserted

    def _trim(self, build: Stage, around: Iterable[Frame], outputs: Iterable[str]) -> None:
        for frame in around:
            scope = Scope({**frame.scope.names, "outputs": list(outputs)})
            self.add_steps(frame.blocks[-1].model.after_builds, build, replace(frame, scope=scope))


_NEED_NO_FILES = plan.Packages | plan.Env | plan.Labels | plan.Alias | plan.User | plan.Workdir


def _builds_on_image(block: Block, scope: Scope) -> bool:
    if (node := block.model.build_on) is None:
        return False
    if (text := scope.text(node)) not in ("base", "image"):
        raise bad_input(f'"build_on" is base or image, not "{text}"', node.at)
    return text == "image"


def _output_paths(model: models.Block, scope: Scope, workdir: str) -> tuple[str, ...]:
    assert model.outputs
    paths = tuple(values.image_path(path, model.outputs.at, workdir) for path in values.words(scope, model.outputs))
    for path in paths:
        if not re.fullmatch(r"[\w/.+@,=:-]{2,}", path):
            advice = "Name a file or directory, with no spaces, quotes or patterns."
            raise bad_input(f'"{path}" cannot be an output', model.outputs.at, advice)
    return paths


@contextlib.contextmanager
def _pointing_at_the_user(frame: Frame) -> Iterator[None]:
    """An error in a bundled block comes from its parameters, so it belongs to the step that has given them."""
    try:
        yield
    except Error as error:
        if frame.used_at and error.at and Path(error.at.file).resolve().is_relative_to(bundled_directory().resolve()):
            error.at = frame.used_at
        raise
