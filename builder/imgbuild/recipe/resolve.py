"""One variant of a recipe, resolved into a `Plan`."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

from imgbuild import plan
from imgbuild.errors import Problems, bad_input, shown
from imgbuild.oci.platform import parse_platform
from imgbuild.oci.reference import COMPONENT
from imgbuild.recipe import models, values
from imgbuild.recipe.bases import Bases, Peek
from imgbuild.recipe.blocks import Blocks, Setting, bundled_directory
from imgbuild.recipe.document import Items, Node, Text, drop_faulty, read_document
from imgbuild.recipe.expressions import Scope
from imgbuild.recipe.files import SourceDirectory
from imgbuild.recipe.stages import Frame, Resolver, Settings, Stage
from imgbuild.recipe.variants import Variant, expand
from imgbuild.recipe.words import BOOLEANS, Names, Word

MAX_VAR_DEPTH = 40
MAX_VARIANTS_CHECKED = 30
# With one of these keys misspelt, the correct lines that refer to it would be reported too.
MISSPELT_DEFINITIONS = re.compile(r'Did you mean "(vars|params|matrix|stages|variants|extends)"')


@dataclass(frozen=True)
class Overrides:
    """What the command line may change about a recipe."""

    vars: Mapping[str, str] = field(default_factory=dict)
    base: str | None = None
    platform: str | None = None
    context: Path | None = None
    peek: Peek | None = None
    """Returns a base's config, for expressions that read `base`."""
    groups: Sequence[str] = ()
    """Dependency groups of the project, beyond those that the recipe names."""
    fabrics: bool = True
    """Whether the image gets the libraries for a cluster's network without asking for them."""


class Recipe:
    """A recipe file whose shape has been checked. `plan` resolves one of its `variants`."""

    def __init__(self, path: Path | str, *, generated: Sequence[Text] = ()) -> None:
        self.path = (path := Path(path)).absolute()
        self.blocks = Blocks(self.path.parent)
        document, problems = read_document(path, generated)
        with problems.collecting():
            self._load(document, problems)
        if problems.errors:
            self._find_more_errors(document, problems)
            problems.report()

    def _load(self, document: Node, problems: Problems) -> None:
        model = models.validate(models.Recipe, document, problems)
        if not COMPONENT.fullmatch(model.name):
            advice = 'It names the image: use lower-case letters and digits, with ".", "_" or "-" between.'
            problems.add(bad_input(f'"{model.name}" cannot be the name of a recipe', model.name.at, advice))
        self.name = str(model.name)
        self._sites = model.sites
        self._variants = expand(model)

    def _find_more_errors(self, document: Node, problems: Problems) -> None:
        """Drop the faulty parts and resolve the rest, so that one run reports its errors too."""
        if any(MISSPELT_DEFINITIONS.search(error.advice) for error in problems.errors):
            return
        drop_faulty(document, {error.at for error in problems.errors})
        with problems.collecting():
            self._load(document, Problems())
            for name, variant in list(self._variants.items())[:MAX_VARIANTS_CHECKED]:
                with problems.collecting():
                    base = None if any(section.base for section in variant.sections) else "given-later"
                    self.plan(name, Overrides(base=base, context=Path("/")))

    @property
    def variants(self) -> list[str]:
        return list(self._variants)

    @property
    def sites(self) -> dict[str, models.Site]:
        """The settings of clusters, by name."""
        return {str(name): site for name, site in self._sites.items()}

    def vars(self, variant: str) -> list[str]:
        """The names that can be overridden in a variant."""
        return list(self._variants[variant].merged("vars"))

    def plan(self, variant: str, overrides: Overrides | None = None) -> plan.Plan:
        """One variant, with every block, variable and condition resolved."""
        if variant not in self._variants:
            raise bad_input(f'{shown(self.path)} has no variant "{variant}"')
        chosen, overrides = self._variants[variant], overrides or Overrides()
        platform = parse_platform(overrides.platform)
        beside = self.path.parent.resolve()
        bases = Bases(beside, overrides.peek)

        def base_name() -> str:
            if overrides.base:
                return bases.name(overrides.base, None)
            if (node := chosen.last("base")) is None:
                raise bad_input(f'the variant "{variant}" has no "base"', chosen.at, "Try base: debian:trixie-slim")
            return bases.name(without_base.text(node), node.at)

        names = {"name": self.name, "arch": platform.architecture, "fabrics": overrides.fabrics}
        without_base = _scope(names, chosen, overridden=overrides.vars)
        scope = _scope(names | {"base": bases.facts(base_name)}, chosen, overridden=overrides.vars)
        top = Frame(scope, SourceDirectory(beside, (overrides.context or beside).resolve(), self.name))
        settings = _settings(chosen, self.blocks, scope, overridden=overrides.vars)
        stages = chosen.merged("stages")
        resolver = Resolver(
            self.path, top, blocks=self.blocks, bases=bases, settings=settings, stages=stages, groups=overrides.groups
        )
        image = Stage()
        for section in chosen.sections:
            resolver.add_steps(section.steps, image, top)
            resolver.add_checks(section.checks, image, top)
        with resolver.problems.collecting():
            base = base_name()
        with resolver.problems.collecting():
            entrypoint = _entrypoint(chosen.last("entrypoint"), scope)
        with resolver.problems.collecting():
            cmd = None if (node := chosen.last("cmd")) is None else values.command(scope, node)
        with resolver.problems.collecting():
            bake = _bake(chosen.last("bake"), scope)
        with resolver.problems.collecting():
            verbs = values.flag(scope, chosen.last("verbs"), default=overrides.fabrics)
        if (onbuild := chosen.last("onbuild")) is not None and scope.text(onbuild) != "skip":
            resolver.problems.add(bad_input('"onbuild" can only be skip', onbuild.at))
        resolver.problems.report()
        if resolver.unused_groups:
            raise bad_input("--group is for a project, and no python or conda block of this variant has one")
        used = sorted(resolver.used_blocks)
        has_mpi_block = any(block.name == "mpi" and block.is_bundled for block, _ in image.blocks_with_params)
        own_keys: list[object]
        if beside == bundled_directory().resolve():
            # Of a bundled recipe, only the command line is the user's own.
            own_steps, own_keys = [], [overrides.base, _without_licences(overrides.vars)]
        else:
            params = {f"{block}.{name}": given.value for block in used for name, given in settings[block].items()}
            own_steps, own_keys = resolver.own_parts, [base, entrypoint, cmd, astuple(bake), _without_licences(params)]
        own_keys += [] if chosen.last("verbs") is None else [verbs]
        return plan.Plan(
            name=self.name,
            variant=variant,
            recipe=self.path,
            base=base,
            platform=platform,
            stages=tuple(resolver.stages),
            steps=image.finish(),
            entrypoint=entrypoint,
            cmd=cmd,
            bake=bake,
            checks=tuple(image.checks),
            blocks=tuple(used),
            licences=tuple(resolver.licences.values()),
            own_parts=(*own_steps, json.dumps(own_keys, sort_keys=True)),
            warnings=tuple(dict.fromkeys([*bases.warnings, *resolver.warnings])),
            base_files=tuple(bases.files.items()),
            base_facts=tuple((*key, value) for key, value in bases.facts_read.items()),
            has_sites=bool(self._sites),
            says_entrypoint=chosen.last("entrypoint") is not None,
            groups=tuple(overrides.groups),
            skips_triggers=onbuild is not None,
            verbs=verbs and not has_mpi_block,  # That block installs them.
            without_fabrics=lambda: self.plan(variant, replace(overrides, fabrics=False)),
        )


def _without_licences(settings: Mapping[str, Any]) -> dict[str, Any]:
    # A CI matrix accepts a licence for all of its jobs alike, so that is no change to a variant.
    return {name: value for name, value in settings.items() if not name.endswith(plan.ACCEPT_LICENCE)}


def _settings(variant: Variant, blocks: Blocks, scope: Scope, *, overridden: Mapping[str, str]) -> Settings:
    settings: Settings = defaultdict(dict)
    for section in variant.sections:
        for block, nodes in section.params.items():
            of_block = settings[blocks.get(block, block.at).name]
            of_block |= {str(name): Setting(scope.value(node), node.at) for name, node in nodes.items()}
    for key in overridden.keys() - variant.merged("vars").keys():
        name, _, parameter = key.rpartition(".")
        settings[name][parameter] = Setting(overridden[key])
    return settings


def _scope(names: Mapping[str, Any], variant: Variant, *, overridden: Mapping[str, str]) -> Scope:
    declared = variant.merged("vars")
    chain: list[str] = []

    def compute(key: str) -> Any:
        node = declared[key]
        if (given := overridden.get(key)) is not None:
            if node in ("true", "false") and given.lower() not in BOOLEANS:
                raise bad_input(f'--set {key}: "{given}" is neither true nor false')
            return values.split_option(given) if isinstance(node, Items) else Word(given)
        values.check_nesting("vars refer to each other", chain, key, at=node.at, limit=MAX_VAR_DEPTH)
        chain.append(key)
        try:
            return scope.value(node)
        finally:
            chain.pop()

    variables = Names("vars", declared, compute)
    matrix = Names("matrix", variant.matrix, lambda axis: Word(variant.matrix[axis]))
    scope = Scope({"vars": variables, "matrix": matrix, "variant": variant.name, **names})
    return scope


def _entrypoint(node: Text | Items | None, scope: Scope) -> plan.Entrypoint:
    if node is None:
        return "strip"
    if isinstance(value := scope.value(node), list):
        return values.command(scope, node) or "strip"
    for mode in ("strip", "keep", "bake"):
        if str(value) == mode:
            return mode
    raise bad_input(f'unknown entrypoint "{value}"', node.at, "Write strip, keep, bake or a list of words.")


def _bake(model: models.Bake | None, scope: Scope) -> plan.Bake:
    if model is None:
        return plan.Bake()

    def names(node: Text | Items | None) -> tuple[str, ...]:
        return tuple(values.one_line(word, model.at, "a name") for word in values.words(scope, node))

    return plan.Bake(values.flag(scope, model.enabled, default=True), names(model.files), names(model.exclude))
