"""A variant's steps with its blocks inserted, and the build stages that they copy from."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from imgbuild import plan
from imgbuild.errors import Problems, bad_input, suggest
from imgbuild.oci.reference import parse_reference
from imgbuild.recipe import models, values
from imgbuild.recipe.blocks import Block, Blocks, Setting, bind
from imgbuild.recipe.document import Items, Text
from imgbuild.recipe.expressions import Scope
from imgbuild.recipe.files import Folder
from imgbuild.recipe.steps import resolve_step, resolve_take, script

MAX_STEPS = 2000
MAX_NESTING = 50

Settings = defaultdict[str, dict[str, Setting]]
"""By block, then by parameter."""


@dataclass
class Stage:
    steps: list[plan.Step] = field(default_factory=list)
    checks: list[plan.Check] = field(default_factory=list)
    workdir: str = "/"
    used: list[tuple[Block, dict[str, Any]]] = field(default_factory=list)
    """Blocks, with their parameters."""


class Resolver:
    """Replaces `use` steps by what their blocks hold, and collects the blocks' build stages."""

    def __init__(
        self, blocks: Blocks, settings: Settings, stages: Mapping[str, models.Stage], scope: Scope, folder: Folder
    ) -> None:
        self.problems = Problems()
        self._declared, self._scope, self._folder = stages, scope, folder
        self._names: dict[str, str] = {}
        self._entered: list[str] = []
        self.blocks = blocks
        self.settings = settings
        self.used: set[str] = set()
        self.licences: dict[str, plan.Licence] = {}
        self.stages: list[plan.Stage] = []
        self.count = 0

    def add(
        self,
        steps: Iterable[models.Step],
        stage: Stage,
        scope: Scope,
        folder: Folder,
        trail: tuple[Block, ...],
    ) -> None:
        for step in steps:
            self.count += 1
            if self.count > MAX_STEPS:
                if self.count == MAX_STEPS + 1:
                    self.problems.add(
                        bad_input(f"this variant has more steps than the limit of {MAX_STEPS:,}", step.at)
                    )
                return
            with self.problems.noting():
                if scope.holds(step.when):
                    self._add(step, stage, scope, folder, trail)

    def _add(self, step: models.Step, stage: Stage, scope: Scope, folder: Folder, trail: tuple[Block, ...]) -> None:
        origin = plan.Origin(step.at, trail[-1].name if trail else None)
        if step.use is not None:
            block = self.blocks.get(scope.text(step.use), step.use.at, *trail[-1:])
            if block in trail:
                circle = " -> ".join(other.name for other in (*trail[trail.index(block) :], block))
                raise bad_input(f"blocks use each other in a circle: {circle}", step.use.at)
            if len(trail) == MAX_NESTING:
                raise bad_input(f"blocks use each other deeper than the limit of {MAX_NESTING}", step.use.at)
            settings = self.settings[block.name] if block.path == self.blocks.paths[block.name] else {}
            self._use(block, stage, bind(block, step, scope, settings), folder, (*trail, block))
        elif step.copy_ is not None and step.copy_.stage is not None:
            name = self._named_stage(Text(scope.text(step.copy_.stage), step.copy_.stage.at))
            stage.steps.append(resolve_take(step.copy_, name, origin, scope, stage.workdir))
        elif resolved := resolve_step(step, origin, scope, folder, stage.workdir):
            stage.steps.append(resolved)
            if isinstance(resolved, plan.Workdir):
                stage.workdir = resolved.path

    def add_checks(self, checks: Iterable[models.Check], stage: Stage, scope: Scope, block: str | None) -> None:
        for check in checks:
            with self.problems.noting():
                if scope.holds(check.when):
                    if not (text := script(scope, check.run)):
                        raise bad_input("this check runs nothing", check.at)
                    expect = None if check.expect is None else scope.text(check.expect).strip("\n")
                    stage.checks.append(plan.Check(plan.Origin(check.at, block), text, expect))

    def _named_stage(self, name: Text) -> str:
        """One of the recipe's `stages`, which is resolved when something first copies from it."""
        if name not in self._declared:
            raise bad_input(f'there is no stage "{name}"', name.at, suggest(name, self._declared, "Stages"))
        if name not in self._names:
            if name in self._entered:
                circle = " -> ".join([*self._entered[self._entered.index(name) :], name])
                raise bad_input(f"stages copy from each other in a circle: {circle}", name.at)
            if len(self._entered) == MAX_NESTING:
                raise bad_input(f"stages copy from each other deeper than the limit of {MAX_NESTING}", name.at)
            model, stage, base = self._declared[name], Stage(), None
            if model.base is not None:
                parse_reference(base := self._scope.text(model.base), model.base.at)
            self._entered.append(name)
            self.add(model.steps, stage, self._scope, self._folder, ())
            self._entered.pop()
            self._names[name] = self._keep(name, stage, base)
        return self._names[name]

    def _keep(self, stem: str, stage: Stage, base: str | None = None) -> str:
        name = plan.unused_name("build-" + re.sub(r"[^a-z0-9]+", "-", stem.lower()), [s.name for s in self.stages])
        self.stages.append(plan.Stage(name, tuple(stage.steps), base))
        return name

    def _use(self, block: Block, stage: Stage, scope: Scope, folder: Folder, trail: tuple[Block, ...]) -> None:
        once, licence, params = block.model.once, block.model.licence, dict(scope.names["params"])
        if once is not None and values.boolean(scope.text(once), once.at) and (block, params) in stage.used:
            return
        stage.used.append((block, params))
        self.used.add(block.name)
        if licence is not None and not params[plan.ACCEPT_LICENCE]:
            terms = values.one_line(scope.text(licence).strip(), licence.at, "a licence")
            self.licences[block.name] = plan.Licence(plan.Origin(licence.at, block.name), terms)
        beside = block.path.parent.resolve()
        folder = replace(folder, path=beside, context=_context_for(beside, folder))
        first = len(stage.steps)
        self.add(block.model.steps, stage, scope, folder, trail)
        if block.model.outputs:
            # Packages go first, so that a change to the built program does not install them again.
            while first < len(stage.steps) and isinstance(stage.steps[first], plan.Packages):
                first += 1
            stage.steps.insert(first, self._build(block, block.model.outputs, scope, folder, trail))
        self.add_checks(block.model.checks, stage, scope, block.name)

    def _build(
        self, block: Block, outputs: Text | Items, scope: Scope, folder: Folder, trail: tuple[Block, ...]
    ) -> plan.Outputs:
        stage = Stage()
        self.add(block.model.build, stage, scope, folder, trail)
        paths = [values.image_path(path, outputs.at, stage.workdir) for path in values.words(scope, outputs)]
        for path in paths:
            if not re.fullmatch(r"[\w/.+@,=:-]{2,}", path):
                advice = "Name a file or folder, with no spaces, quotes or patterns."
                raise bad_input(f'"{path}" cannot be an output', outputs.at, advice)
        return plan.Outputs(plan.Origin(outputs.at, block.name), self._keep(block.name, stage), tuple(paths))


def _context_for(blocks_folder: Path, folder: Folder) -> Path:
    return folder.context if blocks_folder.is_relative_to(folder.context) else blocks_folder
