"""Which variants a recipe has, and the sections that make up each."""

import fnmatch
import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any

from imgbuild.errors import Place, bad_input, suggest
from imgbuild.oci.reference import TAG, TAG_RULE
from imgbuild.recipe import models
from imgbuild.recipe.document import Text
from imgbuild.recipe.values import check_nesting

MAX_VARIANTS = 1000


@dataclass(frozen=True)
class Variant:
    name: str
    at: Place
    sections: tuple[models.Section, ...] = ()  # In merge order: a later section overrides or appends to an earlier one.
    matrix: dict[str, str] = field(default_factory=dict)
    extends: Text | None = None
    excluded: bool = False

    def merged(self, key: str) -> dict[str, Any]:
        """The sections' mappings under `key`, as one."""
        return {str(name): value for section in self.sections for name, value in getattr(section, key).items()}

    def last(self, key: str) -> Any:
        """The value from the last section that sets `key`, or None."""
        given = (getattr(section, key) for section in reversed(self.sections))
        return next((value for value in given if value is not None), None)


def expand(recipe: models.Recipe) -> dict[str, Variant]:
    """Return the variants by name, with `matrix`, `exclude` and `extends` applied."""
    found: dict[str, Variant] = {}
    axes: dict[str, str] = {}
    for variant in _expand(recipe):
        name = variant.name or "latest"
        if not TAG.fullmatch(name):
            raise bad_input(f'the variant name "{name}" cannot be a tag', variant.at, TAG_RULE)
        if name in found and not found[name].excluded and not variant.excluded:
            summary = f'two variants are called "{name}"; the other comes from line {found[name].at.line}'
            raise bad_input(summary, variant.at)
        if name not in found or not variant.excluded:
            found[name] = replace(variant, name=name)
        axes |= dict.fromkeys(variant.matrix, "")
    inherited = [_inherit(variant, found) for variant in found.values() if not variant.excluded]
    if not inherited:
        raise bad_input("every variant is excluded", (recipe.exclude or recipe).at)
    # Steps at the top may ask about any axis, also in a variant that is outside the matrix.
    return {variant.name: replace(variant, matrix=axes | variant.matrix) for variant in inherited}


def _expand(section: models.Section) -> list[Variant]:
    extends = section.extends if isinstance(section, models.Variant) else None
    own = Variant("", section.at, (section,), extends=extends)
    found = [_join(own, variant) for variant in _matrix(section)] if section.matrix else []
    for name, variant in section.variants.items():
        found += [_join(own, Variant(name, name.at), inner) for inner in _expand(variant)]
        _limit(len(found), name.at)
    return _exclude(found or [own], section)


def _matrix(section: models.Section) -> list[Variant]:
    axes = []
    for axis, values in section.matrix.items():
        if not values:
            raise bad_input(f'the axis "{axis}" has no values', axis.at)
        starts = [(Variant(name, name.at, matrix={str(axis): str(name)}), value) for name, value in values.items()]
        axes.append([_join(start, inner) for start, value in starts for inner in _expand(value)])
        _limit(math.prod(map(len, axes)), axis.at)
    for first, second in itertools.combinations(axes, 2):
        bases = [[s.base for value in axis for s in value.sections if s.base] for axis in (first, second)]
        if all(bases):
            summary = f'two matrix axes set "base", on lines {bases[0][0].at.line} and {bases[1][0].at.line}'
            raise bad_input(summary, bases[1][0].at, "Set it on one axis, or build its name from vars.")
    return [_join(*combination) for combination in itertools.product(*axes)]


def _join(*parts: Variant) -> Variant:
    return Variant(
        name="-".join(part.name for part in parts if part.name),
        at=next((part.at for part in reversed(parts) if part.name), parts[0].at),
        sections=tuple(section for part in parts for section in part.sections),
        matrix={axis: value for part in parts for axis, value in part.matrix.items()},
        extends=next((part.extends for part in reversed(parts) if part.extends), None),
        excluded=any(part.excluded for part in parts),
    )


def _limit(count: int, at: Place) -> None:
    if count > MAX_VARIANTS:
        raise bad_input(f"this makes more variants than the limit of {MAX_VARIANTS:,}", at)


def _exclude(found: list[Variant], section: models.Section) -> list[Variant]:
    if section.exclude is None:
        return found
    names = [variant.name or "latest" for variant in found]
    excluded: set[str] = set()
    for item in [section.exclude] if isinstance(section.exclude, Text) else section.exclude:
        for pattern in str(item).split():
            if not (matches := fnmatch.filter(names, pattern)):
                raise bad_input(f'"{pattern}" excludes no variant', item.at, suggest(pattern, names))
            excluded.update(matches)
    return [replace(v, excluded=True) if name in excluded else v for name, v in zip(names, found, strict=True)]


def _inherit(variant: Variant, found: dict[str, Variant], chain: tuple[str, ...] = ()) -> Variant:
    if variant.extends is None:
        return variant
    chain = (*chain, variant.name)
    check_nesting("variants extend each other", chain, variant.extends, at=variant.extends.at, limit=None)
    if variant.extends not in found:
        advice = suggest(variant.extends, set(found) - {variant.name})
        raise bad_input(f'there is no variant "{variant.extends}" to extend', variant.extends.at, advice)
    parent = _inherit(found[variant.extends], found, chain)
    inherited = set(map(id, parent.sections))
    own = tuple(section for section in variant.sections if id(section) not in inherited)
    return replace(variant, sections=parent.sections + own, matrix=parent.matrix | variant.matrix)
