"""One command timed on a route, beside the route's start-up time and what else used the CPU meanwhile."""

import os
import statistics
from dataclasses import dataclass

from imgbuild.verify.probe import probe
from imgbuild.verify.routes import Route, RouteFailed

STARTS = 3
NO_LIMIT = 7 * 86400


@dataclass(frozen=True)
class Timing:
    startup: float
    """The median time to start the container, run nothing, and stop."""
    runs: list[float]
    """Measured inside the container, so without start-up."""
    median: float
    spread: float
    """The slowest run less the quickest."""
    other_cores: float
    """CPU time of the container's other processes, over the wall time of the runs."""
    busiest: str


def bench(route: Route, command: str, workdir: str, repeats: int, timeout: float) -> Timing:
    startup = statistics.median(probe(route, ["start"], timeout).seconds for _ in range(STARTS))
    answer = probe(route, ["bench", workdir, str(repeats), command], NO_LIMIT)
    for status, output in answer.of("failed"):
        raise RouteFailed(f"the timed command failed with exit status {status}: {output.strip()[-200:]}")
    runs = [float(end) - float(start) for start, end in answer.of("run")]
    before = {pid: int(ticks) for pid, ticks in (record.split() for record, _ in answer.of("before"))}
    used = [
        (int(record.split()[1]) - before.get(record.split()[0], 0), command.strip())
        for record, command in answer.of("after")
    ]
    wall = float(answer.of("after-at")[0][0]) - float(answer.of("before-at")[0][0])
    cores = sum(ticks for ticks, _ in used) / os.sysconf("SC_CLK_TCK") / max(wall, 0.01)
    ticks, busiest = max(used, default=(0, ""))
    return Timing(startup, runs, statistics.median(runs), max(runs) - min(runs), cores, busiest if ticks else "")
