"""The batch systems. Each has a module, which writes a Job for it, and a script in `scripts/`."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

from imgbuild import runtimes
from imgbuild.errors import bad_input, check_choice

if TYPE_CHECKING:
    from imgbuild.progress import Progress
    from imgbuild.schedulers.job import Job

SCRIPTS = Path(__file__).with_name("scripts")
NAMES = ("slurm", "htcondor")
KIND_NAMES = {"sif": "a SIF", "sqsh": "a .sqsh"}


class Scheduler(Protocol):
    HAS_PLUGINS: bool  # Whether a runtime that is a part of Slurm works under it.

    def check(self, job: "Job", progress: "Progress") -> None:
        """Refuse a job that this scheduler cannot run, and warn of what it would do otherwise than asked."""

    def batch_text(self, job: "Job") -> str:
        """Return the file that queues the job."""

    def interactive_line(self, job: "Job") -> str:
        """Return a shell command that runs the job on the user's terminal."""


def named(name: str) -> Scheduler:
    check_choice("scheduler", name, NAMES)
    return cast(Scheduler, importlib.import_module(f"{__name__}.{name}"))


def runs(runtime: str, kind: str | None) -> bool:
    """Whether a runtime can run an image of this kind. Whatever is not a file yet can be made to fit."""
    return kind not in KIND_NAMES or kind in runtimes.on_nodes(runtime).KINDS


def runtime_for(kind: str, scheduler: str, asked: str | None) -> str:
    """Check the choices, and return the runtime: the given one, or the first that fits the image and the scheduler."""
    offered = [
        name for name in runtimes.ON_NODES if named(scheduler).HAS_PLUGINS or not runtimes.on_nodes(name).IS_PLUGIN
    ]
    default = next(name for name in offered if runs(name, kind))
    if asked is not None:
        check_choice("runtime", asked, runtimes.ON_NODES)
        if asked not in offered:
            raise bad_input(f"{asked} is part of Slurm; under {scheduler} the runtime is {default}")
        if not runs(asked, kind):
            advice = f"Give it the .{runtimes.on_nodes(asked).KINDS[0]}, or pass --runtime {default}."
            raise bad_input(f"{asked} cannot run {KIND_NAMES[kind]}", advice=advice)
    return asked or default
