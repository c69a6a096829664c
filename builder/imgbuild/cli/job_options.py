"""The options that describe a command's launch, which `run`, `job` and `submit` share, and those of a job."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from imgbuild.cli import options
from imgbuild.cli.options import option
from imgbuild.errors import shown

if TYPE_CHECKING:
    from imgbuild.launch import Launch
    from imgbuild.launch.given import Paths
    from imgbuild.schedulers.job import Job, Resources


@dataclass(frozen=True)
class LaunchOptions:
    home: Annotated[Path | None, option("home", "The command's HOME.", "DIR")] = None
    stage: Annotated[Path | None, option("stage", "Data that the command finds in /dataset.", "DIR")] = None
    results: Annotated[Path | None, option("results", "Mounted as /final_log; /tmp_log is copied here.", "DIR")] = None
    bind: options.Binds = None
    env: options.Env = None
    # Not read from the environment, where its value would be split into words.
    env_file: Annotated[list[Path] | None, typer.Option(help="Set the variables of a dotenv file.", metavar="FILE")] = (
        None
    )

    host_mpi: Annotated[
        str | None,
        option("host-mpi", "Use the site's MPI: the one in this directory, or the loaded one.", "PREFIX|auto"),
    ] = None

    def variables(self) -> list[str]:
        """Return the lines of each --env-file, and then --env, whose values win."""
        from imgbuild.launch.given import parse_dotenv

        found: list[str] = []
        for file in self.env_file or ():
            from imgbuild.recipe.document import read_text

            found += parse_dotenv(read_text(file), shown(file))
        return [*found, *(self.env or ())]

    def launch(self, command: Sequence[str], paths: "Paths | None" = None) -> "Launch":
        """Return the launch, without its image. `paths` are those of the machine that runs it, by default this one."""
        from imgbuild.launch import Launch
        from imgbuild.launch.given import TASK_VARIABLE, absolute, inside, local_paths, parse_bind, parse_variable
        from imgbuild.launch.image import LaunchImage

        paths, stage = paths or local_paths(), self.stage and absolute(self.stage)
        env = dict(map(parse_variable, self.variables()))
        return Launch(
            LaunchImage("", ""),
            tuple(command),
            results=paths.pattern(self.results) if self.results else "",
            home=self.home and paths.path(self.home),
            stage=stage,
            stage_inside=inside(stage, Path.cwd()) if stage else "",
            binds=[parse_bind(text, paths) for text in self.bind or ()],
            env={name: value for name, value in env.items() if value is not None or not TASK_VARIABLE.fullmatch(name)},
            host_mpi=str(paths.path(self.host_mpi)) if self.host_mpi not in (None, "", "auto") else self.host_mpi or "",
        )


@dataclass(frozen=True)
class JobOptions(LaunchOptions):
    workdir: Annotated[Path | None, option("workdir", "Start in this directory of the cluster's.", "DIR")] = None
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
    setup: Annotated[list[str] | None, typer.Option(help="Run this on the host first.", metavar="LINE")] = None
    keep_caches: Annotated[bool, option("keep-caches", "Carry the shader, CUDA and Warp caches on.")] = False
    allow_tcp: Annotated[bool, option("allow-tcp", "Run even if the image cannot use the nodes' fast network.")] = False

    def resources(self) -> "Resources":
        from imgbuild.schedulers.job import Resources

        return Resources(**{field.name: getattr(self, field.name) for field in fields(Resources)})

    def job(self, command: Sequence[str], others: Sequence[str], paths: "Paths | None" = None) -> "Job":
        """Return the job, without its image and runtime. `others` are the words for the scheduler."""
        from imgbuild.launch.given import local_paths
        from imgbuild.schedulers.job import Job, parse_options

        launch = replace(self.launch(command, paths), setup=tuple(self.setup or ()))
        launch = replace(launch, keep_caches=self.keep_caches, allow_tcp=self.allow_tcp)
        if self.workdir:
            launch = replace(launch, workdir=(paths or local_paths()).path(self.workdir), stage_inside="")
        return Job(launch, "", self.resources(), parse_options(others))
