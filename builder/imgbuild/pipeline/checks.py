"""A recipe's checks, run in the image that was just built."""

import contextlib
from dataclasses import replace
from pathlib import Path

from imgbuild.engines.protocol import Engine, Store
from imgbuild.errors import Error
from imgbuild.pipeline.options import BuildOptions
from imgbuild.plan import Check, Plan
from imgbuild.plan.describe import fingerprint
from imgbuild.progress import Progress
from imgbuild.system import cache
from imgbuild.system.process import Result

LIMIT_SECONDS = 600
KILLED = 137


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
    config = engine.config(image) if isinstance(engine, Store) else None
    # Labels change with every commit, and no check can see them.
    contents = config and replace(config, runtime=replace(config.runtime, labels={})).contents
    for check in plan.checks:
        title = check.run.splitlines()[0][:60]
        key = fingerprint([contents, engine.description, options.network, command, check.run, check.expect])
        if contents and not options.no_cache and cache.read_record("checks", key):
            progress.note(f"Passed before on the same image: {title}")
            continue
        with progress.task(f"Checking {title}"):
            result = engine.run(image, [*command, check.run])
            if fault := failure_of(check, result):
                advice = "Nothing was tagged or written."
                if config and engine.name == "builtin":
                    advice += " To look into the image, build it with --no-checks."
                elif config:
                    advice += f" {engine.name} has the image as {image[7:19]}."
                summary = f"in {plan.variant}, this check {fault}"
                raise Error(summary, at=check.origin.at, details=result.tail, advice=advice)
        if contents:
            with contextlib.suppress(Error):
                cache.write_record("checks", key, True)
