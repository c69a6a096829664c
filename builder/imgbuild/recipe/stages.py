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
from imgbuild.recipe.steps import resolve_copy_from_stage, resolve_step, script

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
        self,
        recipe: Path,
        blocks: Blocks,
        settings: Settings,
        stages: Mapping[str, models.Stage],
        scope: Scope,
        directory: SourceDirectory,
    ) -> None:
        self.problems = Problems()
        self.used: set[str] = set()
        self.licences: dict[str, plan.Licence] = {}
        self.stages: list[plan.Stage] = []
        self.own_parts: list[plan.Step | plan.Check | str] = []
        self._recipe, self._blocks, self._settings = recipe, blocks, settings
        self._declared, self._scope, self._directory = stages, scope, directory
        self._names: dict[str, str] = {}
        self._entered: list[str] = []
        self._comments: list[str] = []
        self._count = 0

    def _origin(self, at: Place, block: Block | None, comment: str = "") -> plan.Origin:
        in_recipes = self._recipe.parent.name in ("recipes", bundled_directory().name) or (block and block.is_bundled)
        file = f"blocks/{block.path.name}" if block else self._recipe.name
        return plan.Origin(at, block.name if block else None, f"recipes/{file}" if in_recipes else file, comment)

    def _note(self, part: plan.Step | plan.Check | str, block: Block | None) -> None:
        """Record a part for the lock file, unless a bundled block holds it."""
        if not (block and block.is_bundled):
            self.own_parts.append(part)

    def add(
        self,
        steps: Iterable[models.Step],
        stage: Stage,
        scope: Scope,
        directory: SourceDirectory,
        trail: tuple[Block, ...],
    ) -> None:
        for step in steps:
            self._count += 1
            if self._count > MAX_STEPS:
                if self._count == MAX_STEPS + 1:
                    self.problems.add(
                        bad_input(f"this variant has more steps than the limit of {MAX_STEPS:,}", step.at)
                    )
                return
            with self.problems.noting():
                if scope.holds(step.when):
                    self._add(step, stage, scope, directory, trail)

    def _add(
        self, step: models.Step, stage: Stage, scope: Scope, directory: SourceDirectory, trail: tuple[Block, ...]
    ) -> None:
        author = trail[-1] if trail else None
        # The comment above a `use` goes to the first step of that block.
        self._comments += filter(None, [step.at.comment])
        if step.use is not None:
            block = self._blocks.get(scope.text(step.use), step.use.at, author)
            if block in trail:
                circle = " -> ".join(other.name for other in (*trail[trail.index(block) :], block))
                raise bad_input(f"blocks use each other in a circle: {circle}", step.use.at)
            if len(trail) == MAX_NESTING:
                raise bad_input(f"blocks use each other deeper than the limit of {MAX_NESTING}", step.use.at)
            settings = self._settings[block.name] if block.path == self._blocks.paths[block.name] else {}
            inside = bind(block, step, scope, settings)
            if block.is_bundled:
                given = {str(name): inside.names["params"][name] for name in step.arguments}
                self._note(f"use {block.name} {json.dumps(given, sort_keys=True)}", author)
            self._use(block, stage, inside, directory, (*trail, block))
            self._comments.clear()
            return
        origin = self._origin(step.at, author, "\n".join(self._comments))
        self._comments.clear()
        resolved: plan.Step | None
        if step.copy_ is not None and step.copy_.stage is not None:
            name = self._named_stage(Text(scope.text(step.copy_.stage), step.copy_.stage.at))
            resolved = resolve_copy_from_stage(step.copy_, name, origin, scope, stage.workdir)
        else:
            resolved = resolve_step(step, origin, scope, directory, stage.workdir)
        if resolved:
            stage.steps.append(resolved)
            self._note(resolved, author)
        if isinstance(resolved, plan.Workdir):
            stage.workdir = resolved.path

    def add_checks(self, checks: Iterable[models.Check], stage: Stage, scope: Scope, block: Block | None) -> None:
        for check in checks:
            with self.problems.noting():
                if scope.holds(check.when):
                    if not (text := script(scope, check.run)):
                        raise bad_input("this check runs nothing", check.at)
                    expect = None if check.expect is None else scope.text(check.expect).strip("\n")
                    stage.checks.append(plan.Check(self._origin(check.at, block), text, expect))
                    self._note(stage.checks[-1], block)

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
            self._note(f"stage {name} {base}", None)
            self.add(model.steps, stage, self._scope, self._directory, ())
            self._entered.pop()
            self._names[name] = self._keep(name, stage, base)
        return self._names[name]

    def _keep(self, stem: str, stage: Stage, base: str | None = None) -> str:
        name = plan.unused_name("build-" + re.sub(r"[^a-z0-9]+", "-", stem.lower()), [s.name for s in self.stages])
        self.stages.append(plan.Stage(name, tuple(stage.steps), base))
        return name

    def _use(
        self, block: Block, stage: Stage, scope: Scope, directory: SourceDirectory, trail: tuple[Block, ...]
    ) -> None:
        once, licence, params = block.model.once, block.model.licence, dict(scope.names["params"])
        if once is not None and values.boolean(scope.text(once), once.at) and (block, params) in stage.used:
            return
        stage.used.append((block, params))
        self.used.add(block.name)
        if licence is not None and not params[plan.ACCEPT_LICENCE]:
            terms = values.one_line(scope.text(licence).strip(), licence.at, "a licence")
            self.licences[block.name] = plan.Licence(self._origin(licence.at, block), terms)
        beside = block.path.parent.resolve()
        directory = replace(directory, path=beside, context=_context_for(beside, directory))
        first = len(stage.steps)
        self.add(block.model.steps, stage, scope, directory, trail)
        if block.model.outputs:
            # Packages go first, so that a change to the built program does not install them again.
            while first < len(stage.steps) and isinstance(stage.steps[first], plan.Packages):
                first += 1
            stage.steps.insert(first, self._build(block, block.model.outputs, scope, directory, trail))
        self.add_checks(block.model.checks, stage, scope, block)

    def _build(
        self, block: Block, outputs: Text | Items, scope: Scope, directory: SourceDirectory, trail: tuple[Block, ...]
    ) -> plan.Outputs:
        stage = Stage()
        self._note(f"build {block.name}", block)
        self.add(block.model.build, stage, scope, directory, trail)
        paths = [values.image_path(path, outputs.at, stage.workdir) for path in values.words(scope, outputs)]
        for path in paths:
            if not re.fullmatch(r"[\w/.+@,=:-]{2,}", path):
                advice = "Name a file or directory, with no spaces, quotes or patterns."
                raise bad_input(f'"{path}" cannot be an output', outputs.at, advice)
        step = plan.Outputs(self._origin(outputs.at, block), self._keep(block.name, stage), tuple(paths))
        self._note(step, block)
        return step


def _context_for(blocks_directory: Path, directory: SourceDirectory) -> Path:
    return directory.context if blocks_directory.is_relative_to(directory.context) else blocks_directory
