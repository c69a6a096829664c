"""`imgbuild submit`: find out what a site has, send it the image and the data, and queue the job."""

import contextlib
import os
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from imgbuild.cluster import slurm, transfer
from imgbuild.cluster.image import file_name
from imgbuild.cluster.remote import Remote
from imgbuild.cluster.request import Request, absolute
from imgbuild.errors import Error, check_choice
from imgbuild.oci.platform import Platform, parse_platform
from imgbuild.progress import Progress


@dataclass(frozen=True)
class Site:
    remote: Remote
    home: Path
    directory: Path  # Where images and data are kept.
    platform: Platform
    cluster: str
    runtimes: list[str]  # The preferred one comes first.

    @property
    def workdir(self) -> Path:
        """Where jobs are submitted from."""
        return self.directory if self.remote.host else Path.cwd()

    def path(self, given: str | Path) -> Path:
        """Make a path on the cluster absolute."""
        first, *rest = Path(given).parts or (".",)
        return absolute(self.home.joinpath(*rest) if first == "~" else self.workdir / given)

    def runtime(self, asked: str | None, kind: str | None) -> str:
        """Choose the runtime. `kind` is that of the image's file, if it has one already."""
        if asked is not None:
            check_choice("runtime", asked, ("pyxis", "apptainer"))
            return asked  # It may be on the compute nodes alone.
        if usable := [name for name in self.runtimes if (name, kind) != ("pyxis", "sif")]:
            return usable[0]
        if self.runtimes:
            advice = "Give it the .sqsh or the variant. If the compute nodes have Apptainer, pass --runtime apptainer."
            raise Error(f"{self.remote.name} has only pyxis, which cannot run a SIF", advice=advice)
        advice = "If the compute nodes have Apptainer, pass --runtime apptainer, and load its module with --setup."
        raise Error(f"{self.remote.name} has neither pyxis nor Apptainer nor SingularityCE", advice=advice)


@dataclass(frozen=True)
class Submitted:
    job: str
    host: str | None
    cluster: str  # Only if the job went to another than the login node's own.
    runtime: str
    image: str
    log: str
    results: str
    sent: int  # In bytes.


def survey(remote: Remote, directory: str | None) -> Site:
    home, found, machine, cluster, runtimes = remote.call("survey", directory or "", doing="submit", login=True)
    return Site(remote, Path(home), absolute(found), parse_platform(machine), cluster, runtimes.split())


def submit(request: Request, site: Site, progress: Progress, *, name: str) -> Submitted:
    """In `request`, the image and the staged data are on this machine, and other paths are the site's."""
    remote, token, image, parcels = site.remote, secrets.token_hex(8), request.image, []
    if isinstance(image.location, Path):
        if image.platform and not site.platform.accepts(image.platform):
            progress.warn(f"the image is for {image.platform}, and {remote.name} is {site.platform}")
        parcels.append(transfer.image_parcel(image.location, file_name(name), image.kind))
        image = replace(image, location=site.directory / parcels[-1].path, immutable=True)
    elif image.by_digest or image.location.digest:
        image = replace(image, location=image.by_digest or image.location, immutable=True)
    else:
        progress.warn(f"the job runs whatever {image.location} is when it starts")
    _warn_of_local_files(request.command, site, progress)
    if stage := request.stage:
        parcels.append(transfer.data_parcel(stage))
        request = replace(request, stage=site.directory / parcels[-1].path)
    options = (("--job-name", file_name(name)), *request.options)  # Of two, sbatch takes the last.
    request = replace(request, image=image, options=options, results_parent=site.workdir)
    script = slurm.batch_script(request)
    try:
        sent = sum(transfer.send(parcel, remote, site.directory, token, progress) for parcel in parcels)
        arguments = [str(site.directory), token, site.cluster, str(site.workdir), script]
        job, cluster = remote.call("submit", *arguments, doing="submit the job", login=True)
    except Error:
        with contextlib.suppress(Error):
            remote.call("abandon", str(site.directory), token, doing="clean up")
        raise
    log, results = _log(request, site), _results(request, site)
    paths = {"log": _with_numbers(log, job, request), "results": _with_numbers(results, job, request)}
    return Submitted(job, remote.host, cluster, request.runtime, image=str(image.location), sent=sent, **paths)


def _warn_of_local_files(command: Sequence[str], site: Site, progress: Progress) -> None:
    """`run` has the current directory, so a command that works there may name a file that the job will not have."""
    relative = (word for word in command if site.remote.host and re.fullmatch(r"[^/]+[./].*", word))
    word = next(filter(os.path.isfile, relative), None)
    if word and not site.remote.call("has", str(site.workdir), word, doing="look"):
        progress.warn(
            f"the job starts in {site.remote.place(site.workdir)}, which has no {word}. "
            "Name its path in the image, or send it with --stage."
        )


def _log(request: Request, site: Site) -> str:
    named = [value for name, value in request.options if name in ("-o", "--output") and value]
    default = "slurm-%A_%a.out" if request.is_array else "slurm-%j.out"
    return os.path.normpath(Path(str(site.workdir).replace("%", "%%"), named[-1] if named else default))


def _results(request: Request, site: Site) -> str:
    """As slurm.sh names the directory."""
    own = "job-%A_%a" if request.is_array else "job-%j"
    if not request.results:
        return f"{str(site.workdir).replace('%', '%%')}/{own}"
    pattern = slurm.results_pattern(request.results)
    is_shared = request.is_array and not re.search(r"%\d?[ja]", pattern.replace("%%", ""))
    return f"{pattern}/{own}" if is_shared else pattern


def _with_numbers(pattern: str, job: str, request: Request) -> str:
    """Fill in what is known of a name. A * stands for the rest."""
    known = {"%": "%", "A": job} | ({} if request.is_array else {"j": job})
    return re.sub(
        r"%(\d*)([%AajJNnstux])", lambda m: known[m[2]].zfill(int(m[1] or 0)) if m[2] in known else "*", pattern
    )
