"""What a command has here and would lack as a job. Each is found before anything is queued."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from imgbuild.cluster.project import Project
from imgbuild.cluster.site import Site
from imgbuild.errors import bad_input, shown, suggest
from imgbuild.launch import Launch
from imgbuild.launch.command import named_files
from imgbuild.launch.given import absolute
from imgbuild.progress import Progress

SET_BY_SCHEDULER = re.compile(r"SLURM\w+|\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|TMPDIR|HOSTNAME")


def with_fallbacks(launch: Launch, site: Site) -> Launch:
    """A variable without a value takes the cluster's, or else ours. Ours are sent only if the cluster has none."""
    for name in site.unset:
        if name not in os.environ and not launch.setup and not SET_BY_SCHEDULER.fullmatch(name):
            where = f"neither you nor {site.remote.host} has a" if site.remote.host else "you have no"
            raise bad_input(f"--env {name}: {where} variable of that name", advice=f"Write --env {name}=VALUE.")
    return replace(launch, fallbacks={name: os.environ[name] for name in site.unset if name in os.environ})


def check_project(launch: Launch, project: Project | None, progress: Progress) -> None:
    """For a job that starts in its own directory, which has the project, or else nothing."""
    here = Path.cwd()
    visible = project.root if project and here.is_relative_to(project.root) else None

    def has(path: Path) -> bool:
        return bool(project and visible and not path.is_absolute() and project.has(path))

    if project:
        advice = "The job gets the project's files by their relative paths, without what git ignores."
    else:
        advice = "No project is sent, since that needs a recipe in a directory other than your home."
    advice += " Send others with --stage, or copy them into the image."
    _check(launch, has, progress, advice=advice, may_stop=True)
    _check_spelling(launch, project.root / launch.subdirectory if project else here)
    links = (project.root / name for name in project.sizes if (project.root / name).is_symlink()) if project else ()
    if project and (broken := [shown(link) for link in links if link.exists() and _leads_away(link, project, launch)]):
        progress.warn(f"these links lead to what is not sent: {', '.join(broken[:5])}{' ...' * (len(broken) > 5)}")


def _check_spelling(launch: Launch, start: Path) -> None:
    """Python looks for a script in no other place, and nothing has run yet that could write it."""
    program, script = (*launch.command, "", "")[:2]
    if not re.fullmatch(r"(.*/)?python[\d.]*", program) or not re.fullmatch(r"\w[\w/-]*\.py", script):
        return
    is_mounted = any(Path(script).is_relative_to(bind.target) for bind in launch.binds)
    if not ((start / script).exists() or is_mounted or launch.results or launch.setup):
        nearby = [str(path.relative_to(start)) for path in (start / script).parent.glob("*.py")]
        advice = suggest(script, nearby, "That directory has") or "A script of the image's needs its whole path."
        raise bad_input(f"there is no {script}", advice=advice)


def _leads_away(link: Path, project: Project, launch: Launch) -> bool:
    mounted = [*filter(None, [launch.stage]), *(Path(bind.target) for bind in launch.binds)]
    return not project.has(link) and not any(link.resolve().is_relative_to(path.resolve()) for path in mounted)


def check_workdir(launch: Launch, site: Site, progress: Progress) -> None:
    """For a job that starts in a directory of the cluster's. What --setup does there is not known."""
    workdir = site.paths.path(launch.workdir or ".")

    def has(path: Path | str) -> bool:
        if Path(path).is_absolute() and not Path(path).is_relative_to(workdir):
            return False
        return bool(site.remote.call("has", "/", str(workdir / path), doing="look"))

    if not launch.setup and not has("."):
        raise bad_input(f"--workdir: there is no {site.remote.place(workdir)}")
    advice = f"It starts in {site.remote.place(workdir)}. Without --workdir, the project is sent."
    _check(launch, has, progress, advice=advice, may_stop=not launch.setup)


def _check(launch: Launch, has: Callable[[Path], bool], progress: Progress, *, advice: str, may_stop: bool) -> None:
    here, others = Path.cwd(), []
    mounted = [Path(bind.target) for bind in launch.binds]
    mounted += [Path(os.path.relpath(launch.stage_inside, launch.subdirectory))] if launch.stage_inside else []
    for named in named_files(launch.command):
        path = Path(os.path.normpath(named.path))
        # Any other path means the image's, since `run` would not have it either.
        is_ours = here in absolute(path).parents or not path.is_absolute()
        if not is_ours or path == Path() or any(path.is_relative_to(target) for target in mounted) or has(path):
            continue
        if named.is_run and may_stop:
            raise bad_input(f"the job would not have {named.path}", advice=advice)
        others.append(named.path)
    if others:
        progress.warn(f"these exist here, and will not when the job starts: {', '.join(dict.fromkeys(others))}")
