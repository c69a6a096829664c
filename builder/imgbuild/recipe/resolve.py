"""One variant of a recipe, resolved into a `Plan`."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from imgbuild import plan
from imgbuild.errors import Problems, bad_input, shown
from imgbuild.oci.platform import Platform, parse_platform
from imgbuild.oci.reference import COMPONENT, parse_reference
from imgbuild.recipe import models, values
from imgbuild.recipe.blocks import Blocks, Setting, bundled_directory
from imgbuild.recipe.document import Items, Node, Text, drop_faulty, read_document
from imgbuild.recipe.expressions import Scope
from imgbuild.recipe.files import SourceDirectory
from imgbuild.recipe.stages import Resolver, Settings, Stage
from imgbuild.recipe.variants import Variant, expand
from imgbuild.recipe.words import TRUTH, Names, Word

MAX_VAR_DEPTH = 40
MAX_LOOKED_AT = 30
NEEDED_BY_OTHERS = re.compile(r'Did you mean "(vars|params|matrix|stages|variants|extends)"')
"""Without such a key, sound lines would seem faulty."""


@dataclass(frozen=True)
class Overrides:
    """What the command line may change about a recipe."""

    vars: Mapping[str, str] = field(default_factory=dict)
    base: str | None = None
    platform: str | None = None
    context: Path | None = None


class Recipe:
    """A recipe file whose shape has been checked. `plan` resolves one of its `variants`."""

    def __init__(self, path: Path | str) -> None:
        self.path = (path := Path(path)).absolute()
        self._blocks = Blocks(self.path.parent)
        document, problems = read_document(path)
        with problems.noting():
            self._load(document, problems)
        if problems.errors:
            self._look_further(document, problems)
            problems.report()

    def _load(self, document: Node, problems: Problems) -> None:
        model = models.validate(models.Recipe, document, problems)
        if not COMPONENT.fullmatch(model.name):
            advice = 'It names the image: use lower-case letters and digits, with ".", "_" or "-" between.'
            problems.add(bad_input(f'"{model.name}" cannot be the name of a recipe', model.name.at, advice))
        self.name = str(model.name)
        self._variants = expand(model)

    def _look_further(self, document: Node, problems: Problems) -> None:
        """Resolve what is left without the faulty parts, so that its faults are reported in the same run."""
        if any(NEEDED_BY_OTHERS.search(error.advice) for error in problems.errors):
            return
        drop_faulty(document, {error.at for error in problems.errors})
        with problems.noting():
            self._load(document, Problems())
            for name, variant in list(self._variants.items())[:MAX_LOOKED_AT]:
                with problems.noting():
                    base = None if any(section.base for section in variant.sections) else "given-later"
                    self.plan(name, Overrides(base=base, context=Path("/")))

    @property
    def variants(self) -> list[str]:
        return list(self._variants)

    def vars(self, variant: str) -> list[str]:
        """The names that can be overridden in a variant."""
        return list(_declared_vars(self._variants[variant]))

    def plan(self, variant: str, overrides: Overrides | None = None) -> plan.Plan:
        """One variant, with every block, variable and condition resolved."""
        if variant not in self._variants:
            raise bad_input(f'{shown(self.path)} has no variant "{variant}"')
        chosen, overrides = self._variants[variant], overrides or Overrides()
        platform = parse_platform(overrides.platform)
        scope = _scope(self.name, chosen, platform, overrides.vars)
        beside = self.path.parent.resolve()
        directory = SourceDirectory(beside, (overrides.context or beside).resolve(), self.name)

        stages = {str(name): stage for section in chosen.sections for name, stage in section.stages.items()}
        settings = _settings(chosen, self._blocks, scope, overrides.vars)
        resolver = Resolver(self.path, self._blocks, settings, stages, scope, directory)
        image = Stage()
        for section in chosen.sections:
            resolver.add(section.steps, image, scope, directory, ())
            resolver.add_checks(section.checks, image, scope, None)

        def last(key: str) -> Any:
            given = (getattr(section, key) for section in reversed(chosen.sections))
            return next((value for value in given if value is not None), None)

        base, entrypoint, cmd, bake = "", _entrypoint(None, scope), None, plan.Bake()
        with resolver.problems.noting():
            if not overrides.base and last("base") is None:
                raise bad_input(f'the variant "{variant}" has no "base"', chosen.at, "Try base: debian:trixie-slim")
            base = overrides.base or scope.text(last("base"))
            parse_reference(base, None if overrides.base else last("base").at)
        with resolver.problems.noting():
            entrypoint = _entrypoint(last("entrypoint"), scope)
        with resolver.problems.noting():
            cmd = None if last("cmd") is None else values.command(scope, last("cmd"))
        with resolver.problems.noting():
            bake = _bake(last("bake"), scope)
        resolver.problems.report()
        # A CI matrix accepts a licence for all of its jobs alike, so that is no change to a variant.
        given = {f"{block}.{name}": found.value for block in resolver.used for name, found in settings[block].items()}
        is_bundled = beside == bundled_directory().resolve()
        given = {
            k: v for k, v in (overrides.vars if is_bundled else given).items() if not k.endswith(plan.ACCEPT_LICENCE)
        }
        keys = [overrides.base, given] if is_bundled else [base, entrypoint, cmd, astuple(bake), given]
        own_parts = (*(() if is_bundled else resolver.own_parts), json.dumps(keys, sort_keys=True))
        return plan.Plan(
            name=self.name,
            variant=variant,
            recipe=self.path,
            base=base,
            platform=platform,
            stages=tuple(resolver.stages),
            steps=tuple(image.steps),
            entrypoint=entrypoint,
            cmd=cmd,
            bake=bake,
            checks=tuple(image.checks),
            blocks=tuple(sorted(resolver.used)),
            licences=tuple(resolver.licences.values()),
            own_parts=own_parts,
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
        if len(trail) == MAX_VAR_DEPTH:
            raise bad_input(f"vars refer to each other deeper than the limit of {MAX_VAR_DEPTH}", node.at)
        trail.append(key)
        try:
            return scope.value(node)
        finally:
            trail.pop()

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
