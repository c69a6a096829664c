"""What `submit --dry-run` prints."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from imgbuild import shell
from imgbuild.cli import options
from imgbuild.cli.display import size, table
from imgbuild.cluster.project import Project
from imgbuild.cluster.site import Site
from imgbuild.cluster.submit import places_of
from imgbuild.cluster.transfer import Parcel
from imgbuild.schedulers import slurm
from imgbuild.schedulers.job import Job

MAX_NAMES = 12


def preview(
    job: Job, parcels: Sequence[Parcel], site: Site, project: Project | None, *, image: str, as_json: bool
) -> None:
    """`image` says what would be done to make the image's file, if it has none yet."""
    launch, place = job.launch, site.remote.place
    there = [bool(site.remote.call("has", str(site.directory), parcel.path, doing="look")) for parcel in parcels]
    facts: dict[str, Any] = {
        "host": site.remote.host,
        "runtime": job.runtime,
        "image": image or str(launch.image.location),
        "send": [parcel.what for parcel, is_there in zip(parcels, there, strict=True) if not is_there],
        "present": [parcel.what for parcel, is_there in zip(parcels, there, strict=True) if is_there],
        "project": project and str(project.root),
        "files": list(map(str, project.sizes)) if project else [],
        "left_out": list(map(str, project.left_out)) if project else [],
        "options": slurm.arguments(job),
        "variables": list(launch.env),
        "command": list(launch.command),
        "workdir": launch.workdir and str(site.paths.path(launch.workdir)),
        **dict(zip(("log", "results"), places_of(job, site, "N"), strict=True)),
    }
    if as_json:
        options.print_json(facts)
        return
    rows = {"image": facts["image"]}
    if project:
        rows["project"] = f"{project.root}: {len(project.sizes):,} files, {size(sum(project.sizes.values()))}"
        rows["  with"], rows["  without"] = (
            _first_names([path.parts[0] for path in project.sizes]),
            _first_names(project.left_out),
        )
    rows |= {
        "to send": ", ".join([*(["the image's changes"] if image else []), *facts["send"]]) or "nothing",
        "there already": ", ".join(facts["present"]),
        "sbatch": shell.join(facts["options"]),
        "variables": " ".join(facts["variables"]),
        "command": shell.join(launch.command),
        "starts in": place(facts["workdir"]) if facts["workdir"] else "the job's own directory",
        "log": place(facts["log"]),
        "results": place(facts["results"]),
    }
    print(f"Would submit a job on {site.remote.name}, under {job.runtime}")
    print("\n".join(table([[f"  {name}", text] for name, text in rows.items() if text])))


def _first_names(paths: Sequence[Path | str]) -> str:
    names = list(dict.fromkeys(map(str, paths)))
    return " ".join(names[:MAX_NAMES]) + (f" and {len(names) - MAX_NAMES} more" if len(names) > MAX_NAMES else "")
