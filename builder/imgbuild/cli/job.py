import os
import sys
from typing import Annotated

import typer

from imgbuild.cli import options
from imgbuild.cli.command import WithCommand
from imgbuild.cli.jobs import JobOptions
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
    from imgbuild.cli.display import Lines
    from imgbuild.cluster import job
    from imgbuild.cluster.image import locate
    from imgbuild.cluster.request import absolute, parse_options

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
    image, progress = locate(name), Lines()
    runtime = job.runtime_for(image, asked.scheduler, asked.runtime)
    request = asked.request(image, command or ["bash"], runtime=runtime, others=others, resolve=absolute)
    for path in [*filter(None, [request.stage]), *(bind.source for bind in request.binds)]:
        if not path.exists():
            progress.warn(f"there is no {path} on this machine")
    request = job.with_image_needs(request, asked.scheduler, asked.mpi, progress)
    script = job.render(request, asked.scheduler, interactive=interactive)
    if as_json:
        choices = {"scheduler": asked.scheduler, "runtime": request.runtime, "mpi": request.image.mpi}
        options.print_json({**choices, "script": script})
    else:
        sys.stdout.buffer.write(os.fsencode(f"{script}\n"))
