"""`jobs rerun`: a new job from an old one's script, image, project and variables."""

import itertools
import secrets
from collections.abc import Sequence
from dataclasses import replace

from imgbuild.cluster.record import Entry, now, remember, this_machine
from imgbuild.errors import Error, bad_input
from imgbuild.jobs.find import Chosen
from imgbuild.jobs.state import ONLY


def rerun(chosen: Chosen, *, only_failed: bool, keep: int) -> Entry:
    entry, remote = chosen.job.entry, chosen.remote
    tasks = [task for task in chosen.job.tasks if task.has_failed or not only_failed]
    if not tasks:
        raise bad_input(f"no task of job {chosen.name} has failed", advice="Without --failed, all run again.")
    at_once = "".join((entry.record.array or "").partition("%")[1:])
    array = "" if tasks[0].index == ONLY else as_ranges([int(task.index) for task in tasks]) + at_once
    record = replace(
        entry.record,
        id=secrets.token_hex(8),
        submitted=now(),
        machine=this_machine(),
        array=array or None,
        rerun_of=entry.job,
    )
    words = [entry.directory, record.id, record.login_cluster, str(keep >> 10), entry.record.id, record.text(), array]
    if not (answer := remote.call("rerun", *words, doing="submit the job")):
        source = (
            f"Its code was commit {record.commit}{', with changes' if record.changes else ''}. "
            if record.commit
            else ""
        )
        raise Error(
            f"the image or the files of job {entry.job} have been removed from {remote.name}",
            advice=f"{source}Submit it anew.",
        )
    remember(new := Entry(answer[0], answer[1], entry.host, entry.directory, record))
    return new


def as_ranges(numbers: Sequence[int]) -> str:
    runs = [
        [number for _, number in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
