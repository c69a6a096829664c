"""How many threads may work at once. Login nodes and batch jobs allow fewer than the machine has cores."""

import contextlib
import functools
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

from imgbuild.errors import Error, bad_input

MAX_WORKERS = 16
MAX_CONNECTIONS = 8
# Slurm's, PBS's, Grid Engine's and LSF's. A site that does not confine its jobs leaves it to us to keep to them.
JOB_VARIABLES = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NCPUS", "NSLOTS", "LSB_DJOB_NUMPROC")
# What one worker may use of a `ulimit`. It comes with a few more threads, and each of those reserves a stack and a
# heap of 72 MB together. The processes that we start count against `ulimit -u` too.
SHARES = {resource.RLIMIT_NPROC: 16, resource.RLIMIT_AS: 600 << 20, resource.RLIMIT_DATA: 200 << 20}

_cores_given: list[int] = []


def workers() -> int:
    """How many threads may compute."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_WORKERS, *_users_limit(), *_jobs_limit(), *_cgroup_limits(), within_ulimits())


def connections() -> int:
    """How many threads may wait for the network, for which they need no core of their own."""
    return min(MAX_CONNECTIONS, *_users_limit(), within_ulimits())


def within_ulimits() -> int:
    return max(min([MAX_WORKERS, *(limit // SHARES[kind] for kind in SHARES if (limit := _ulimit(kind)))]), 1)


def keep_to_allowance() -> None:
    """Confine this process and its children to the stated number of cores, which `nproc` in a step then reports."""
    if (limits := [*_users_limit(), *_jobs_limit()]) and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        _cores_given[:] = cores
        first = os.getpid() % len(cores)  # So that a login node's users do not all take the same ones.
        os.sched_setaffinity(0, (cores[first:] + cores[:first])[: min(limits)])


def give_back_cores() -> None:
    """Undo `keep_to_allowance`, for a command of the user's."""
    if _cores_given:
        os.sched_setaffinity(0, _cores_given)


def out_of_memory() -> Error:
    for kind, flag in ((resource.RLIMIT_AS, "-v"), (resource.RLIMIT_DATA, "-d")):
        if limit := _ulimit(kind):
            summary = f"out of memory: `ulimit {flag}` allows {limit // 1024:,} kB"
            return Error(summary, advice="Raise that limit, or run this command in a job.")
    return Error("out of memory", advice="Run this command in a job that has more.")


def out_of_processes(program: str) -> Error:
    limit = _ulimit(resource.RLIMIT_NPROC)
    cause = (
        f"`ulimit -u` allows {limit:,} processes and threads" if limit else "your control group's pids.max is reached"
    )
    return Error(f"cannot start {program}: {cause}", advice="End some of your processes, or run this command in a job.")


def _ulimit(kind: int) -> int | None:
    soft = resource.getrlimit(kind)[0]
    return None if soft == resource.RLIM_INFINITY else soft


def _users_limit() -> Iterator[int]:
    if text := os.environ.get("IMGBUILD_THREADS"):
        if not _is_count(text):
            raise bad_input(f'IMGBUILD_THREADS is "{text}", not a number of 1 or more')
        yield int(text)


def _jobs_limit() -> Iterator[int]:
    if allowed := next(filter(_is_count, (os.environ.get(name, "") for name in JOB_VARIABLES)), None):
        yield int(allowed)


def _is_count(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0


@functools.cache
def _cgroup_limits() -> list[int]:
    """Return the CPU quotas of our control group and of its parents, in cores."""
    limits = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            own = Path("/sys/fs/cgroup", controllers, group.lstrip("/"))
            for directory in (own, *own.parents) if not controllers or "cpu" in controllers.split(",") else ():
                with contextlib.suppress(OSError, ValueError):
                    quota, period = map(int, " ".join((directory / name).read_text() for name in names).split())
                    limits += [math.ceil(quota / period)] if quota > 0 else []
    return limits
