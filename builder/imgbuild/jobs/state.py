"""What has become of a remote directory's jobs, from what their tasks have noted and from what Slurm still knows."""

import contextlib
import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from imgbuild.cluster.record import Entry, parse_record
from imgbuild.cluster.remote import Remote
from imgbuild.errors import Error
from imgbuild.launch.sweep import Sweep

ONLY = "only"  # In place of a number, for a job that is no array.
ENDED = (
    *("COMPLETED", "FAILED", "TIMEOUT", "CANCELLED", "PREEMPTED", "OUT_OF_MEMORY", "NODE_FAIL"),
    *("BOOT_FAIL", "DEADLINE", "REVOKED", "LOST"),
)


@dataclass
class Task:
    name: str  # As Slurm has it, such as 12_3.
    index: str
    values: dict[str, str]
    notes: dict[str, str] = field(default_factory=dict)  # slurm-record.sh writes them.
    state: str = ""
    reason: str = ""
    seconds: int = 0  # Of all its attempts.

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED

    @property
    def has_failed(self) -> bool:
        return self.has_ended and self.state != "COMPLETED"

    @property
    def status(self) -> int | None:
        """The exit status, once the task has ended. It is never 0 for one that has failed."""
        return (int(self.notes.get("status") or 0) or int(self.has_failed)) if self.has_ended else None


@dataclass
class JobState:
    entry: Entry
    tasks: list[Task]

    @property
    def state(self) -> str:
        """RUNNING if any task is. Else the commonest state of the unfinished tasks, or else of the failed ones."""
        counts = Counter(task.state for task in self.tasks).most_common()
        return min(counts, key=lambda pair: (pair[0] != "RUNNING", pair[0] in ENDED, pair[0] == "COMPLETED"))[0]


def array_numbers(text: str) -> list[int]:
    parts = re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", text.partition("%")[0])
    return sorted({n for first, last, step in parts for n in range(int(first), int(last or first) + 1, int(step or 1))})


def read_jobs(remote: Remote, directory: str, token: str = "") -> list[JobState]:
    """With a `token`, only that job."""
    cluster, clock, open_tokens, table, lines = remote.call("list_records", directory, token, doing="list the jobs")
    files = defaultdict[str, dict[str, list[str]]](lambda: defaultdict(list))
    for path, _, line in (line.partition("\0") for line in lines.split("\n") if line):
        files[posixpath.basename(posixpath.dirname(path))][posixpath.basename(path)].append(line)
    queue = {(row[0], row[1]): row[2:] for row in (line.split(" ", 3) for line in table.splitlines()) if len(row) == 4}
    jobs = []
    for name, own in files.items():
        # It may be half written, or another cluster's that shares this directory.
        with contextlib.suppress(ValueError, Error):
            record = parse_record(json.loads("\n".join(own["record.json"])))
            number, other_cluster = "".join(own["job"]).split(" ")
            if record.login_cluster == cluster:
                entry = Entry(number, other_cluster, remote.host, directory, record)
                known = {index: row for (job, index), row in queue.items() if job == number and name in open_tokens}
                jobs.append(JobState(entry, list(_tasks(entry, own, known, int(clock)))))
    _settle(remote, jobs, {name for name, own in files.items() if own["cancelled"]})
    return sorted(jobs, key=lambda job: job.entry.record.submitted)


def _tasks(entry: Entry, files: dict[str, list[str]], queue: dict[str, list[str]], clock: int) -> Iterator[Task]:
    noted = [name.removeprefix("task-") for name in files if name.startswith("task-")]
    queue = {index if index.isdecimal() else ONLY: row for index, row in queue.items()}
    numbers = {*array_numbers(entry.record.array or ""), *(int(index) for index in (*noted, *queue) if index != ONLY)}
    for index in list(map(str, sorted(numbers))) or [ONLY]:
        values = {} if index == ONLY else Sweep(entry.record.sweep).values(int(index))
        task, started = Task(entry.job if index == ONLY else f"{entry.job}_{index}", index, values), None
        for key, _, value in (line.partition(" ") for line in files.get(f"task-{index}", ())):
            if key == "started":
                started = int(value)
                task.notes = {name: task.notes[name] for name in ("results", "own") if name in task.notes}
            elif key == "ended" and started is not None:
                task.seconds, started = task.seconds + int(value) - started, None
            task.notes[key] = value
        task.state, task.reason = queue.get(index) or (task.notes.get("state", ""), "")
        if index not in queue and not task.has_ended:
            task.state = ""
        task.reason = task.reason if task.state == "PENDING" and task.reason != "None" else ""
        task.seconds += clock - started if started and task.state and not task.has_ended else 0
        yield task


def _settle(remote: Remote, jobs: Sequence[JobState], cancelled: set[str]) -> None:
    """Find out about tasks that have ended without a word, and note it for when Slurm has forgotten them."""
    silent = [(job.entry, task) for job in jobs for task in job.tasks if not task.state]
    accounted: dict[tuple[str, str], str] = {}
    for cluster in {entry.cluster for entry, _ in silent}:
        numbers = ",".join({entry.job for entry, _ in silent if entry.cluster == cluster})
        [text] = remote.call("accounted", cluster, numbers, doing="ask Slurm")
        for job, tasks, state in re.findall(r"(?m)^(\d+)(?:_\[?([^]|]*)\]?)?\|(\w+)", text):
            accounted |= {(cluster, name): state for name in [f"{job}_{n}" for n in array_numbers(tasks)] or [job]}
    for entry, task in silent:
        # A job leaves the queue without a start only if it is cancelled. One that has started may have lost its node.
        is_cancelled = entry.record.id in cancelled or task.notes.get("state") == "REQUEUED" or not task.notes
        task.state = accounted.get((entry.cluster, task.name)) or ("CANCELLED" if is_cancelled else "LOST")
    news = [
        (f"{job.entry.record.id}/task-{task.index}", f"state {task.state}")
        for job in jobs
        for task in job.tasks
        if task.has_ended and task.state != task.notes.get("state")
    ]
    if news:
        remote.call("add_notes", jobs[0].entry.directory, *(word for pair in news for word in pair), doing="keep notes")
