"""`imgbuild submit`: send a site the image, the data and the project, and queue the job."""

import contextlib
import datetime
import itertools
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from imgbuild.cluster import transfer
from imgbuild.cluster.record import MAX_CHANGES, Entry, Record, now, remember, this_machine, without_values
from imgbuild.cluster.site import Site
from imgbuild.cluster.transfer import Parcel
from imgbuild.errors import Error, bad_input
from imgbuild.launch import script
from imgbuild.oci.reference import Reference
from imgbuild.progress import Progress
from imgbuild.schedulers import slurm
from imgbuild.schedulers.job import Job
from imgbuild.system import cache, git

LOGS = (("-o", "--output"), ("-e", "--error"))


@dataclass(frozen=True)
class Submitted:
    job: str
    host: str | None
    cluster: str  # Only if the job went to another than the login node's own.
    runtime: str
    image: str  # The file that no other version has: the top, if there is one.
    lower: str | None  # What that top goes over.
    log: str
    results: str
    sent: int  # In bytes.

    @classmethod
    def of(cls, entry: Entry, *, sent: int) -> "Submitted":
        record = entry.record
        places = _places(record.log, record.results, entry.job, is_array=bool(record.array))
        return cls(entry.job, entry.host, entry.cluster, record.runtime, record.image, record.lower, *places, sent)


def on_site(
    job: Job, site: Site, project: Parcel | None, progress: Progress, *, remember: bool = True
) -> tuple[Job, list[Parcel]]:
    """Return the job with the cluster's paths for its image and its staged data, and all that must be there."""
    launch, image, parcels = job.launch, job.launch.image, []
    if isinstance(image.location, Path):
        image.require_shell()
        if image.platform and not site.platform.accepts(image.platform):
            progress.warn(f"the image is for {image.platform}, and {site.remote.name} is {site.platform}")
        parcels.append(transfer.image_parcel(image.location, job.name, image.kind, progress, remember=remember))
        image = replace(image, location=site.directory / parcels[-1].path, immutable=True)
        if image.top:
            parcels.append(transfer.image_parcel(image.top, job.name, "top", progress, remember=False))
            image = replace(image, top=site.directory / parcels[-1].path)
    elif isinstance(image.location, Reference) and (image.by_digest or image.location.digest):
        image = replace(image, location=image.by_digest or image.location, immutable=True)
    elif isinstance(image.location, Reference):
        progress.warn(f"the job runs whatever {image.location} is when it starts")
    if stage := launch.stage:
        parcels.append(transfer.data_parcel(stage))
        launch = replace(launch, stage=site.directory / parcels[-1].path / ("" if stage.is_dir() else stage.name))
    if project:
        parcels.append(project)
        launch = replace(launch, project=site.directory / project.path)
    return replace(job, launch=replace(launch, image=image, parent=site.paths.directory)), parcels


def submit(job: Job, parcels: Sequence[Parcel], site: Site, progress: Progress, *, root: Path, keep: int) -> Submitted:
    """`root` is the project's directory, and `keep` how many bytes may stay on the cluster for jobs that have ended."""
    remote, store, token = site.remote, str(site.directory), secrets.token_hex(8)
    # The scheduler would record the values of the environment that it is called in.
    moved = [name for name, value in job.launch.env.items() if value is None and not slurm.NEEDS.fullmatch(name)]
    values, file = script.values(job.launch), site.directory / "variables" / token
    launch = replace(job.launch, record=site.directory / "records" / token, downloads=site.directory / "cache")
    job = replace(job, launch=replace(launch, values_file=file if values or moved else None))
    asked, record = slurm.arguments(job), _record(job, site, token, root)
    if "%" in str(site.paths.directory):  # Slurm would put it before a log's relative name, and then look for patterns.
        asked += (f"{names[1]}={_in_directory(name, job, site)}" for names in LOGS if (name := job.option(*names)))
    try:
        sent = transfer.send_all(parcels, site, token, keep, progress)
        _check_top(job, site)
    except Error:
        with contextlib.suppress(Error):
            remote.call("abandon", store, token, doing="clean up")
        raise
    arguments = [store, token, site.cluster, str(keep >> 10), record.text(), slurm.batch_text(job), values]
    arguments += [str(site.paths.directory), " ".join(moved), *asked]
    number, cluster = remote.call("submit", *arguments, doing="submit the job")
    entry = Entry(number, cluster, remote.host, store, record)
    try:
        remember(entry)
    except (Error, OSError) as error:
        progress.warn(f"`imgbuild jobs` will need --host or --remote-dir to find this job: {error}")
    return Submitted.of(entry, sent=sent)


def _record(job: Job, site: Site, token: str, root: Path) -> Record:
    launch, image, commit = job.launch, job.launch.image, git.revision(root)
    return Record(
        token,
        submitted=now(),
        machine=this_machine(),
        project=str(root),
        command=list(launch.command),
        options=list(map(without_values, slurm.arguments(job))),
        variables=list(launch.env),
        array=job.resources.array or job.option("-a"),
        sweep=launch.sweep.axes,
        resume=launch.resume,
        runtime=job.runtime,
        image_id=image.id,
        image=str(image.top or image.location),
        lower=str(image.location) if image.top else None,
        files=str(launch.project) if launch.project else None,
        stage=str(launch.stage) if launch.stage else None,
        binds=[f"{bind.source}:{bind.target}{':ro' * bind.read_only}" for bind in launch.binds],
        commit=commit or None,
        changes=git.changes(root)[:MAX_CHANGES] if commit else None,
        login_cluster=site.cluster,
        logs=_log_patterns(job, site),
        log=_log_pattern(job, site),
        results=_results_pattern(job, site),
    )


class NoTop(Error):
    """The site cannot put a top over an image."""


def _verdict_key(site: Site, runtime: str) -> str:
    return f"takes a top {site.remote.name} {site.directory} {runtime} {datetime.date.today()}"


def refuses_tops(site: Site, runtime: str) -> bool:
    """Whether a trial today has shown that this runtime cannot put a top over an image there."""
    return cache.read_record("checks", _verdict_key(site, runtime)) is False


def _check_top(job: Job, site: Site) -> None:
    image, key = job.launch.image, _verdict_key(site, job.runtime)
    if image.top and not cache.read_record("checks", key):
        trial = job.runtime, str(image.location), str(image.top), image.id, "".join(image.removed[:1])
        works = bool(site.remote.call("takes_top", *trial, doing="try the image"))
        with contextlib.suppress(Error):
            cache.write_record("checks", key, works)
        if not works:
            raise NoTop(f"{job.runtime} allows no overlay on {site.remote.name}")


def check_places(job: Job, site: Site) -> None:
    """Slurm would queue a job that cannot open its log, and then fail it without a word."""

    def fixed(pattern: str) -> str:
        """Return the directories before the first name that has a number in it."""
        names = itertools.takewhile(lambda name: "%" not in name.replace("%%", ""), pattern.split("/"))
        return "/".join(names).replace("%%", "%")

    if (count := job.launch.sweep.size) > 1 and count > site.max_array:
        summary = f"this sweep has {count:,} tasks, and {site.remote.name} allows {site.max_array:,} in an array"
        raise bad_input(summary, advice="Split it into several submissions, each with some of one name's values.")
    for names in LOGS:
        directory = fixed(_in_directory(name, job, site).rpartition("/")[0]) if (name := job.option(*names)) else ""
        is_ours = not directory or site.directory.is_relative_to(directory)
        if not is_ours and not site.remote.call("has", "/", directory, doing="look"):
            raise bad_input(f"{names[1]}: there is no {site.remote.place(Path(directory))}, and Slurm will not make it")
    results = "" if job.launch.setup else fixed(job.launch.results or "")
    if results and not site.remote.call("can_make", results, doing="look"):
        raise bad_input(f"--results: you cannot make or write the directory {site.remote.place(Path(results))}")


def logs_to_follow(job: Job, site: Site) -> list[str]:
    """Return follow.sh's last four arguments. Jobs add to a log, so the old part of a fixed one is skipped."""
    patterns = _log_patterns(job, site)
    fixed = [pattern.replace("%%", "%") if "%" not in pattern.replace("%%", "") else "" for pattern in patterns]
    is_kept = any(fixed) and job.option("--open-mode") != "truncate"
    return [*patterns, *(site.remote.call("sizes", *fixed, doing="look") if is_kept else ["0", "0"])]


def places_of(job: Job, site: Site, number: str) -> tuple[str, str]:
    """Return the log and the results."""
    return _places(_log_pattern(job, site), _results_pattern(job, site), number, is_array=job.is_array)


def _places(log: str, results: str, number: str, *, is_array: bool) -> tuple[str, str]:
    known = {"%": "%", "A": number} | ({} if is_array else {"j": number})
    return _filled_in(log, known, "AajJNnstux"), _filled_in(results, known, "Aaj")


def _log_patterns(job: Job, site: Site) -> list[str]:
    return [_in_directory(name, job, site) if (name := job.option(*names)) else "" for names in LOGS]


def _log_pattern(job: Job, site: Site) -> str:
    return _in_directory(job.option(*LOGS[0]) or ("slurm-%A_%a.out" if job.is_array else "slurm-%j.out"), job, site)


def _in_directory(pattern: str, job: Job, site: Site) -> str:
    directory = site.paths.path(job.option("-D", "--chdir") or ".")
    return os.path.normpath(Path(str(directory).replace("%", "%%"), pattern))


def _results_pattern(job: Job, site: Site) -> str:
    """Return the results directory with % patterns, by the rules of plan_job in job.sh."""
    own, pattern = "job-%A_%a" if job.is_array else "job-%j", job.launch.results
    if not pattern:
        return f"{str(site.paths.directory).replace('%', '%%')}/{own}"
    is_shared = job.is_array and not re.search(r"%\d*[ja]", pattern.replace("%%", ""))
    return f"{pattern}/{own}" if is_shared else pattern


def _filled_in(pattern: str, known: Mapping[str, str], letters: str) -> str:
    """Fill in what is known of a name. A * stands for the rest of these `letters`."""
    return re.sub(
        rf"%(\d*)([%{letters}])", lambda m: known[m[2]].zfill(int(m[1] or 0)) if m[2] in known else "*", pattern
    )
