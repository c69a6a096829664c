"""The committed folder of generated files, with one build context for each variant."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from imgbuild.plan import Plan
from imgbuild.render import context

Changes = dict[Path, dict[str, str]]


def generate_folders(plans: Sequence[Plan], output: Path) -> Changes:
    for plan in plans:
        context.check_replaceable(output / plan.variant)
    return {output / plan.variant: context.generate(plan, output / plan.variant) for plan in plans}


def check_folders(plans: Sequence[Plan], output: Path, complete: bool) -> Changes:
    """The drift of each folder. If the plans are `complete`, a folder of their recipes with no plan is drift too."""
    changes = {output / p.variant: context.drift(context.render(p), output / p.variant) for p in plans}
    for folder in sorted(output.glob("*")) if complete else ():
        if folder not in changes and any(context.is_generated(folder, plan.name) for plan in plans):
            changes[folder] = {"": "the recipe has no such variant any more; remove the folder"}
    return changes
