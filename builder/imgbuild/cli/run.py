from typing import Annotated

import typer

from imgbuild.cli import options
from imgbuild.cli.building import Building, Subject, refuse_both
from imgbuild.cli.command import WithCommand
from imgbuild.cli.job_options import LaunchOptions
from imgbuild.cli.options import option
from imgbuild.cli.variants import Variant

IMAGES = "A .sqsh, a SIF, an image's name, or a SOURCE as for convert. Default: the variant."


class Parser(WithCommand):
    usage = "[IMAGE | --variant NAME] [OPTIONS] [-- COMMAND...]"


def run(
    typed: typer.Context,
    chosen: Variant,
    naming: options.Naming,
    caching: options.Caching,
    building: Building,
    asked: LaunchOptions,
    name: Annotated[str | None, typer.Argument(help=IMAGES, metavar="IMAGE")] = None,
    runtime: Annotated[
        str, option("runtime", "auto, docker, podman, apptainer, enroot or namespace.", "NAME")
    ] = "auto",
    groups: Annotated[
        list[str] | None, option("group", "Add a dependency group of the project, for this run.", "NAME")
    ] = None,
    platform: options.Platform = None,
    compression: options.Compression = "gzip",
) -> None:
    """Run a command, or a shell, in an image, in the current directory. A variant is built if it is out of date.

    Example: imgbuild run --variant mpich-glvnd -- mpiexec -n 2 mpi-selftest
    """
    from imgbuild.cli.display import display
    from imgbuild.run.run import check, run

    refuse_both(typed, name)
    launch = asked.launch(typed.meta["command"])
    check(launch, runtime)
    subject, progress = Subject(name, chosen, naming, caching, building, compression, options.items(groups)), display()
    run(launch, subject.source(platform, progress), subject.conversion(platform), progress, runtime=runtime)
