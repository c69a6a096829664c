"""The options that describe a job, which `job` and `submit` share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from imgbuild.cli import options
from imgbuild.cli.options import option

if TYPE_CHECKING:
    from imgbuild.cluster.image import JobImage
    from imgbuild.cluster.request import Request, Resources


@dataclass(frozen=True)
class JobOptions:
    scheduler: Annotated[str, option("scheduler", "Which scheduler.", "slurm|htcondor")] = "slurm"
    runtime: Annotated[str | None, option("runtime", "Default: one that fits the image.", "pyxis|apptainer")] = None
    nodes: Annotated[str | None, option("nodes", "How many nodes.", "N")] = None
    ntasks: Annotated[str | None, option("ntasks", "How many tasks, or MPI ranks.", "N")] = None
    cpus_per_task: Annotated[str | None, option("cpus-per-task", "Cores for each task.", "N")] = None
    mem: Annotated[str | None, option("mem", "Memory for each node, such as 16G.", "SIZE")] = None
    gpus: Annotated[str | None, option("gpus", "GPUs for the whole job.", "[TYPE:]N")] = None
    time: Annotated[str | None, option("time", "The time limit: minutes, H:MM:SS or DAYS-H.", "TIME")] = None
    partition: Annotated[str | None, option("partition", "Slurm's partition.", "NAME")] = None
    array: Annotated[str | None, option("array", "Run a sweep, such as 0-9 or 0-99%4.", "NUMBERS")] = None
    mpi: Annotated[str | None, option("mpi", "For srun. Default: what the image needs.", "pmix|pmi2|none")] = None
    home: Annotated[Path | None, option("home", "The job's HOME. Default: an empty one on the node.", "DIR")] = None
    stage: Annotated[Path | None, option("stage", "Copied to every node, as /dataset.", "DIR")] = None
    results: Annotated[Path | None, option("results", "Mounted as /final_log; /tmp_log is copied here.", "DIR")] = None
    bind: options.Binds = None
    env: options.Env = None
    # A variable's value would be split into words.
    setup: Annotated[list[str] | None, typer.Option(help="Run this on the host first.", metavar="LINE")] = None
    keep_caches: Annotated[bool, option("keep-caches", "Carry the shader, CUDA and Warp caches on.")] = False

    def resources(self) -> "Resources":
        from imgbuild.cluster.request import Resources

        return Resources(**{field.name: getattr(self, field.name) for field in fields(Resources)})

    def request(
        self,
        image: "JobImage",
        command: Sequence[str],
        *,
        runtime: str,
        others: Sequence[str],
        resolve: Callable[[str | Path], Path],
    ) -> "Request":
        """`others` are the words for the scheduler. `resolve` makes a path on the cluster absolute."""
        from imgbuild.cluster.request import Request, absolute, parse_bind, parse_options, parse_variable

        return Request(
            image=image,
            runtime=runtime,
            command=tuple(command),
            resources=self.resources(),
            options=parse_options(others),
            home=self.home and resolve(self.home),
            stage=self.stage and absolute(self.stage),
            results=self.results and resolve(self.results),
            binds=tuple(parse_bind(text, resolve) for text in self.bind or ()),
            env=tuple(map(parse_variable, self.env or ())),
            setup=tuple(self.setup or ()),
            keep_caches=self.keep_caches,
        )
