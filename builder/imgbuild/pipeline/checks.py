"""A recipe's checks, run in the image that was just built."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from imgbuild.engines.protocol import Engine
from imgbuild.errors import Error
from imgbuild.pipeline.options import BuildOptions
from imgbuild.plan import Check, Plan
from imgbuild.plan.describe import fingerprint
from imgbuild.progress import Progress
from imgbuild.system import cache, limits, process, threads
from imgbuild.system.process import Result

LIMIT_SECONDS = 600
KILLED = 137
MAX_AT_ONCE = 4


def failure_of(check: Check, result: Result) -> str | None:
    """Say how a check failed, or return None if it passed."""
    if result.status == KILLED:
        return f"was killed; the limit is {LIMIT_SECONDS} seconds"
    if result.status:
        return f"failed with exit status {result.status}"
    if check.expect is not None and check.expect not in result.output:
        return f'did not print "{check.expect}"'
    return None


def run_checks(engine: Engine, image: str, plan: Plan, options: BuildOptions, progress: Progress) -> None:
    if options.no_checks or not plan.checks:
        if plan.checks:
            progress.note("Skipped the checks, for --no-checks")
        return
    script = Path(__file__).with_name("check.sh").read_text()
    # The workdir is entered explicitly, because Apptainer would start in the caller's directory.
    command = ["/bin/sh", "-c", script, "check", plan.workdir or ".", str(LIMIT_SECONDS)]
    config = engine.store.config(image) if engine.store else None
    # Labels change with every commit, and no check can see them.
    contents = config and replace(config, runtime=replace(config.runtime, labels={})).contents
    keys = {
        check: fingerprint([contents, engine.description, options.network, command, check.run, check.expect])
        for check in plan.checks
    }
    for check, key in list(keys.items()):
        if contents and not options.no_cache and cache.read_record("checks", key):
            progress.note(f"Passed before on the same image: {_title(check)}")
            del keys[check]

    def attempt(check: Check) -> Result:
        with progress.task(f"Checking {_title(check)}"):
            return engine.run(image, [*command, check.run])

    together = engine.traits.shares_files and min(len(keys), limits.workers()) > 1
    results = _side_by_side(attempt, list(keys)) if together else {}
    for check, key in keys.items():
        result = results.get(check)
        # Checks can be in each other's way, as when two want one port. So one that has failed gets a run of its own.
        if result is None or (failure_of(check, result) and result.status != KILLED):
            result = attempt(check)
        if fault := failure_of(check, result):
            advice = "Nothing was tagged or written."
            if engine.traits.is_in_process:
                advice += " To look into the image, build it with --no-checks."
            elif config:
                advice += f" {engine.name} has the image as {image[7:19]}."
            summary = f"in {plan.variant}, this check {fault}"
            raise Error(summary, at=check.origin.own_place, details=result.tail, advice=advice)
        if contents:
            with contextlib.suppress(Error):
                cache.write_record("checks", key, True)


def _title(check: Check) -> str:
    return check.run.splitlines()[0][:60]


def _side_by_side(attempt: Callable[[Check], Result], checks: Sequence[Check]) -> dict[Check, Result]:
    with process.stopped_on_error(threads.pool(MAX_AT_ONCE), KeyboardInterrupt) as pool:
        return dict(zip(checks, pool.map(attempt, checks), strict=True))
