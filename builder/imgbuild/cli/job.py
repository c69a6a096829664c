import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from imgbuild.cli import options
from imgbuild.cli.command import Command
from imgbuild.cli.options import option
from imgbuild.errors import bad_input

# Other commands select an image with these. Here they are a mistake, and are not passed to the scheduler.
BUILD_OPTIONS = ("--variant", "--all", "--recipe", "--image", "--tag-suffix", "--sqsh", "--sif")


class Parser(Command):
    """Sets aside what follows `--`, which the parser would mix with the scheduler's options."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["command"], ctx.ignore_unknown_options = args[end + 1 :], True
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["IMAGE [OPTIONS] -- COMMAND..."]


def job(
    context: typer.Context,
    words: Annotated[list[str], typer.Argument(help="A .sqsh, a SIF or a registry's image.", metavar="IMAGE")],
    scheduler: Annotated[str, option("scheduler", "Which scheduler.", "slurm|htcondor")] = "slurm",
    runtime: Annotated[str | None, option("runtime", "Default: chosen by the image.", "pyxis|apptainer")] = None,
    nodes: Annotated[str | None, option("nodes", "How many nodes.", "N")] = None,
    ntasks: Annotated[str | None, option("ntasks", "How many tasks, or MPI ranks.", "N")] = None,
    cpus_per_task: Annotated[str | None, option("cpus-per-task", "Cores for each task.", "N")] = None,
    mem: Annotated[str | None, option("mem", "Memory for each node, such as 16G.", "SIZE")] = None,
    gpus: Annotated[str | None, option("gpus", "GPUs for the whole job.", "[TYPE:]N")] = None,
    time: Annotated[str | None, option("time", "The time limit: minutes, H:MM:SS or DAYS-H.", "TIME")] = None,
    partition: Annotated[str | None, option("partition", "Slurm's partition.", "NAME")] = None,
    mpi: Annotated[str | None, option("mpi", "For srun. Default: what the image needs.", "pmix|pmi2|none")] = None,
    home: Annotated[Path | None, option("home", "The job's HOME. Default: an empty one on the node.", "DIR")] = None,
    stage: Annotated[Path | None, option("stage", "Copied to every node, as /dataset.", "DIR")] = None,
    results: Annotated[Path | None, option("results", "Mounted as /final_log; /tmp_log is copied here.", "DIR")] = None,
    # IMGBUILD_ENV is the marker inside every image, so these two are not read from the environment.
    bind: Annotated[list[str] | None, typer.Option(help="Mount this too.", metavar="SOURCE[:TARGET][:ro]")] = None,
    env: Annotated[list[str] | None, typer.Option(help="Set a variable, or pass it on.", metavar="NAME[=TEXT]")] = None,
    interactive: Annotated[bool, option("interactive", "Print a command for an interactive session.")] = False,
    as_json: options.Json = False,
) -> None:
    """Print a job script for an image. Options that are not listed here go to the scheduler.

    Example: imgbuild job out/hpc-mpich.sqsh --ntasks 2 --time 10 -- mpi-selftest | sbatch
    """
    from imgbuild.cli.display import Lines
    from imgbuild.cluster import job
    from imgbuild.cluster.image import locate
    from imgbuild.cluster.request import Request, Resources, absolute, parse_bind, parse_options, parse_variable

    for flag in (word.partition("=")[0] for word in words):
        if flag in BUILD_OPTIONS:
            advice = "Such as out/<name>-<variant>.sqsh, which `imgbuild build --format sqsh` writes."
            raise bad_input(f"job takes no {flag}: name the image's file, or its registry", advice=advice)
    name, others = (words[-1], words[:-1]) if words[0].startswith(("-", "+")) else (words[0], words[1:])
    if name.startswith(("-", "+")):
        raise bad_input("name the image first, before any option for the scheduler")
    scheduler_options = parse_options(others)
    command = context.meta["command"]
    if not command and not interactive:
        raise bad_input("say what to run, after --", advice=f"For example: imgbuild job {name} -- mpi-selftest")
    image = locate(name)
    request = Request(
        image=image,
        runtime=job.runtime_for(image, scheduler, runtime),
        command=tuple(command or ["bash"]),
        resources=Resources(
            nodes=nodes, ntasks=ntasks, cpus_per_task=cpus_per_task, mem=mem, gpus=gpus, time=time, partition=partition
        ),
        options=scheduler_options,
        home=home and absolute(home),
        stage=stage and absolute(stage),
        results=results and absolute(results),
        binds=tuple(map(parse_bind, bind or ())),
        env=tuple(map(parse_variable, env or ())),
    )
    request = job.with_image_needs(request, scheduler, mpi, Lines())
    script = job.render(request, scheduler, interactive=interactive)
    if as_json:
        choices = {"scheduler": scheduler, "runtime": request.runtime, "mpi": request.image.mpi}
        options.print_json({**choices, "script": script})
    else:
        sys.stdout.buffer.write(os.fsencode(f"{script}\n"))
