"""On each route: compare the environment, run the recipe's checks, and time a command if asked."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from imgbuild.doctor.image import open_examined
from imgbuild.errors import Error
from imgbuild.pipeline.checks import LIMIT_SECONDS, failure_of
from imgbuild.plan import Check
from imgbuild.progress import Progress
from imgbuild.registry.credentials import Access
from imgbuild.runtimes import Unavailable
from imgbuild.system.process import Result
from imgbuild.verify import world
from imgbuild.verify.bench import Timing, bench
from imgbuild.verify.compare import Expected, Finding, compare, expectation
from imgbuild.verify.failure import RouteFailed
from imgbuild.verify.image import TestedImage
from imgbuild.verify.needs import needs_of
from imgbuild.verify.probe import probe
from imgbuild.verify.routes import Route, Routes

GPU_SETTINGS = "GPU settings"


@dataclass(frozen=True)
class Settings:
    timeout: float = 30  # Seconds that a route may take to start a command.
    bench: str | None = None
    repeats: int = 5
    srun_options: Sequence[str] = ()
    insecure: bool = False


@dataclass(frozen=True)
class Outcome:
    route: str
    status: str  # passed, failed or not run
    findings: list[Finding] = field(default_factory=list)
    reason: str = ""
    timing: Timing | None = None


@dataclass(frozen=True)
class Verdict:
    source: str
    ok: bool
    compared: dict[str, int]  # How many variables, commands and checks were compared on each route.
    trouble: str  # Why the image's start-up files could not be read, if they could not.
    routes: list[Outcome]
    not_tried: list[str]


def verify(source: str, checks: Sequence[Check], settings: Settings, progress: Progress) -> Verdict:
    with contextlib.ExitStack() as stack:
        examined = stack.enter_context(open_examined(source, None, Access(insecure=settings.insecure), progress))
        image, needs = examined.oci, needs_of(examined)
        tested = TestedImage(image or Path(source), stack, progress)
        routes = Routes(tested, settings.timeout, settings.srun_options, has_glvnd=needs.has_glvnd)
        with progress.task("Reading the image's start-up files"):
            expected = expectation(routes, image.config.runtime if image else None, needs)
        with progress.task("Running every route") as task:
            outcomes = []
            for route in routes.all():
                task.detail(route.name)
                outcomes.append(_try_route(route, expected, checks=checks, settings=settings))
            # The routes have made the files that this machine can run.
            for name in world.RUNTIMES if world.has_mpi(tested) else ():
                task.detail(name)
                outcomes.append(_try_world(name, tested, settings))
    if needs.gpu:
        faults = [Finding("gpu", *pair) for pair in needs.gpu_faults.items()]
        outcomes.append(Outcome(GPU_SETTINGS, "failed" if faults else "passed", faults))
    variables = len(expected.variables) + len(expected.under_home) + len(expected.directories)
    compared = {"environment": variables, "commands": len(expected.commands), "checks": len(checks)}
    statuses = {outcome.status for outcome in outcomes if outcome.route != GPU_SETTINGS or outcome.findings}
    ok = "passed" in statuses and "failed" not in statuses and not expected.trouble
    untried = list(_not_tried(outcomes, expected, checks))
    return Verdict(source, ok, compared=compared, trouble=expected.trouble, routes=outcomes, not_tried=untried)


def _not_tried(outcomes: Sequence[Outcome], expected: Expected, checks: Sequence[Check]) -> Iterator[str]:
    yield from (outcome.route for outcome in outcomes if outcome.status == "not run")
    if expected.unwatched:
        yield f"all of the entrypoint, as {expected.unwatched}"
    if not checks:
        yield "the image's own programs, as it has no checks"
    yield from ("a GPU", "more than one node", "the host's variables outside `imgbuild job`")


def _try_route(route: Route, expected: Expected, *, checks: Sequence[Check], settings: Settings) -> Outcome:
    timeout, timing = settings.timeout + route.extra_seconds, None
    applies = {"all": True, "volumes": route.volumes, "jobs": route.job}
    tries = [one for one in expected.needs.tries if applies[one.routes]]
    reads, writes = (
        list(dict.fromkeys(one.path for one in tries if one.action == action)) for action in ("read", "write")
    )
    lists = (expected.commands, expected.directories, writes)
    try:
        output = probe(route, ["look", *map(" ".join, lists), *reads], timeout)
    except Unavailable as absent:
        return Outcome(route.name, "not run", reason=str(absent))
    except (RouteFailed, Error) as failure:
        return Outcome(route.name, "failed", [Finding("start", "", str(failure))])
    findings = list(compare(route, expected, output))
    try:
        if checks:
            findings += _run_checks(route, checks, workdir=expected.workdir, timeout=timeout)
        if settings.bench:
            timing = bench(route, settings.bench, workdir=expected.workdir, repeats=settings.repeats, timeout=timeout)
    except (RouteFailed, Unavailable) as failure:
        findings.append(Finding("checks", "could not finish", str(failure)))
    return Outcome(route.name, "failed" if findings else "passed", findings, timing=timing)


def _try_world(route: str, image: TestedImage, settings: Settings) -> Outcome:
    try:
        world.check_world(route, image, settings.srun_options, settings.timeout)
    except Unavailable as absent:
        return Outcome(route, "not run", reason=str(absent))
    except (RouteFailed, Error) as failure:
        return Outcome(route, "failed", [Finding("mpi", "", str(failure))])
    return Outcome(route, "passed")


def _run_checks(route: Route, checks: Sequence[Check], *, workdir: str, timeout: float) -> Iterator[Finding]:
    arguments = ["check", workdir, str(LIMIT_SECONDS), *(check.run for check in checks)]
    results = probe(route, arguments, timeout + LIMIT_SECONDS * len(checks)).of("check")
    for check, (status, output) in zip(checks, results, strict=True):
        result = Result(int(status), output.encode(errors="surrogateescape"))
        if fault := failure_of(check, result):
            name = check.run.splitlines()[0][:60]
            yield Finding("checks", name, f"{check.origin.at}: `{name}` {fault}: {result.last_line[-200:]}")
