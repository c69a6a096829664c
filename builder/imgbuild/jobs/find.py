"""Which jobs are this project's, and where the one is that a user names."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from imgbuild.cluster.record import Entry, remembered, this_machine
from imgbuild.cluster.remote import SCRIPTS, Remote, connected
from imgbuild.errors import Error, bad_input
from imgbuild.jobs.state import JobState, Task, array_numbers, read_jobs
from imgbuild.progress import Progress
from imgbuild.schedulers import slurm

Place = tuple[str | None, str]  # A host, and a remote directory.


@contextlib.contextmanager
def logged_in(host: str | None) -> Iterator[Remote]:
    with connected(host, [*slurm.LOGIN_SCRIPTS, SCRIPTS / "records.sh"]) as remote:
        yield remote


@dataclass(frozen=True)
class Scope:
    """The current project, and the host and remote directory that options name, if any."""

    root: Path
    host: str | None = None
    directory: str | None = None

    def entries(self, *, of_all_projects: bool) -> list[Entry]:
        found = [entry for entry in remembered() if not self.host or entry.host == self.host]
        if of_all_projects:
            return found
        root = self._project(found)
        return [entry for entry in found if entry.record.project == root]

    def _project(self, entries: Sequence[Entry]) -> str:
        """Return the project's root: from a subdirectory, the nearest directory that has submitted a job."""
        roots = {entry.record.project for entry in entries}
        is_own = (self.root / "imgbuild.yaml").exists()
        return next(
            (str(path) for path in (self.root, *(() if is_own else self.root.parents)) if str(path) in roots),
            str(self.root),
        )

    def places(self, *, of_all_projects: bool) -> list[Place]:
        known = [(entry.host, entry.directory) for entry in self.entries(of_all_projects=of_all_projects)]
        if not self.directory and (known or not self.host):
            return list(dict.fromkeys(known))
        with logged_in(self.host) as remote:
            return [(self.host, remote.call("locate", self.directory or "", doing="look")[0])]

    def jobs(self, progress: Progress, *, of_all_projects: bool) -> list[JobState]:
        """Another machine's job counts as this project's if their directories have one name."""
        own, found = self.entries(of_all_projects=of_all_projects), list[JobState]()
        tokens, name = {entry.record.id for entry in own}, Path(self._project(own)).name
        others = {entry.record.id for entry in remembered()} - tokens
        for host, directory in self.places(of_all_projects=of_all_projects):
            try:
                with logged_in(host) as remote:
                    there = read_jobs(remote, directory)
            except Error as error:
                progress.warn(str(error))
                there = [_unknown(entry) for entry in own if (entry.host, entry.directory) == (host, directory)]
            found += (
                job
                for job in there
                if of_all_projects
                or (record := job.entry.record).id in tokens
                or (record.id not in others and Path(record.project).name == name)
            )
        once = {job.entry.record.id: job for job in found}
        return sorted(once.values(), key=lambda job: job.entry.record.submitted)

    def locate(self, number: str, progress: Progress) -> Entry:
        for of_all_projects in (False,) if number == "last" else (False, True):
            entries = self.entries(of_all_projects=of_all_projects)
            if entry := _choose(entries, number):
                return entry
        others = (job.entry for job in self.jobs(progress, of_all_projects=number != "last"))
        if entry := _choose(list(others), number):
            return entry
        advice = (
            "`imgbuild jobs --all` lists those that are known. For one from another machine, pass --host or --site."
        )
        raise bad_input(
            "no job has been submitted from this project" if number == "last" else f"there is no job {number}",
            advice=advice,
        )


def _choose(entries: Sequence[Entry], number: str) -> Entry | None:
    fitting = [entry for entry in entries if number in ("last", entry.job)]
    if number != "last" and len(hosts := {entry.host or this_machine() for entry in fitting}) > 1:
        raise bad_input(f"{' and '.join(sorted(hosts))} each have a job {number}", advice="Choose one with --host.")
    return fitting[-1] if fitting else None


def _unknown(entry: Entry) -> JobState:
    numbers = list(map(str, array_numbers(entry.record.array or "")))
    return JobState(
        entry, [Task(f"{entry.job}_{n}" if n else entry.job, n, {}, state="UNKNOWN") for n in numbers or [""]]
    )


@dataclass(frozen=True)
class Chosen:
    remote: Remote
    job: JobState  # With only the task that was named, if one was.
    name: str  # As Slurm takes it.


@contextlib.contextmanager
def chosen(text: str, scope: Scope, progress: Progress) -> Iterator[Chosen]:
    if not (named := re.fullmatch(r"(?a)(last|\d+)(?:_(\d+))?", text)):
        raise bad_input(f'"{text}" is no job', advice="JOB is a number, a task such as 12_3, or last.")
    entry = scope.locate(named[1], progress)
    with logged_in(entry.host) as remote:
        if not (found := read_jobs(remote, entry.directory, entry.record.id)):
            place = remote.place(entry.directory)
            raise Error(
                f"{place} no longer has the record of job {entry.job}", advice="Its results may still be there."
            )
        job, name = found[0], entry.job + (f"_{int(named[2])}" if named[2] else "")
        if named[2] and not (job := replace(job, tasks=[task for task in job.tasks if task.name == name])).tasks:
            advice = f"Its tasks are {entry.record.array}." if entry.record.array else "It is no array."
            raise bad_input(f"job {entry.job} has no task {named[2]}", advice=advice)
        yield Chosen(remote, job, name)
