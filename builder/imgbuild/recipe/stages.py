"""A variant's steps with its blocks inserted, and the build stages that they copy from."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from imgbuild import plan
from imgbuild.errors import Place, Problems, bad_input, suggest
from imgbuild.oci.reference import parse_reference
from imgbuild.recipe import models, values
from imgbuild.recipe.blocks import Block, Blocks, Setting, bind, bundled_directory
from imgbuild.recipe.document import Items, Text
from imgbuild.recipe.expressions import Scope
from imgbuild.recipe.files import SourceDirectory
from imgbuild.recipe.steps import StepResolver, script

MAX_STEPS = 2000
MAX_NESTING = 50

Settings = defaultdict[str, dict[str, Setting]]  # By block, then by parameter.


@dataclass
class Stage:
    """The image, or a build stage, while steps are added to it."""

    steps: list[plan.Step] = field(default_factory=list)
    checks: list[plan.Check] = field(default_factory=list)
    workdir: str = "/"
    blocks_with_params: list[tuple[Block, dict[str, Any]]] = field(default_factory=list)


@dataclass(frozen=True)
class Frame:
    """Where steps are written: in the recipe, or in one use of a block."""

    scope: Scope
    directory: SourceDirectory
    blocks: tuple[Block, ...] = ()  # The blocks that led here, from the outermost to the one that holds the steps.

    @property
    def block(self) -> Block | None:
        return self.blocks[-1] if self.blocks else None


class Resolver:
    """Replaces `use` steps by their blocks' steps, and collects the build stages."""

    def __init__(
        self, recipe: Path, top: Frame, *, blocks: Blocks, settings: Settings, stages: Mapping[str, models.Stage]
    ) -> None:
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

    def _origin(self, at: Place, block: Block | None, comment: str = "") -> plan.Origin:
        file = f"blocks/{block.path.name}" if block else self._recipe.name
        if self._recipe.parent.name in ("recipes", bundled_directory().name) or (block and block.is_bundled):
            file = f"recipes/{file}"
        return plan.Origin(at, block=block.name if block else None, file=file, comment=comment)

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
            with self.problems.collecting():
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
        origin = self._origin(step.at, frame.block, "\n".join(self._pending_comments))
        self._pending_comments.clear()
        resolver = StepResolver(origin, scope=frame.scope, directory=frame.directory, workdir=stage.workdir)
        resolved: plan.Step | None
        if step.copy_ is not None and (source := step.copy_.stage) is not None:
            resolved = resolver.copy_from_stage(step.copy_, self._named_stage(frame.scope.text(source), source.at))
        else:
            resolved = resolver.resolve(step)
        if resolved:
            stage.steps.append(resolved)
            self._record(resolved, frame.block)
        if isinstance(resolved, plan.Workdir):
            stage.workdir = resolved.path

    def add_checks(self, checks: Iterable[models.Check], stage: Stage, frame: Frame) -> None:
        for check in checks:
            with self.problems.collecting():
                if frame.scope.holds(check.when):
                    if not (text := script(frame.scope, check.run)):
                        raise bad_input("this check runs nothing", check.at)
                    expect = None if check.expect is None else frame.scope.text(check.expect).strip("\n")
                    stage.checks.append(plan.Check(self._origin(check.at, frame.block), text, expect))
                    self._record(stage.checks[-1], frame.block)

    def _named_stage(self, name: str, at: Place) -> str:
        """Resolve one of the recipe's `stages` on its first use. Return its name in the plan."""
        if name not in self._declared:
            raise bad_input(f'there is no stage "{name}"', at, suggest(name, self._declared, "Stages"))
        if name not in self._names_in_plan:
            values.check_nesting("stages copy from each other", self._open_stages, name, at=at, limit=MAX_NESTING)
            model, stage, base = self._declared[name], Stage(), None
            if model.base is not None:
                parse_reference(base := self._top.scope.text(model.base), model.base.at)
            self._open_stages.append(name)
            self._record(f"stage {name} {base}", None)
            self.add_steps(model.steps, stage, self._top)
            self._open_stages.pop()
            self._names_in_plan[name] = self._add_stage(name, stage, base)
        return self._names_in_plan[name]

    def _add_stage(self, stem: str, stage: Stage, base: str | None = None) -> str:
        name = plan.unused_name("build-" + re.sub(r"[^a-z0-9]+", "-", stem.lower()), [s.name for s in self.stages])
        self.stages.append(plan.Stage(name, tuple(stage.steps), base))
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
        if model.licence is not None and not params[plan.ACCEPT_LICENCE]:
            terms = values.one_line(scope.text(model.licence).strip(), model.licence.at, "a licence")
            self.licences[block.name] = plan.Licence(self._origin(model.licence.at, block), terms)
        beside, context = block.path.parent.resolve(), caller.directory.context
        if not beside.is_relative_to(context):
            context = beside
        frame = Frame(
            scope, replace(caller.directory, path=beside, context=context, is_blocks=True), (*caller.blocks, block)
        )
        position = len(stage.steps)
        self.add_steps(model.steps, stage, frame)
        if model.outputs:
            # Packages go first, so that a change to the built program does not install them again.
            while position < len(stage.steps) and isinstance(stage.steps[position], plan.Packages):
                position += 1
            stage.steps.insert(position, self._build(block, model.outputs, frame))
        self.add_checks(model.checks, stage, frame)

    def _build(self, block: Block, outputs: Text | Items, frame: Frame) -> plan.Outputs:
        """Add a block's build stage. Return the step that copies its outputs."""
        stage = Stage()
        self._record(f"build {block}", block)
        self.add_steps(block.model.build, stage, frame)
        paths = [values.image_path(path, outputs.at, stage.workdir) for path in values.words(frame.scope, outputs)]
        for path in paths:
            if not re.fullmatch(r"[\w/.+@,=:-]{2,}", path):
                advice = "Name a file or directory, with no spaces, quotes or patterns."
                raise bad_input(f'"{path}" cannot be an output', outputs.at, advice)
        step = plan.Outputs(self._origin(outputs.at, block), self._add_stage(block.name, stage), tuple(paths))
        self._record(step, block)
        return step
