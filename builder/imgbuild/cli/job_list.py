"""What `jobs` and `jobs clean` print."""

import datetime
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from imgbuild import shell
from imgbuild.cli import options
from imgbuild.cli.display import printable, size, table
from imgbuild.jobs.find import Place, logged_in
from imgbuild.jobs.rerun import as_ranges
from imgbuild.jobs.state import ONLY, JobState, Task

MAX_TASKS, MAX_COMMAND = 16, 60
PARTS = {
    "images": "images",
    "projects": "projects",
    "data": "staged data",
    "cache": "downloads",
    "incoming": "cut transfers",
}


def show_jobs(jobs: Sequence[JobState], *, every_task: bool, as_json: bool) -> None:
    if as_json:
        options.print_json(list(map(_as_json, jobs)))
        return
    if not jobs:
        print("No jobs. --all lists other projects' too, and --host or --site those from another machine.")
        return
    rows = [["JOB", "HOST", "SUBMITTED", "STATE", "TIME", "FAILED", "COMMAND"]]
    for job in jobs:
        entry, tasks = job.entry, job.tasks
        is_array, command = tasks[0].index != ONLY, printable(shell.join(entry.record.command))
        failed = as_ranges([int(task.index) for task in tasks if task.has_failed]) if is_array else ""
        state = (
            f"{job.state} {Counter(task.state for task in tasks)[job.state]}/{len(tasks)}"
            if is_array
            else _state(tasks[0])
        )
        when = datetime.datetime.fromisoformat(entry.record.submitted).astimezone().strftime("%b %d %H:%M")
        command = command if every_task or len(command) <= MAX_COMMAND else f"{command[: MAX_COMMAND - 3]}..."
        rows.append(
            [entry.job, entry.host or "-", when, state, _clock(max(task.seconds for task in tasks)), failed, command]
        )
        # In a long list, an older or larger sweep shows only the tasks that have failed.
        is_whole = every_task or (job is jobs[-1] and entry.record.sweep and len(tasks) <= MAX_TASKS)
        shown = [task for task in tasks if is_array and (is_whole or (task.has_failed and task.values))]
        for task in shown if every_task else shown[:MAX_TASKS]:
            values = printable(" ".join(f"{name}={value}" for name, value in task.values.items()))
            rows.append([f"  {task.name}", "", "", _state(task), _clock(task.seconds), "", values])
    print("\n".join(table(rows)))


def _state(task: Task) -> str:
    more = task.reason or (task.state == "FAILED" and task.notes.get("status"))
    return f"{task.state} ({more})" if more else task.state


def _clock(seconds: int) -> str:
    return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _as_json(job: JobState) -> dict[str, Any]:
    tasks = [
        {"task": task.name, "state": task.state, "status": task.status, "seconds": task.seconds, "values": task.values}
        | {key: task.notes.get(key) for key in ("node", "log", "results")}
        for task in job.tasks
    ]
    return {
        "job": job.entry.job,
        "host": job.entry.host,
        "state": job.state,
        "seconds": max(task.seconds for task in job.tasks),
        "failed": [task.name for task in job.tasks if task.has_failed],
        "command": job.entry.record.command,
        "tasks": tasks,
        "record": asdict(job.entry.record),
    }


def clean(places: Sequence[Place], *, dry_run: bool, as_json: bool) -> None:
    found = []
    for host, directory in places:
        with logged_in(host) as remote:
            answers = remote.call("clean", directory, "" if dry_run else "frees", doing=f"clean {directory}")
        before, after = (
            {name: int(count) << 10 for count, name in map(str.split, text.splitlines())} for text in answers
        )
        found.append({"host": host, "directory": directory, "before": before, "after": after})
        if not as_json:
            rows = [[remote.place(directory), "before", "after"]]
            rows += ([f"  {what}", size(before.get(part, 0)), size(after.get(part, 0))] for part, what in PARTS.items())
            print("\n".join(table([row[:2] for row in rows] if dry_run else rows)))
            if not dry_run:
                print(f"Freed {size(max(sum(before.values()) - sum(after.values()), 0))}; queued jobs keep theirs")
    if as_json:
        options.print_json(found)
    elif not places:
        print("This project has no jobs. --all cleans every project's, and --host or --site names a place.")
