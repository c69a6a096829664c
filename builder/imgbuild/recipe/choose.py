"""Finds a command's recipes, and selects their variants."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path

from imgbuild.errors import Problems, bad_input, shown, suggest
from imgbuild.plan import ACCEPT_LICENCE, Plan
from imgbuild.recipe.blocks import bundled_directory, yaml_files
from imgbuild.recipe.resolve import Overrides, Recipe


def find_recipes(path: Path | None) -> list[Recipe]:
    """The given recipe, else ./imgbuild.yaml, else ./recipes/*.yaml, else the bundled ones."""
    return [Recipe(found) for found in own_recipes(path) or yaml_files(bundled_directory())]


def own_recipes(path: Path | None) -> list[Path]:
    """The files of those recipes, unless they are the bundled ones."""
    if path is not None:
        return [path / "imgbuild.yaml" if path.is_dir() else path]
    here = [name for name in (Path("imgbuild.yaml"), Path("imgbuild.yml")) if name.exists()]
    return here[:1] or yaml_files(Path("recipes"))


def choose(recipes: Sequence[Recipe], patterns: Sequence[str], overrides: Overrides) -> list[Plan]:
    """Plans for the variants that match any pattern. With no pattern there must be only one variant."""
    offered = [(recipe, variant) for recipe in recipes for variant in recipe.variants]
    names = [variant for _, variant in offered]
    if not patterns and len(offered) > 1:
        raise bad_input("choose a variant with --variant, or all with --all", advice=suggest("", names, "Variants"))
    chosen: dict[str, Recipe] = {}
    for pattern in patterns or ["*"]:
        # A tag cannot hold "+", but people write mpich+hpcx.
        matches = [pair for pair in offered if fnmatch.fnmatchcase(pair[1], pattern.replace("+", "-"))]
        if not matches:
            raise bad_input(f'unknown variant "{pattern}"', advice=suggest(pattern, names, "Variants"))
        for recipe, variant in matches:
            if (other := chosen.setdefault(variant, recipe)) is not recipe:
                summary = f'both {shown(other.path)} and {shown(recipe.path)} have a variant "{variant}"'
                raise bad_input(summary, advice="Choose one with --recipe.")
    declared = {name for variant, recipe in chosen.items() for name in recipe.vars(variant)}
    undeclared = [name for name in overrides.vars if name not in declared]
    for name in undeclared:
        if "." not in name:
            advice = suggest(name, declared, "Its vars") or 'Declare it under "vars".'
            raise bad_input(f'--set {name}: the recipe has no var "{name}"', advice=advice)
    plans, problems = [], Problems()
    for variant, recipe in chosen.items():
        with problems.collecting():
            plans.append(recipe.plan(variant, overrides))
    problems.report()
    used = {block for plan in plans for block in plan.blocks}
    for name in undeclared:
        block, _, parameter = name.rpartition(".")
        # A CI matrix accepts a licence for all of its jobs alike.
        if block not in used and not (parameter == ACCEPT_LICENCE and block in recipes[0].blocks.paths):
            summary = f'--set {name}: that is no var, and no block "{block}" is in use'
            raise bad_input(summary, advice=suggest(block, used, "In use"))
    return plans
