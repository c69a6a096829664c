"""How many threads may work at once. Login nodes and batch jobs allow fewer than the machine has cores."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import ParamSpec, TypeVar

from imgbuild.errors import bad_input

MAX_WORKERS = 16  # A single thread reads each layer, and cannot feed more compression threads than this.
# Slurm's, PBS's, Grid Engine's and LSF's. A site that does not confine its jobs leaves it to us to keep to them.
JOB_VARIABLES = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NCPUS", "NSLOTS", "LSB_DJOB_NUMPROC")

T = TypeVar("T")
P = ParamSpec("P")


def workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_WORKERS, *_stated_limits(), *_cgroup_limits())


def pool(wanted: int = MAX_WORKERS) -> Executor:
    """Return a pool of at most `wanted` threads. Where only one may work, the caller's own thread does it all."""
    return ThreadPoolExecutor(min(max(wanted, 1), workers())) if workers() > 1 else _Inline()


def keep_to_allowance() -> None:
    """Confine this process and its children to the stated number of cores, which `nproc` in a step then reports."""
    if (limits := list(_stated_limits())) and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        first = os.getpid() % len(cores)  # So that a login node's users do not all take the same ones.
        os.sched_setaffinity(0, (cores[first:] + cores[:first])[: min(limits)])


def _stated_limits() -> Iterator[int]:
    if text := os.environ.get("IMGBUILD_THREADS"):
        if not _is_count(text):
            raise bad_input(f'IMGBUILD_THREADS is "{text}", not a number of 1 or more')
        yield int(text)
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


class _Inline(Executor):
    def submit(self, function: Callable[P, T], /, *arguments: P.args, **options: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        try:
            future.set_result(function(*arguments, **options))
        except Exception as error:
            future.set_exception(error)
        return future
