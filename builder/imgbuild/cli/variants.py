"""The options that select variants, and the plans that they resolve to."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from imgbuild.cli.display import Lines
from imgbuild.cli.options import RecipeFile, items, option
from imgbuild.errors import Error, bad_input

if TYPE_CHECKING:
    from imgbuild.oci.image import Config
    from imgbuild.plan import Plan
    from imgbuild.recipe.bases import Peek


def _complete_variant(incomplete: str) -> list[str]:
    from imgbuild.recipe.choose import find_recipes

    try:
        return [name for recipe in find_recipes(None) for name in recipe.variants if name.startswith(incomplete)]
    except Error:
        return []


@dataclass(frozen=True)
class Variant:
    """The options of a command that takes one variant."""

    recipe: RecipeFile = None
    variant: Annotated[
        list[str] | None, option("variant", "A variant or a glob; may be repeated.", "NAME", _complete_variant)
    ] = None
    settings: Annotated[list[str] | None, option("set", "Override a var, or BLOCK.PARAMETER.", "NAME=VALUE")] = None
    base: Annotated[str | None, option("base", "Another base image, also for build stages.", "REF")] = None
    context: Annotated[Path | None, option("context", "Let copy steps reach all of this directory.", "DIR")] = None
    everything = False  # An option only in Variants.

    def plans(
        self, platform: str | None = None, *, default_all: bool = False, groups: Sequence[str] = ()
    ) -> "list[Plan]":
        """Return a plan for each variant and platform."""
        from imgbuild.recipe.choose import choose, find_recipes
        from imgbuild.recipe.resolve import Overrides

        values = {}
        for setting in self.settings or ():
            name, equals, value = setting.partition("=")
            if not equals or not name:
                raise bad_input(f'--set takes NAME=VALUE, not "{setting}"')
            if value != value.encode(errors="replace").decode():
                raise bad_input(f"--set {name}: the value is not UTF-8 text")
            values[name] = value
        recipes, patterns = find_recipes(self.recipe), items(self.variant)
        if self.everything or (default_all and not self.variant):
            patterns.append("*")
        overrides = (
            Overrides(values, self.base, name, self.context, _peek(name), groups) for name in platforms(platform)
        )
        plans = [plan for override in overrides for plan in choose(recipes, patterns, override)]
        for warning in dict.fromkeys(warning for plan in plans for warning in plan.warnings):
            Lines().warn(warning)
        return plans


def _peek(platform: str) -> "Peek":
    @functools.cache
    def peek(name: str) -> "Config":
        from imgbuild.oci.platform import parse_platform
        from imgbuild.pipeline.bases import peek_at_base
        from imgbuild.pipeline.options import BuildOptions

        return peek_at_base(name, parse_platform(platform), BuildOptions(), anywhere=True)

    return peek


@dataclass(frozen=True)
class Variants(Variant):
    """The options of a command that takes any number of variants."""

    everything: Annotated[bool, option("all", "Every variant.")] = False

    def licensed(self, plans: "list[Plan]", *, may_be_empty: bool = False) -> "list[Plan]":
        """Leave out, with a warning, variants that need a licence accepted and that only a glob or --all selected."""
        named = {name.replace("+", "-") for name in items(self.variant)}
        kept = [plan for plan in plans if not plan.licences or plan.variant in named]
        if not kept and not may_be_empty:
            return plans
        for plan in plans:
            if plan not in kept:
                needed = " ".join(licence.setting for licence in plan.licences)
                Lines().warn(f"leaving out {plan.variant}, which needs {needed}")
        return kept


def platforms(given: str | None) -> list[str]:
    """Return the platforms that --platform names, or else this machine's."""
    from imgbuild.oci.platform import parse_platform

    return list(dict.fromkeys(str(parse_platform(name)) for name in items([given or ""]) or [""]))


def with_lock(plans: "list[Plan]", locked: bool, *, bootstrap: bool = False) -> "list[Plan]":
    """Apply the pins of imgbuild.lock."""
    from imgbuild.recipe.lock import apply_lock

    return apply_lock(plans, locked and not bootstrap, Lines(), bootstrap=bootstrap)
