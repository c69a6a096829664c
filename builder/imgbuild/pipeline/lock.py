"""`imgbuild lock`: each base's digest as it is now, and the environment that baking finds on it."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from imgbuild.oci.reference import parse_reference
from imgbuild.pipeline.build import preview
from imgbuild.pipeline.image import ImageBuilder
from imgbuild.pipeline.matrix import local_base
from imgbuild.pipeline.options import BuildOptions
from imgbuild.plan import Plan
from imgbuild.progress import Progress
from imgbuild.recipe.lock import Entry, Lock, captured_entry, key_of, lock_path, read_lock, write_lock
from imgbuild.registry.repository import Repository
from imgbuild.system import cache


def lock(
    plans: Sequence[Plan], options: BuildOptions, progress: Progress, *, known: set[str], capture: bool
) -> dict[Path, Lock]:
    """Write the lock files and return them. Entries of variants that are no longer `known` are dropped.

    With `capture`, each plan is built, to record the environment that baking finds.
    """
    locks = {path: read_lock(path) for path in map(lock_path, plans)}
    options = replace(options.for_plans(plans), locked=True)
    if capture:
        preview(plans, options)

    @functools.cache
    def pin(base: str) -> str:
        if (reference := parse_reference(base)).local:
            return local_base(base, options).contents
        return Repository(reference, options.access, progress).digest()

    pinned = [replace(plan, pins=tuple((base, pin(base)) for base in plan.bases)) for plan in plans]
    builder = ImageBuilder(options, progress) if capture else None
    for plan in pinned:
        entry = Entry(dict(plan.pins))
        if builder:
            with cache.scratch() as scratch:
                _, report = builder.build(plan, progress, sif=scratch / "image.sif")
            entry = captured_entry(plan, report.baked)
        locks[lock_path(plan)].setdefault(key_of(plan), {})[str(plan.platform)] = entry
    names = {plan.name for plan in plans}
    for path, entries in locks.items():
        for key in [key for key in entries if key not in known and key.partition(":")[0] in names]:
            del entries[key]
        write_lock(path, entries)
    return locks
