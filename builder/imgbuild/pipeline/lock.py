"""`imgbuild lock`: the bases, commits and packages as they are now, and the environment that baking finds."""

import functools
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from imgbuild.oci.reference import parse_reference
from imgbuild.pipeline.build import preview
from imgbuild.pipeline.checkouts import with_current_commits
from imgbuild.pipeline.image import ImageBuilder
from imgbuild.pipeline.matrix import local_base
from imgbuild.pipeline.options import BuildOptions
from imgbuild.pipeline.recording import Recording
from imgbuild.plan import Git, Plan, Run
from imgbuild.plan.verbs import with_verbs
from imgbuild.progress import Progress
from imgbuild.recipe.lock import Entry, Lock, captured_entry, changing_lock, key_of, lock_path, read_lock
from imgbuild.recipe.pins import git_key, keys_of
from imgbuild.registry.repository import Repository
from imgbuild.system import cache


def lock(
    plans: Sequence[Plan], options: BuildOptions, progress: Progress, *, known: set[str], capture: bool
) -> dict[Path, Lock]:
    """Write the lock files and return them. Entries of variants that are no longer `known` are dropped.

    With `capture`, each plan is built, to record its packages and the environment that baking finds.
    """
    locks = {path: read_lock(path) for path in map(lock_path, plans)}
    options = replace(options.for_plans(plans), locked=True)
    if capture:
        preview(plans, options)

    @functools.cache
    def digest(base: str) -> str:
        return Repository(parse_reference(base), options.access, progress).digest()

    def pin(plan: Plan, base: str) -> str:
        return local_base(plan, base, options).contents if parse_reference(base).local else digest(base)

    pinned = [replace(plan, pins=tuple((base, pin(plan, base)) for base in plan.bases)) for plan in plans]
    made: dict[Plan, Entry] = {}
    for plan in pinned:
        current = with_current_commits(plan, progress, offline=False)
        entry = _captured(plan, current, options, progress) if capture else Entry(dict(plan.pins))
        commits = {git_key(step): step.commit for step in current.every_step if isinstance(step, Git)}
        made[plan] = replace(entry, commits=commits, fabrics=True)
    names = {plan.name for plan in plans}
    for path in locks:
        with changing_lock(path) as entries:  # Another `lock` may have written it during the builds.
            for plan in (plan for plan in made if lock_path(plan) == path):
                platforms, entry = entries.setdefault(key_of(plan), {}), made[plan]
                old = platforms.get(str(plan.platform))
                is_same = old and (old.packages, old.others) == (entry.packages, entry.others)
                platforms[str(plan.platform)] = replace(entry, time=old.time) if old and is_same else entry
            for key in [key for key in entries if key not in known and key.partition(":")[0] in names]:
                del entries[key]
        locks[path] = entries
    return locks


def _captured(plan: Plan, at_commits: Plan, options: BuildOptions, progress: Progress) -> Entry:
    # A cached step would have the packages of the day on which it ran.
    installs = bool(keys_of(with_verbs(plan))) or any(isinstance(step, Run) for step in plan.every_step)
    options = replace(options, no_cache=installs, allow_files=[Path("/")])  # This image gets no name, and goes nowhere.
    builder, recording = ImageBuilder(options, progress), Recording(at_commits)
    with cache.scratch() as scratch:
        image, report = builder.build(recording.plan, progress, sif=scratch / "image.sif")
        packages, others = recording.read(builder.engine, image, progress)
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    return replace(captured_entry(plan, report.baked), packages=packages, others=others, time=now)
