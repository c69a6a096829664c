"""Slurm: a batch script, or one salloc line that runs the same script."""

import os
import re
import shutil
import signal
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from imgbuild import shell
from imgbuild.errors import bad_input
from imgbuild.launch import script
from imgbuild.progress import Progress
from imgbuild.runtimes import Unavailable
from imgbuild.schedulers import SCRIPTS
from imgbuild.schedulers.job import Job, Option
from imgbuild.system import process

HAS_PLUGINS = True
LOGIN_SCRIPTS = (SCRIPTS / "slurm-queue.sh", SCRIPTS / "follow.sh")  # With the functions that `submit` calls.
NEEDS = re.compile(r"PATH|HOME|LD_\w+|SLURM\w*|SBATCH_\w+|KRB5\w+")  # The variables that sbatch itself reads.
WARNING_SECONDS = 120
RESUME_SIGNALS = ("USR1", "USR2", "TERM", "HUP", "ALRM", "XCPU")
QUEUE_SECONDS = 60
CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
# With one of these, the user has said how to place the tasks or the GPUs.
PLACING = re.compile(r"--(ntasks-per-\w+|gpus-per-\w+|gres|tres-per-task|distribution)|-[mNnG]")
# The variables that sbatch prefers to a script's directives are SBATCH_ and the option's name, or else one of these.
VARIABLES = {"--time": "TIMELIMIT", "--mem": "MEM_PER_NODE", "--array": "ARRAY_INX", "-A": "ACCOUNT", "-p": "PARTITION"}
VARIABLES |= {"-q": "QOS", "-C": "CONSTRAINT", "-t": "TIMELIMIT", "-J": "JOB_NAME", "-o": "OUTPUT", "-G": "GPUS"}


def check(job: Job, progress: Progress) -> None:
    if job.launch.interactive and job.is_array:
        raise bad_input("an interactive job takes no --array")
    for name, value in () if job.launch.interactive else options(job):
        variable = f"SBATCH_{VARIABLES.get(name) or name.lstrip('-').upper().replace('-', '_')}"
        if value is not None and os.environ.get(variable, value) != value:
            progress.warn(
                f"sbatch prefers your {variable} to the script's {name}; submit with `env -u {variable} sbatch`"
            )


def _seconds_ahead(job: Job) -> int:
    return max(min(WARNING_SECONDS, (job.resources.seconds or 86400) // 2), 1)


def with_resume(job: Job, times: int) -> Job:
    """Apply --resume. The signal goes to the batch script, which passes it on and so knows to queue the job again."""
    asked = re.fullmatch(r"(?i)([BR]{1,2}:)?(?:SIG)?(\w+)(?:@(\d+))?", text := job.option("--signal") or "USR1")
    name = asked and {str(number.value): number.name[3:] for number in signal.Signals}.get(asked[2], asked[2].upper())
    if not asked or name not in RESUME_SIGNALS:
        raise bad_input(
            f'with --resume, --signal takes one of {", ".join(RESUME_SIGNALS)}, such as USR2@300, not "{text}"'
        )
    if job.option("--no-requeue") is not None:
        raise bad_input("--resume does not go with --no-requeue")
    others = (option for option in job.options if option[0] != "--signal")
    own = (
        ("--signal", f"B{'R' * ('R' in (asked[1] or '').upper())}:{name}@{asked[3] or _seconds_ahead(job)}"),
        ("--requeue", None),
    )
    return replace(job, options=(*others, *own), launch=replace(job.launch, resume=times, resume_signal=name))


def batch_text(job: Job) -> str:
    # A command would die of USR1. A requeued job would start its log again.
    defaults = {"--signal": f"B:URG@{_seconds_ahead(job)}", "--open-mode": "append", "--job-name": job.name}
    unasked = [(name, value) for name, value in defaults.items() if value and job.option(name) is None]
    directives = (f"#SBATCH {_directive(name, value)}" for name, value in (*unasked, *options(job)))
    return "\n".join(
        ["#!/bin/bash", "# Written by `imgbuild job`. Submit it with sbatch.", *directives, "", _script(job)]
    )


def interactive_line(job: Job) -> str:
    return f"{script.packed(_script(job))} {shell.join(['salloc', *arguments(job), 'bash', '-c', script.loader()])}"


def _script(job: Job) -> str:
    launch, pinned = job.launch, ""
    if by_digest := launch.image.by_digest:  # sbatch's own command line may yet make this an array.
        exact = replace(job, launch=replace(launch, image=replace(launch.image, location=by_digest)))
        pinned = script.assignment("by_digest", exact.start.image)
    return pinned + script.render(
        launch, job.start, SCRIPTS / "slurm.sh", "slurm_job", first=[SCRIPTS / "slurm-record.sh"]
    )


def arguments(job: Job) -> list[str]:
    """Return the job's options for a command line, where they beat the user's SBATCH_ variables."""
    return [word for option in options(job) for word in _words(*option)]


def options(job: Job) -> Iterator[Option]:
    resources = job.resources
    for name, value in resources.given().items():
        if name != "gpus" or resources.gpu_count:
            yield f"--{name}", value
    # Slurm is free to put seven of eight tasks on one node, and four of their GPUs on the other.
    nodes = int(resources.nodes) if resources.nodes and resources.nodes.isdecimal() else 1
    if nodes > 1 and not any(PLACING.fullmatch(name) for name, _ in job.options):
        if resources.ntasks and int(resources.ntasks) % nodes == 0:
            yield "--ntasks-per-node", str(int(resources.ntasks) // nodes)
        if resources.gpus and resources.gpu_count and resources.gpu_count % nodes == 0:
            yield "--gpus-per-node", re.sub(r"\d+$", str(resources.gpu_count // nodes), resources.gpus)
    for name, other in job.options:
        if name.startswith("+"):
            raise bad_input(f"{name} is an attribute for HTCondor, not an option for Slurm")
        yield name, other


def _words(name: str, value: str | None) -> list[str]:
    return [name] if value is None else [f"{name}={value}"] if name.startswith("--") else [name, value]


def _directive(name: str, value: str | None) -> str:
    """Quote an option by sbatch's own rules, under which a bare # ends the line."""
    if value is not None and not re.fullmatch(r"[\w%@+=:,./\[\]&|*-]+", value):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return " ".join(_words(name, value))


def require() -> None:
    """Raise Unavailable unless this machine is a login node."""
    if not shutil.which("srun"):
        raise Unavailable("Slurm is not installed")
    # Without a configuration, srun would look for one in DNS.
    if not (os.environ.get("SLURM_CONF") or any(Path(path).exists() for path in CONFIGS)):
        raise Unavailable("there is no slurm.conf; set SLURM_CONF")


def srun_command(more: Sequence[str], *, tasks: int) -> list[str]:
    """Return an `srun`, after checking that it starts a job."""
    srun = ["srun", f"--ntasks={tasks}", "--quiet", f"--immediate={QUEUE_SECONDS}", *more]
    if (trial := process.run([*srun, "true"], timeout=2 * QUEUE_SECONDS)).status:
        raise Unavailable(f"Slurm runs no job: {trial.last_line}")
    return srun
