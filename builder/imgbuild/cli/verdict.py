"""`verify`'s tables."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from imgbuild.cli.display import printable, table
from imgbuild.shell import quote
from imgbuild.verify import world
from imgbuild.verify.verify import GPU_SETTINGS, Outcome, Verdict

COLUMNS = ("environment", "commands", "files", "host", "processes", "checks")
CELL_WIDTH = 26


def verdict_lines(verdict: Verdict) -> Iterator[str]:
    yield f"\n{verdict.source}\n"
    head = [f"{kind} ({verdict.compared[kind]})" if kind in verdict.compared else kind for kind in COLUMNS]
    yield from table([["route", *head], *(_row(outcome, verdict) for outcome in verdict.routes)])
    yield from _timings(verdict.routes)
    ran = [outcome for outcome in verdict.routes if outcome.status != "not run"]
    routes_with: dict[str, list[str]] = defaultdict(list)
    for outcome in ran:
        for message in dict.fromkeys(finding.message for finding in outcome.findings):
            routes_with[message].append(outcome.route)
    yield ""
    if verdict.trouble:
        yield f"The start-up files could not be read: {verdict.trouble}"
    for message, routes in routes_with.items():
        yield printable(message)
        names = "every route" if len(routes) == len(ran) > 1 else "; ".join(routes)
        yield textwrap.fill(names, 110, initial_indent="    on: ", subsequent_indent="        ")
    if any(finding.kind != "checks" for outcome in ran for finding in outcome.findings):
        yield f"For causes and fixes, run: imgbuild doctor {quote(verdict.source)}"
    counts = Counter(outcome.status for outcome in verdict.routes)
    yield f"Routes: {counts['passed']} agree, {counts['failed']} differ, {counts['not run']} not run."
    yield printable(f"Not tried: {'; '.join(verdict.not_tried)}.")


def _row(outcome: Outcome, verdict: Verdict) -> list[str]:
    if outcome.status == "not run":
        return [outcome.route, f"not run: {outcome.reason}"]
    if outcome.route in world.RUNTIMES:
        return [outcome.route, "FAILED to form one world" if outcome.findings else "ok: ranks 0 and 1 of 2"]
    if outcome.route == GPU_SETTINGS:
        names = [finding.name for finding in outcome.findings]
        return [outcome.route, f"FAIL: {', '.join(names)}" if names else "ok: read, and not run"]
    if any(finding.kind == "start" for finding in outcome.findings):
        return [outcome.route, "FAILED to run a command"]
    cells = []
    for kind in COLUMNS:
        names = [finding.name for finding in outcome.findings if finding.kind == kind]
        text = f"FAIL {len(names)}: {', '.join(names)}" if names else "-" if verdict.compared.get(kind) == 0 else "ok"
        cells.append(text if len(text) <= CELL_WIDTH else text[: CELL_WIDTH - 3] + "...")
    return [outcome.route, *cells]


def _timings(outcomes: Sequence[Outcome]) -> Iterator[str]:
    rows = [["route", "start-up", "median", "spread", "CPU of other processes"]]
    for outcome in outcomes:
        if timing := outcome.timing:
            times = [f"{seconds:.3f} s" for seconds in (timing.startup, timing.median, timing.spread)]
            rows.append([outcome.route, *times, f"{timing.other_cores:.2f} cores  {timing.busiest[:60]}"])
    if len(rows) > 1:
        yield ""
        yield from table(rows)
