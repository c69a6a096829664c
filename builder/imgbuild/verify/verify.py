"""Every route in turn: look, run the recipe's checks, and time a command if asked."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from imgbuild.errors import Error
from imgbuild.oci.archive import converted_kind
from imgbuild.pipeline.checks import LIMIT_SECONDS, fault_in
from imgbuild.plan import Check
from imgbuild.progress import Progress
from imgbuild.registry.credentials import Access
from imgbuild.runtimes import Unavailable
from imgbuild.sources import open_source
from imgbuild.system.process import Result
from imgbuild.verify.bench import Timing, bench
from imgbuild.verify.compare import Finding, compare
from imgbuild.verify.expect import Expected, expectation
from imgbuild.verify.image import TestedImage
from imgbuild.verify.probe import probe
from imgbuild.verify.routes import Route, RouteFailed, Routes


@dataclass(frozen=True)
class Settings:
    timeout: float = 30
    """Seconds that a route may take to start a command."""
    bench: str | None = None
    repeats: int = 5
    srun_options: Sequence[str] = ()
    insecure: bool = False


@dataclass(frozen=True)
class Outcome:
    route: str
    status: str
    """passed, failed or not run"""
    findings: list[Finding] = field(default_factory=list)
    reason: str = ""
    """Why it was not run."""
    timing: Timing | None = None


@dataclass(frozen=True)
class Verdict:
    source: str
    ok: bool
    compared: dict[str, int]
    """How many variables, commands and checks each route was held to."""
    trouble: str
    """Why the image's start-up files could not be read, if they could not."""
    routes: list[Outcome]


def verify(source: str, checks: Sequence[Check], settings: Settings, progress: Progress) -> Verdict:
    with contextlib.ExitStack() as stack:
        if Path(source).is_file() and (kind := converted_kind(Path(source))):
            subject = TestedImage(None, {kind: Path(source)}, stack, progress)
        else:
            image = stack.enter_context(open_source(source, None, progress, Access(insecure=settings.insecure)))
            subject = TestedImage(image, {}, stack, progress)
        routes = Routes(subject, settings.timeout, settings.srun_options)
        with progress.task("Reading the image's start-up files"):
            expected = expectation(routes, subject.runtime)
        with progress.task("Running every route") as task:
            outcomes = []
            for route in routes.all():
                task.detail(route.name)
                outcomes.append(_take(route, expected, checks, settings))
    variables = len(expected.variables) + len(expected.under_home) + len(expected.directories)
    compared = {"environment": variables, "commands": len(expected.commands), "checks": len(checks)}
    statuses = {outcome.status for outcome in outcomes}
    ok = "passed" in statuses and "failed" not in statuses and not expected.trouble
    return Verdict(source, ok, compared, expected.trouble, outcomes)


def _take(route: Route, expected: Expected, checks: Sequence[Check], settings: Settings) -> Outcome:
    timeout, timing = settings.timeout + route.patience, None
    try:
        answer = probe(route, ["look", " ".join(expected.commands), " ".join(expected.directories)], timeout)
    except Unavailable as absent:
        return Outcome(route.name, "not run", reason=str(absent))
    except (RouteFailed, Error) as failure:
        return Outcome(route.name, "failed", [Finding("start", "", str(failure))])
    findings = list(compare(route, expected, answer))
    try:
        if checks:
            findings += _checks(route, checks, expected.workdir, timeout)
        if settings.bench:
            timing = bench(route, settings.bench, expected.workdir, settings.repeats, timeout)
    except (RouteFailed, Unavailable) as failure:
        findings.append(Finding("checks", "could not finish", str(failure)))
    return Outcome(route.name, "failed" if findings else "passed", findings, timing=timing)


def _checks(route: Route, checks: Sequence[Check], workdir: str, timeout: float) -> list[Finding]:
    arguments = ["check", workdir, str(LIMIT_SECONDS), *(check.run for check in checks)]
    results = probe(route, arguments, timeout + LIMIT_SECONDS * len(checks)).of("check")
    findings = []
    for check, (status, output) in zip(checks, results, strict=True):
        result = Result(int(status), output.encode(errors="surrogateescape"))
        if fault := fault_in(check, result):
            name = check.run.splitlines()[0][:60]
            findings.append(Finding("checks", name, f"{check.origin.at}: `{name}` {fault}: {result.complaint[-200:]}"))
    return findings
