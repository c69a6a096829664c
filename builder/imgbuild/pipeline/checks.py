"""A recipe's checks, run in the image that was just built."""

from pathlib import Path

from imgbuild.engines.protocol import Engine
from imgbuild.errors import Error
from imgbuild.plan import Check, Plan
from imgbuild.progress import Progress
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


def run_checks(engine: Engine, image: str, plan: Plan, progress: Progress) -> None:
    script = Path(__file__).with_name("check.sh").read_text()
    # The workdir is entered explicitly, because Apptainer would start in the caller's directory.
    command = ["/bin/sh", "-c", script, "check", plan.workdir or ".", str(LIMIT_SECONDS)]
    for check in plan.checks:
        with progress.task(f"Checking {check.run.splitlines()[0][:60]}"):
            result = engine.run(image, [*command, check.run])
            if fault := failure_of(check, result):
                advice = "Nothing was tagged or written."
                if image.startswith("sha256:"):
                    advice += f" {engine.name} has the image as {image[7:19]}."
                summary = f"in {plan.variant}, this check {fault}"
                raise Error(summary, at=check.origin.at, details=result.tail, advice=advice)
