"""One variant of a recipe, resolved into a `Plan`."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from imgbuild import plan
from imgbuild.errors import bad_input
from imgbuild.oci.platform import Platform, parse_platform
from imgbuild.oci.reference import COMPONENT, parse_reference
from imgbuild.recipe import models, values
from imgbuild.recipe.blocks import Block, Blocks, Setting, bind
from imgbuild.recipe.document import Items, Node, Text, read_document, shown
from imgbuild.recipe.expressions import TRUTH, Names, Scope, Word
from imgbuild.recipe.files import Folder
from imgbuild.recipe.steps import resolve_step, script
from imgbuild.recipe.variants import Variant, expand

MAX_STEPS = 2000

Settings = defaultdict[str, dict[str, Setting]]
"""By block, then by parameter."""


@dataclass(frozen=True)
class Overrides:
    """What the command line may change about a recipe."""

    vars: Mapping[str, str] = field(default_factory=dict)
    base: str | None = None
    platform: str | None = None
    context: Path | None = None


class Recipe:
    """A recipe file whose shape has been checked. `plan` resolves one of its `variants`."""

    def __init__(self, path: Path) -> None:
        model = models.validate(models.Recipe, read_document(path))
        if not COMPONENT.fullmatch(model.name):
            advice = 'It names the image: use lower-case letters and digits, with ".", "_" or "-" between.'
            raise bad_input(f'"{model.name}" cannot be the name of a recipe', model.name.at, advice)
        self.path = path.absolute()
        self.name = str(model.name)
        self._variants = expand(model)
        self._blocks = Blocks(self.path.parent)

    @property
    def variants(self) -> list[str]:
        return list(self._variants)

    def vars(self, variant: str) -> list[str]:
        """The names that can be overridden in a variant."""
        return list(_declared_vars(self._variants[variant]))

    def plan(self, variant: str, overrides: Overrides | None = None) -> plan.Plan:
        if variant not in self._variants:
            raise bad_input(f'{shown(self.path)} has no variant "{variant}"')
        chosen, overrides = self._variants[variant], overrides or Overrides()
        platform = parse_platform(overrides.platform)
        scope = _scope(self.name, chosen, platform, overrides.vars)
        beside = self.path.parent.resolve()
        folder = Folder(beside, (overrides.context or beside).resolve(), self.name)

        resolver = _Resolver(self._blocks, _settings(chosen, self._blocks, scope, overrides.vars))
        image = _Stage()
        for section in chosen.sections:
            resolver.add(section.steps, image, scope, folder, ())
            image.checks += _checks(section.checks, scope, None)

        def last(key: str) -> Any:
            given = (getattr(section, key) for section in reversed(chosen.sections))
            return next((value for value in given if value is not None), None)

        if not overrides.base and last("base") is None:
            raise bad_input(f'the variant "{variant}" has no "base"', chosen.at, "Try base: debian:trixie-slim")
        base = overrides.base or scope.text(last("base"))
        parse_reference(base, None if overrides.base else last("base").at)
        return plan.Plan(
            name=self.name,
            variant=variant,
            recipe=self.path,
            base=base,
            platform=platform,
            stages=tuple(resolver.stages),
            steps=tuple(image.steps),
            entrypoint=_entrypoint(last("entrypoint"), scope),
            cmd=None if last("cmd") is None else values.command(scope, last("cmd")),
            bake=_bake(last("bake"), scope),
            checks=tuple(image.checks),
            blocks=tuple(sorted(resolver.used)),
            licences=tuple(resolver.licences.values()),
        )


def _settings(variant: Variant, blocks: Blocks, scope: Scope, given: Mapping[str, str]) -> Settings:
    settings: Settings = defaultdict(dict)
    for section in variant.sections:
        for block, nodes in section.params.items():
            settings[blocks.get(block, block.at).name] |= {
                str(name): Setting(scope.value(node), node.at) for name, node in nodes.items()
            }
    for key in given.keys() - _declared_vars(variant).keys():
        name, _, parameter = key.rpartition(".")
        settings[name][parameter] = Setting(given[key])
    return settings


def _declared_vars(variant: Variant) -> dict[str, Node]:
    return {str(name): node for section in variant.sections for name, node in section.vars.items()}


def _scope(name: str, variant: Variant, platform: Platform, settings: Mapping[str, str]) -> Scope:
    declared = _declared_vars(variant)
    trail: list[str] = []

    def compute(key: str) -> Any:
        node = declared[key]
        if key in settings:
            if isinstance(node, Items):
                return values.set_list(settings[key])
            if node in ("true", "false") and settings[key].lower() not in TRUTH:
                raise bad_input(f'--set {key}: "{settings[key]}" is neither true nor false')
            return Word(settings[key])
        if key in trail:
            circle = " -> ".join([*trail[trail.index(key) :], key])
            raise bad_input(f"vars refer to each other in a circle: {circle}", node.at)
        trail.append(key)
        value = scope.value(node)
        trail.pop()
        return value

    scope = Scope(
        {
            "vars": Names("vars", declared, compute),
            "matrix": Names("matrix", variant.matrix, lambda axis: Word(variant.matrix[axis])),
            "name": name,
            "variant": variant.name,
            "arch": platform.architecture,
        }
    )
    return scope


@dataclass
class _Stage:
    steps: list[plan.Step] = field(default_factory=list)
    checks: list[plan.Check] = field(default_factory=list)
    workdir: str = "/"
    used: list[tuple[Block, dict[str, Any]]] = field(default_factory=list)
    """Blocks, with their parameters."""


class _Resolver:
    """Replaces `use` steps by what their blocks hold, and collects the blocks' build stages."""

    def __init__(self, blocks: Blocks, settings: Settings) -> None:
        self.blocks = blocks
        self.settings = settings
        self.used: set[str] = set()
        self.licences: dict[str, plan.Licence] = {}
        self.stages: list[plan.Stage] = []
        self.count = 0

    def add(
        self,
        steps: Iterable[models.Step],
        stage: _Stage,
        scope: Scope,
        folder: Folder,
        trail: tuple[Block, ...],
    ) -> None:
        for step in steps:
            self.count += 1
            if self.count > MAX_STEPS:
                raise bad_input(f"this variant has more steps than the limit of {MAX_STEPS:,}", step.at)
            if not scope.holds(step.when):
                continue
            origin = plan.Origin(step.at, trail[-1].name if trail else None)
            if step.use is not None:
                block = self.blocks.get(scope.text(step.use), step.use.at, *trail[-1:])
                if block in trail:
                    circle = " -> ".join(other.name for other in (*trail[trail.index(block) :], block))
                    raise bad_input(f"blocks use each other in a circle: {circle}", step.use.at)
                settings = self.settings[block.name] if block.path == self.blocks.paths[block.name] else {}
                self._use(block, stage, bind(block, step, scope, settings), folder, (*trail, block))
            elif resolved := resolve_step(step, origin, scope, folder, stage.workdir):
                stage.steps.append(resolved)
                if isinstance(resolved, plan.Workdir):
                    stage.workdir = resolved.path

    def _use(self, block: Block, stage: _Stage, scope: Scope, folder: Folder, trail: tuple[Block, ...]) -> None:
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
        stage.checks += _checks(block.model.checks, scope, block.name)

    def _build(
        self, block: Block, outputs: Text | Items, scope: Scope, folder: Folder, trail: tuple[Block, ...]
    ) -> plan.Outputs:
        stage = _Stage()
        self.add(block.model.build, stage, scope, folder, trail)
        paths = [values.image_path(path, outputs.at, stage.workdir) for path in values.words(scope, outputs)]
        for path in paths:
            if not re.fullmatch(r"[\w/.+@,=:-]{2,}", path):
                advice = "Name a file or folder, with no spaces, quotes or patterns."
                raise bad_input(f'"{path}" cannot be an output', outputs.at, advice)
        name = plan.unused_name(
            "build-" + re.sub(r"[^a-z0-9]+", "-", block.name.lower()), [s.name for s in self.stages]
        )
        self.stages.append(plan.Stage(name, tuple(stage.steps)))
        return plan.Outputs(plan.Origin(outputs.at, block.name), name, tuple(paths))


def _context_for(blocks_folder: Path, folder: Folder) -> Path:
    return folder.context if blocks_folder.is_relative_to(folder.context) else blocks_folder


def _checks(checks: Iterable[models.Check], scope: Scope, block: str | None) -> list[plan.Check]:
    resolved = []
    for check in checks:
        if scope.holds(check.when):
            if not (text := script(scope, check.run)):
                raise bad_input("this check runs nothing", check.at)
            expect = None if check.expect is None else scope.text(check.expect).strip("\n")
            resolved.append(plan.Check(plan.Origin(check.at, block), text, expect))
    return resolved


def _entrypoint(node: Text | Items | None, scope: Scope) -> plan.Entrypoint:
    if node is None:
        return "strip"
    if isinstance(scope.value(node), list):
        return values.command(scope, node) or "strip"
    modes: dict[str, plan.Entrypoint] = {"strip": "strip", "keep": "keep", "bake": "bake"}
    mode = str(scope.value(node))
    if mode not in modes:
        raise bad_input(f'unknown entrypoint "{mode}"', node.at, "Write strip, keep, bake or a list of words.")
    return modes[mode]


def _bake(model: models.Bake | None, scope: Scope) -> plan.Bake:
    if model is None:
        return plan.Bake()
    line = functools.partial(values.one_line, at=model.at, what="a name")
    return plan.Bake(
        enabled=model.enabled is None or values.boolean(scope.text(model.enabled), model.enabled.at),
        files=tuple(map(line, values.words(scope, model.files))),
        exclude=tuple(map(line, values.words(scope, model.exclude))),
    )
