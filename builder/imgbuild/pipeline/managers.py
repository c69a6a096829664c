"""Whether a plan's `packages` steps have names for its bases' package managers, before any step runs."""

from collections.abc import Mapping

from imgbuild.engines.protocol import Engine
from imgbuild.errors import bad_input
from imgbuild.pipeline.bases import Base
from imgbuild.plan import Packages, Plan
from imgbuild.system import cache

FAMILIES = {"apt-get": "apt", "dnf": "dnf", "microdnf": "dnf", "yum": "dnf", "apk": "apk", "zypper": "zypper"}


def check_managers(engine: Engine, plan: Plan, bases: Mapping[str, Base]) -> None:
    stages = [
        (plan.base, plan.steps),
        *((stage.base or plan.base, stage.steps) for stage in plan.stages if not stage.parent),
    ]
    for name, steps in stages:
        for step in steps:
            if not isinstance(step, Packages) or all(map(step.fits, FAMILIES.values())):
                continue
            if (family := _family(engine, bases[name])) and not step.fits(family):
                what = f"the block {step.origin.block}" if step.origin.used_at else "this step"
                known = " or ".join(manager for manager, _ in step.names)
                raise bad_input(f"{what} needs a base with {known}, and {name} has {family}", step.origin.own_place)


def _family(engine: Engine, base: Base) -> str:
    """Return the family of the base's package manager: "" if it has none, or if the engine keeps no images."""
    if base.config is None:
        return ""
    if isinstance(known := cache.read_record("checks", key := f"package manager {base.contents}"), str):
        return known
    script = 'PATH=/usr/sbin:/usr/bin:/sbin:/bin:$PATH; for name; do command -v "$name" && break; done; :'
    result = engine.run(base.name, ["/bin/sh", "-c", script, "sh", *FAMILIES])
    family = FAMILIES.get(result.text.rpartition("/")[2], "")
    if not result.status:
        cache.write_record("checks", key, family)
    return family
