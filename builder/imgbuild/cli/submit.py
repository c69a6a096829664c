import contextlib
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from imgbuild.cli import options
from imgbuild.cli.building import Building, Subject, refuse_both
from imgbuild.cli.command import WithCommand
from imgbuild.cli.job_options import JobOptions
from imgbuild.cli.options import option
from imgbuild.cli.run import IMAGES
from imgbuild.cli.sites import Destination, with_site
from imgbuild.cli.variants import Variant
from imgbuild.errors import bad_input

if TYPE_CHECKING:
    from imgbuild.cluster.project import Project
    from imgbuild.cluster.transfer import Parcel
    from imgbuild.launch import Launch
    from imgbuild.launch.given import Paths
    from imgbuild.launch.image import LaunchImage
    from imgbuild.launch.sweep import Sweep
    from imgbuild.plan import Plan
    from imgbuild.progress import Progress
    from imgbuild.schedulers.job import Job
    from imgbuild.sources import Source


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
    sweep: Annotated[
        list[str] | None,
        typer.Option(help="One task for each value of {NAME} in the command.", metavar="NAME=A,B|0..4"),
    ] = None,
    resume: Annotated[
        int | None,
        typer.Option(help="Signal the command before the time limit, and queue it again.", metavar="TIMES", min=0),
    ] = None,
    dry_run: Annotated[bool, option("dry-run", "Say what would be sent and queued, and change nothing.")] = False,
    platform: Annotated[str | None, option("platform", "Default: the login node's.", "PLATFORM")] = None,
    compression: options.Compression = "gzip",
    as_json: options.Json = False,
) -> None:
    """Build if needed, send a cluster what has changed, and submit a job. Other options go to sbatch.

    Example: imgbuild submit --host login.example.org --gpus 1 --follow -- python train.py
    """
    from imgbuild import schedulers
    from imgbuild.cli.display import display
    from imgbuild.cli.preview import preview
    from imgbuild.cli.submitted import report
    from imgbuild.cluster import lacking
    from imgbuild.cluster.project import in_own_directory, parcel, project_root
    from imgbuild.cluster.site import visit
    from imgbuild.cluster.submit import NoTop, check_places, logs_to_follow, on_site, refuses_tops, submit
    from imgbuild.launch.image import file_name
    from imgbuild.launch.sweep import parse_sweep
    from imgbuild.schedulers import slurm
    from imgbuild.schedulers.needs import with_image_needs
    from imgbuild.sources import file_kind
    from imgbuild.system import cache

    name, others = _split_image(words or [])
    refuse_both(typed, name)
    to, asked, of_site = with_site(to, asked, chosen.recipe)
    others, command, progress = [*of_site, *others], typed.meta["command"], display()
    subject = Subject(name, chosen, naming, caching, building, compression)

    # Mistakes come to light before ssh asks for a second factor.
    grid, keep = parse_sweep(sweep or (), command), to.kept_bytes
    asked = _as_array(asked, grid, others)

    def job_for(paths: "Paths | None") -> "Job":
        job = asked.job(command, others, paths)
        job = replace(job, launch=replace(job.launch, sweep=grid))
        return job if resume is None else slurm.with_resume(job, resume)

    trial = job_for(None)
    _check(asked, trial.launch)
    with contextlib.ExitStack() as stack:
        inherited = [variable for variable, value in trial.launch.env.items() if value is None]
        reach_site = stack.enter_context(visit(to.host, to.remote_dir, inherited))
        plan = subject.plan(platform) if name is None else None
        source = subject.source(platform, progress) if name is not None else None
        has_workdir = bool(asked.workdir or trial.option("-D", "--chdir"))
        project = None if has_workdir else _project(subject, plan, asked, trial.launch, is_local=not to.host)
        starts_in_own = bool(project or (to.host and not has_workdir))
        if starts_in_own:
            lacking.check_project(in_own_directory(trial.launch, project), project, progress)
        place = stack.enter_context(cache.scratch()) / "project" if project and not dry_run else None
        copy = parcel(project, place) if project else None

        site = reach_site()
        job = job_for(site.paths)
        launch = lacking.with_fallbacks(job.launch, site)
        if starts_in_own:
            launch = in_own_directory(launch, project)
        elif asked.workdir:
            lacking.check_workdir(launch, site, progress)
        check_places(replace(job, launch=launch), site)
        kind = file_kind(source.name) if source else None
        runtime = schedulers.runtime_for(kind or "", "slurm", site.runtime(asked.runtime, kind))
        platform = platform or str(site.platform)

        label = f"{plan.name}-{plan.variant}" if plan else _job_label(source.name if source else "")
        job = replace(job, launch=launch, runtime=runtime, name=file_name(label))
        if dry_run and not (source and _is_ready(source.name)):
            work = "converted" if source or subject.is_built(platform) else "built and converted"
            to_do = f"{source.name if source else label}, {work} first"
            preview(*on_site(job, site, copy, progress, remember=False), site, project, image=to_do, as_json=as_json)
            return
        source = source or subject.source(platform, progress)

        def with_image(*, whole: bool) -> "tuple[Job, list[Parcel]]":
            if whole:
                progress.note(f"{runtime} allows no overlay on {site.remote.name}, so each version is a whole file")
            image = _image(source, subject, stack, runtime=runtime, platform=platform, whole=whole, progress=progress)
            ready = with_image_needs(replace(job, launch=replace(launch, image=image)), asked.mpi, progress, platform)
            return on_site(ready, site, copy, progress, remember=not dry_run)

        ready, parcels = with_image(whole=not _is_ready(source.name) and refuses_tops(site, runtime))
        if dry_run:
            preview(ready, parcels, site, project, image="", as_json=as_json)
            return
        logs = logs_to_follow(ready, site) if follow else None
        root = project.root if project else project_root(chosen.recipe) or Path.cwd().resolve()
        try:
            submitted = submit(ready, parcels, site, progress, root=root, keep=keep)
        except NoTop:
            submitted = submit(*with_image(whole=True), site, progress, root=root, keep=keep)
        report(submitted, site.remote, logs, as_json=as_json)


def _as_array(asked: JobOptions, grid: "Sweep", others: list[str]) -> JobOptions:
    if not grid.axes:
        return asked
    if not re.fullmatch(r"(%\d+)?", asked.array or "") or any(word.startswith("-a") for word in others):
        raise bad_input("--sweep numbers the tasks itself", advice="To run at most 4 at once, pass --array %4.")
    return replace(asked, array=f"0-{grid.size - 1}{asked.array or ''}")


def _split_image(words: list[str]) -> tuple[str | None, list[str]]:
    """After an option for sbatch, a word is that option's value, unless it is plainly an image."""
    from imgbuild.sources import file_kind

    if words and not words[0].startswith("-"):
        return words[0], words[1:]
    if len(words) > 1 and (file_kind(words[-1]) or words[-1].startswith("docker://")):
        return words[-1], words[:-1]
    return None, words


def _check(asked: JobOptions, launch: "Launch") -> None:
    if asked.scheduler != "slurm":
        raise bad_input("submit needs Slurm", advice="`imgbuild job --scheduler htcondor` writes a submit file.")
    if not launch.command:
        raise bad_input("say what to run, after --", advice="For example: imgbuild submit --host HOST -- mpi-selftest")
    if launch.stage and not launch.stage.exists():
        advice = "It is sent from this machine. For data that is on the cluster, use --bind DIR:/dataset."
        raise bad_input(f"--stage: there is no {launch.stage}", advice=advice)


def _project(
    subject: Subject, plan: "Plan | None", asked: JobOptions, launch: "Launch", *, is_local: bool
) -> "Project | None":
    from imgbuild.cluster.project import project_root, select
    from imgbuild.recipe.lock import project_directory
    from imgbuild.system import places

    if not (root := project_directory(plan.recipe).resolve() if plan else project_root(subject.chosen.recipe)):
        return None
    if places.home().resolve().is_relative_to(root):  # It has the user's keys.
        return None
    named = [*filter(None, [launch.stage]), *(asked.env_file or ()), *subject.build_options().secret_files()]
    named += (Path(bind.target) for bind in launch.binds if not bind.target.startswith("/"))
    named += filter(None, [launch.home] if is_local else [])
    return select(root, [*named, *([Path(subject.name)] if subject.name else [])])


def _is_ready(source: str) -> bool:
    """Whether a job takes this SOURCE as it is. The nodes pull one that is in a registry."""
    from imgbuild.sources import file_kind

    return source.startswith("docker://") or bool(file_kind(source))


def _job_label(source: str) -> str:
    from imgbuild.schedulers.needs import locate

    return locate(source).name if _is_ready(source) else source.rpartition("/")[2]


def _image(
    source: "Source",
    subject: Subject,
    stack: contextlib.ExitStack,
    *,
    runtime: str,
    platform: str,
    whole: bool,
    progress: "Progress",
) -> "LaunchImage":
    from imgbuild import runtimes
    from imgbuild.schedulers.needs import locate

    if _is_ready(source.name):
        return locate(source.name)
    kind, conversion = runtimes.on_nodes(runtime).KINDS[0], subject.conversion(platform)
    parts = stack.enter_context(conversion.parts(source, kind, progress, whole=whole))
    return replace(locate(str(parts.lower)), top=parts.top)
