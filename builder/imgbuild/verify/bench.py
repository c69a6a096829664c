"""Times a command on a route, with the route's start-up time and the CPU use of other processes."""

import os
import statistics
from dataclasses import dataclass

from imgbuild.verify.failure import RouteFailed
from imgbuild.verify.probe import probe
from imgbuild.verify.routes import Route

STARTS = 3
NO_LIMIT = 7 * 86400


@dataclass(frozen=True)
class Timing:
    startup: float  # The median time to start the container, run nothing, and stop.
    runs: list[float]  # Measured inside the container, so without start-up.
    median: float
    spread: float  # The slowest run minus the fastest.
    other_cores: float  # CPU time of the container's other processes, over the wall time of the runs.
    busiest: str


def bench(route: Route, command: str, *, workdir: str, repeats: int, timeout: float) -> Timing:
    startup = statistics.median(probe(route, ["start"], timeout).seconds for _ in range(STARTS))
    output = probe(route, ["bench", workdir, str(repeats), command], NO_LIMIT)
    for status, text in output.of("failed"):
        raise RouteFailed(f"the timed command failed with exit status {status}: {text.strip()[-200:]}")
    runs = [float(end) - float(start) for start, end in output.of("run")]
    before = dict(record.split() for record, _ in output.of("before"))
    after = [(*record.split(), process.strip()) for record, process in output.of("after")]
    used = [(int(ticks) - int(before.get(pid, 0)), process) for pid, ticks, process in after]
    wall = float(output.of("after-at")[0][0]) - float(output.of("before-at")[0][0])
    cores = sum(ticks for ticks, _ in used) / os.sysconf("SC_CLK_TCK") / max(wall, 0.01)
    most_ticks, process = max(used, default=(0, ""))
    median, spread, busiest = statistics.median(runs), max(runs) - min(runs), process if most_ticks else ""
    return Timing(startup, runs, median=median, spread=spread, other_cores=cores, busiest=busiest)
