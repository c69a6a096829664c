import contextlib
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from imgbuild.cli import options
from imgbuild.cli.building import Building, Subject, refuse_both
from imgbuild.cli.command import WithCommand
from imgbuild.cli.jobs import JobOptions
from imgbuild.cli.options import option
from imgbuild.cli.run import IMAGES
from imgbuild.cli.sites import Destination, with_site
from imgbuild.cli.variants import Variant
from imgbuild.errors import bad_input

if TYPE_CHECKING:
    from imgbuild.cluster.image import JobImage
    from imgbuild.cluster.submit import Site, Submitted
    from imgbuild.progress import Progress


class Parser(WithCommand):
    usage = "[IMAGE | --variant NAME] [OPTIONS] -- COMMAND..."
    ignore_unknown_options = True


def submit(
    typed: typer.Context,
    to: Destination,
    asked: JobOptions,
    chosen: Variant,
    naming: options.Naming,
    caching: options.Caching,
    building: Building,
    words: Annotated[list[str] | None, typer.Argument(help=IMAGES, metavar="IMAGE")] = None,
    follow: Annotated[bool, option("follow", "Show the job's log, and exit as the job does.")] = False,
    platform: Annotated[str | None, option("platform", "Default: the login node's.", "PLATFORM")] = None,
    compression: options.Compression = "gzip",
    as_json: options.Json = False,
) -> None:
    """Build if needed, send what has changed to a cluster, and submit a job. Other options go to sbatch.

    Example: imgbuild submit --host login.example.org --gpus 1 --follow -- python /app/train.py
    """
    from imgbuild.cli.display import display
    from imgbuild.cluster import job, remote
    from imgbuild.cluster.image import JobImage
    from imgbuild.cluster.request import absolute
    from imgbuild.cluster.submit import submit, survey
    from imgbuild.sources import file_kind

    name, others = _split_image(words or [])
    refuse_both(typed, name)
    to, asked, of_site = with_site(to, asked, chosen.recipe)
    others, command, progress = [*of_site, *others], typed.meta["command"], display()
    subject = Subject(name, chosen, naming, caching, building, compression)

    # Mistakes come to light before ssh asks for a second factor.
    trial = asked.request(JobImage("sif", Path()), command, runtime="", others=others, resolve=absolute)
    _check(asked, command, trial.stage)
    plan = subject.plan(platform) if name is None else None
    source = subject.source(platform, progress) if name is not None else None

    with remote.connected(to.host) as login_node, contextlib.ExitStack() as stack:
        site = survey(login_node, to.remote_dir)
        site.runtime(asked.runtime, None)  # Fail before the build.
        platform = platform or str(site.platform)
        source = source or subject.source(platform, progress)
        runtime = site.runtime(asked.runtime, file_kind(source))
        image, label = _image(source, subject, stack, runtime=runtime, platform=platform, progress=progress)
        job.runtime_for(image, "slurm", runtime)
        request = asked.request(image, command, runtime=runtime, others=others, resolve=site.path)
        request = job.with_image_needs(request, "slurm", asked.mpi, progress, platform=platform)
        submitted = submit(request, site, progress, name=f"{plan.name}-{plan.variant}" if plan else label)
        _report(submitted, site, as_json=as_json, follow=follow)
        if follow:
            try:
                raise typer.Exit(login_node.follow(submitted.job, submitted.cluster, to_stderr=as_json))
            except KeyboardInterrupt:
                progress.note(f"Job {submitted.job} goes on. To end it, run `scancel {submitted.job}` there.")
                raise


def _split_image(words: list[str]) -> tuple[str | None, list[str]]:
    """After an option for sbatch, a word is that option's value, unless it is plainly an image."""
    from imgbuild.sources import file_kind

    if words and not words[0].startswith("-"):
        return words[0], words[1:]
    if len(words) > 1 and (file_kind(words[-1]) or words[-1].startswith("docker://")):
        return words[-1], words[:-1]
    return None, words


def _check(asked: JobOptions, command: list[str], stage: Path | None) -> None:
    if asked.scheduler != "slurm":
        raise bad_input("submit needs Slurm", advice="`imgbuild job --scheduler htcondor` writes a submit file.")
    if not command:
        raise bad_input("say what to run, after --", advice="For example: imgbuild submit --host HOST -- mpi-selftest")
    if stage and not stage.exists():
        advice = "It is sent from this machine. For data that is on the cluster, use --bind DIR:/dataset."
        raise bad_input(f"--stage: there is no {stage}", advice=advice)


def _image(
    source: str, subject: Subject, stack: contextlib.ExitStack, *, runtime: str, platform: str, progress: "Progress"
) -> "tuple[JobImage, str]":
    """Return the image as the job takes it, and a name for its file. The nodes pull one that is in a registry."""
    from imgbuild.cluster.image import locate
    from imgbuild.convert.kept import held
    from imgbuild.sources import file_kind

    if source.startswith("docker://") or file_kind(source):
        image = locate(source)
        return image, image.name
    kind = "sqsh" if runtime == "pyxis" else "sif"
    file = stack.enter_context(held(lambda: subject.conversion(platform).file(source, kind, progress), progress))
    return locate(str(file)), source.rpartition("/")[2]


def _report(submitted: "Submitted", site: "Site", *, as_json: bool, follow: bool) -> None:
    from imgbuild.cli.display import size

    if as_json:
        options.print_json(asdict(submitted))
    else:
        print(f"\nSubmitted job {submitted.job} on {site.remote.name}, under {submitted.runtime}")
        print(f"  sent     {size(submitted.sent)}")
        print(f"  log      {site.remote.place(submitted.log)}")
        print(f"  results  {site.remote.place(submitted.results)}", end="\n\n" if follow else "\n")
    sys.stdout.flush()
