import os
import sys
from dataclasses import replace
from typing import Annotated

import typer

from imgbuild.cli import options
from imgbuild.cli.command import WithCommand
from imgbuild.cli.job_options import JobOptions
from imgbuild.cli.options import option
from imgbuild.errors import bad_input

# Other commands select an image with these. Here they are a mistake, and are not passed to the scheduler.
BUILD_OPTIONS = ("--variant", "--all", "--recipe", "--image", "--tag-suffix", "--sqsh", "--sif")


class Parser(WithCommand):
    usage = "IMAGE [OPTIONS] -- COMMAND..."
    ignore_unknown_options = True


def job(
    context: typer.Context,
    words: Annotated[list[str], typer.Argument(help="A .sqsh, a SIF or a registry's image.", metavar="IMAGE")],
    asked: JobOptions,
    interactive: Annotated[bool, option("interactive", "Print a command for an interactive session.")] = False,
    as_json: options.Json = False,
) -> None:
    """Print a job script for an image. Options that are not listed here go to the scheduler.

    Example: imgbuild job out/hpc-mpich.sqsh --ntasks 2 --time 10 -- mpi-selftest | sbatch
    """
    from imgbuild import schedulers
    from imgbuild.cli.display import Lines
    from imgbuild.schedulers.job import parse_options
    from imgbuild.schedulers.needs import locate, with_image_needs

    for flag in (word.partition("=")[0] for word in words):
        if flag in BUILD_OPTIONS:
            advice = "Such as out/<name>-<variant>.sqsh, which `imgbuild build --format sqsh` writes."
            advice += " `imgbuild submit` takes a variant."
            raise bad_input(f"job takes no {flag}: name the image's file, or its registry", advice=advice)
    name, others = (words[-1], words[:-1]) if words[0].startswith(("-", "+")) else (words[0], words[1:])
    if name.startswith(("-", "+")):
        raise bad_input("name the image first, before any option for the scheduler")
    parse_options(others)  # A command without its -- is the likelier mistake.
    command = context.meta["command"]
    if not command and not interactive:
        raise bad_input("say what to run, after --", advice=f"For example: imgbuild job {name} -- mpi-selftest")
    image, progress, scheduler = locate(name), Lines(), schedulers.named(asked.scheduler)
    job = asked.job(command, others)
    runtime = schedulers.runtime_for(image.kind, asked.scheduler, asked.runtime)
    job = replace(job, launch=replace(job.launch, image=image, interactive=interactive), runtime=runtime)
    scheduler.check(job, progress)
    for path in [*filter(None, [job.launch.stage]), *(bind.source for bind in job.launch.binds)]:
        if not path.exists():
            progress.warn(f"there is no {path} on this machine")
    job = with_image_needs(job, asked.mpi, progress)
    script = scheduler.interactive_line(job) if interactive else scheduler.batch_text(job).rstrip()
    if as_json:
        choices = {"scheduler": asked.scheduler, "runtime": runtime, "mpi": job.launch.image.mpi}
        options.print_json({**choices, "script": script})
    else:
        sys.stdout.buffer.write(os.fsencode(f"{script}\n"))
