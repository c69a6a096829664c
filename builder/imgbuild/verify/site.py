"""`imgbuild verify --site`: short jobs on two nodes, which show what a cluster gives an image.

Each is a real `imgbuild submit`, so the settings that work here work for the user's own jobs.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from imgbuild import shell
from imgbuild.progress import Progress
from imgbuild.system import process
from imgbuild.verify.world import ONE_WORLD, SCRIPT, selftest_source

PINGPONG = r"pingpong ([\d.]+) us (\d+) MB/s (.*)"
CLEARLY_FASTER = 1.2  # Two short runs of one MPI differ by less.


@dataclass(frozen=True)
class Timing:
    mpi: str
    latency_us: float  # Of 8 bytes, one way.
    bandwidth_mb_s: int  # With messages of 4 MiB.


@dataclass(frozen=True)
class Trial:
    runtime: str
    host_mpi: str  # Empty for the image's own.
    error: str = ""
    network: str = ""
    timing: Timing | None = None
    gpus: list[str] = field(default_factory=list)
    egl: str = ""

    @property
    def misses_the_fabric(self) -> bool:
        """Whether a job without --allow-tcp would be refused."""
        lacks_libraries = bool(re.search(r"no libraries for (?!RoCE)", self.network))
        return lacks_libraries and not re.search(r"\) for|chooses", self.network)


@dataclass(frozen=True)
class SiteReport:
    ok: bool
    trials: list[Trial]
    outside: Timing | None  # The host's MPI, without a container.
    entry: dict[str, Any] | None  # For the recipe's `sites`.


def verify_site(
    words: Sequence[str], entry: Mapping[str, Any], runtimes: Sequence[str], host_mpi: str, progress: Progress
) -> SiteReport:
    """`words` name the image and the site for `submit`, and `entry` has the site's settings so far."""
    trials: list[Trial] = []
    outside = None
    timed_outside = shell.join(
        ["bash", "-c", Path(__file__).with_name("outside.sh").read_text(), "bash", host_mpi, selftest_source()]
    )
    for runtime in runtimes:
        own, log = _trial([*words, f"--setup={timed_outside}"], runtime, "", progress)
        trials.append(own)
        outside = outside or _timing(log, "imgbuild-outside ")
        has_mpi = "imgbuild-has-no-program" not in log or "for MPI" in own.network
        if host_mpi or (has_mpi and "imgbuild-host-has-mpi" in log):
            trials.append(_trial(words, runtime, host_mpi or "auto", progress)[0])
        if best := _best([trial for trial in trials if not trial.error], is_asked=bool(host_mpi)):
            settings = {key: value for key, value in entry.items() if key != "host-mpi"} | {"runtime": runtime}
            settings |= {"host-mpi": best.host_mpi} if best.host_mpi else {}
            settings |= {"allow-tcp": True} if best.misses_the_fabric else {}
            has_asked_mpi = bool(best.host_mpi) or not host_mpi
            return SiteReport(has_asked_mpi and not best.misses_the_fabric, trials, outside, settings)
    return SiteReport(False, trials, outside, None)


def _best(working: Sequence[Trial], *, is_asked: bool) -> Trial | None:
    """The image's own MPI is the same on every cluster, so the site's must do better."""

    def merit(trial: Trial) -> tuple[bool, bool, float]:
        bandwidth = trial.timing.bandwidth_mb_s / (CLEARLY_FASTER if trial.host_mpi else 1) if trial.timing else 0
        return is_asked and bool(trial.host_mpi), not trial.misses_the_fabric, bandwidth

    return max(working, key=merit, default=None)


def _trial(words: Sequence[str], runtime: str, host_mpi: str, progress: Progress) -> tuple[Trial, str]:
    script = "# imgbuild verify\n" + Path(__file__).with_name("gpus.sh").read_text() + SCRIPT.read_text()
    options = [f"--runtime={runtime}", f"--host-mpi={host_mpi}", "--allow-tcp", "--follow", "--workdir=."]
    options += ["--nodes=2", "--ntasks=2", "--job-name=imgbuild-verify"]
    command = ["/bin/sh", "-c", script, "sh", "", selftest_source(), "--pingpong"]
    lines: list[str] = []
    with progress.task(f"Running a job under {runtime}, with the {'site' if host_mpi else 'image'}'s MPI") as task:

        def take(line: str) -> None:
            lines.append(line)
            task.output(line)

        submit = [sys.executable, "-m", "imgbuild", "submit", *words, *options, "--", *command]
        result = process.follow(submit, take, env={"IMGBUILD_SITE": None, "IMGBUILD_JSON": None})
    log = "\n".join(lines)
    ranks, error = sorted(re.findall(r"(?m)^rank \d+ of \d+", log)), ""
    if result.status:
        reasons = re.findall(r"(?m)^(?:job: (?!the |not passed)|error: )(.*)", log)
        output = [line for line in lines if line and not line.startswith("job: ")]
        error = reasons[0] if reasons else " / ".join(output[-3:])
    elif ranks and ranks != ONE_WORLD:
        error = f"the tasks do not form one MPI world: they are {' and '.join(ranks)}"
    network = "".join(re.findall(r"(?m)^job: the network is (.*)", log)[:1])
    gpus, egl = (re.findall(rf"(?m)^imgbuild-{name} (.*)", log) for name in ("gpu", "egl"))
    return Trial(runtime, host_mpi, error, network, _timing(log, ""), gpus, "; ".join(egl)), log


def _timing(log: str, prefix: str) -> Timing | None:
    found = re.search(f"(?m)^{prefix}{PINGPONG}", log)
    return Timing(" ".join(found[3].replace("Version:", "").split()), float(found[1]), int(found[2])) if found else None
