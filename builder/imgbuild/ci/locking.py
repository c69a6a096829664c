"""`imgbuild lock`: each base's digest as it is now, and the environment that baking finds on it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from imgbuild import cache
from imgbuild.building.build import preview
from imgbuild.building.maker import Maker
from imgbuild.building.options import BuildOptions
from imgbuild.ci.changes import local_base
from imgbuild.describe import describe, fingerprint
from imgbuild.oci.reference import parse_reference
from imgbuild.oci.registry import Repository
from imgbuild.plan import Plan
from imgbuild.progress import Progress
from imgbuild.recipe.lock import Entry, Lock, key_of, lock_path, read_lock, write_lock


def lock(
    plans: Sequence[Plan], known: set[str], options: BuildOptions, capture: bool, progress: Progress
) -> dict[Path, Lock]:
    """Write the files, and return them. The entries of other variants stay, if those are `known`."""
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
    maker = Maker(options, progress) if capture else None
    for plan in pinned:
        entry = Entry(dict(plan.pins))
        if maker:
            with cache.scratch() as scratch:
                _, report = maker.make(plan, scratch / "image.sif", (), progress)
            entry = Entry(entry.bases, fingerprint(describe(plan, portable=True)), report.baked)
        locks[lock_path(plan)].setdefault(key_of(plan), {})[str(plan.platform)] = entry
    names = {plan.name for plan in plans}
    for path, entries in locks.items():
        for key in [key for key in entries if key not in known and key.partition(":")[0] in names]:
            del entries[key]
        write_lock(path, entries)
    return locks
