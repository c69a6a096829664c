import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from imgbuild.cli import options
from imgbuild.cli.command import WithCommand
from imgbuild.cli.job_options import JobOptions
from imgbuild.cli.sites import Destination, with_site
from imgbuild.errors import bad_input, check_choice

if TYPE_CHECKING:
    from imgbuild.jobs.find import Chosen

# Each action's own options.
ACTIONS = {
    "list": ("--all",),
    "logs": ("--follow",),
    "cancel": (),
    "fetch": ("--output",),
    "shell": ("--port",),
    "rerun": ("--failed", "--follow"),
    "clean": ("--all", "--dry-run"),
}


class Parser(WithCommand):
    usage = "[logs | cancel | fetch | shell | rerun JOB | clean] [OPTIONS] [-- COMMAND...]"


@dataclass(frozen=True)
class ActionOptions:
    """Apart from --json these are not read from the environment, where IMGBUILD_ALL and the like are for `build`."""

    every: Annotated[bool, typer.Option("--all", help="Every project's jobs, or remote directories.")] = False
    follow: Annotated[bool, typer.Option("--follow", help="Show the logs until the job ends, and exit as it does.")] = (
        False
    )
    output: Annotated[Path | None, typer.Option(help="Where to fetch to. Default: here.", metavar="DIR")] = None
    port: Annotated[list[str] | None, typer.Option(help="Forward this port to the job.", metavar="[LOCAL:]N")] = None
    failed: Annotated[bool, typer.Option("--failed", help="Only the tasks that did not complete.")] = False
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the sizes, and free nothing.")] = False
    as_json: options.Json = False

    def check(self, action: str) -> None:
        given = {"--all": self.every, "--follow": self.follow, "--output": self.output, "--port": self.port}
        for name, value in (given | {"--failed": self.failed, "--dry-run": self.dry_run}).items():
            if value and name not in ACTIONS[action]:
                owners = " and ".join(f"`jobs {other}`" for other, names in ACTIONS.items() if name in names)
                raise bad_input(f"{name} goes with {owners}")


def jobs(
    typed: typer.Context,
    to: Destination,
    asked: ActionOptions,
    action: Annotated[str, typer.Argument(metavar="ACTION", help=f"One of {', '.join(ACTIONS)}.")] = "list",
    job: Annotated[str | None, typer.Argument(metavar="JOB", help="A number, a task such as 12_3, or last.")] = None,
    recipe: options.RecipeFile = None,
) -> None:
    """List this project's jobs; show one's logs, cancel, fetch, enter or rerun it; or free what ended jobs need.

    Example: imgbuild jobs fetch last --output results
    """
    from imgbuild.cli.display import display
    from imgbuild.cli.job_list import clean, show_jobs
    from imgbuild.cluster.project import project_root
    from imgbuild.jobs import enter, find

    if action.replace("_", "").isdecimal() or action == "last":
        if job:
            raise bad_input(f"the action comes before the job: imgbuild jobs {job} {action}")
        action, job = "list", action
    check_choice("action", action, ACTIONS)
    asked.check(action)
    command, ports, progress = typed.meta["command"], enter.parse_ports(asked.port or ()), display()
    if command and action != "shell":
        raise bad_input("a command goes with `jobs shell`")
    if (job is None) != (action == "clean") and action != "list":
        raise bad_input(f"`jobs {action}` takes {'no job' if job else 'a job: a number, a task such as 12_3, or last'}")
    to = with_site(to, JobOptions(), recipe)[0]
    scope = find.Scope(project_root(recipe) or Path.cwd().resolve(), to.host, to.remote_dir)
    if job is None:
        if action == "clean":
            clean(scope.places(of_all_projects=asked.every), dry_run=asked.dry_run, as_json=asked.as_json)
        else:
            show_jobs(scope.jobs(progress, of_all_projects=asked.every), every_task=False, as_json=asked.as_json)
        return
    with find.chosen(job, scope, progress) as chosen:
        if action == "list":
            show_jobs([chosen.job], every_task=True, as_json=asked.as_json)
        elif action == "shell":
            raise typer.Exit(enter.enter(chosen, command, ports, progress))
        elif action == "rerun":
            _rerun(chosen, asked, keep=to.kept_bytes)
        else:
            {"logs": _logs, "cancel": _cancel, "fetch": _fetch}[action](chosen, asked)


def _logs(chosen: "Chosen", asked: ActionOptions) -> None:
    entry, tasks = chosen.job.entry, chosen.job.tasks
    if asked.follow and not all(task.has_ended for task in tasks):
        raise typer.Exit(
            chosen.remote.follow(chosen.name, entry.cluster, *entry.record.logs, "0", "0", to_stderr=False)
        )
    paths = (task.notes.get(key, "") for task in tasks for key in ("log", "error"))
    if files := list(dict.fromkeys(path for path in paths if path.startswith("/"))):
        chosen.remote.show("show_logs", *files)
    else:
        print(f"Job {chosen.name} has no log: it is {chosen.job.state}", file=sys.stderr)
    raise typer.Exit(next((task.status for task in tasks if task.status and asked.follow), 0))


def _cancel(chosen: "Chosen", asked: ActionOptions) -> None:
    entry, active = chosen.job.entry, [task.name for task in chosen.job.tasks if not task.has_ended]
    if active:
        words = entry.directory, entry.record.id, entry.cluster, chosen.name
        chosen.remote.call("cancel", *words, doing="cancel the job")
    if asked.as_json:
        options.print_json({"job": chosen.name, "cancelled": active})
    else:
        print(f"Cancelled job {chosen.name}" if active else f"Job {chosen.name} has ended already: {chosen.job.state}")


def _fetch(chosen: "Chosen", asked: ActionOptions) -> None:
    from imgbuild.cli.display import display, printable, size
    from imgbuild.doctor.finding import listed
    from imgbuild.jobs.fetch import fetch

    fetched = fetch(chosen.remote, chosen.job, asked.output or Path(), progress := display())
    if fetched.beside:
        progress.warn(f"files of yours were in the way, so these have other names: {printable(listed(fetched.beside))}")
    if asked.as_json:
        options.print_json({"job": chosen.name, "state": chosen.job.state} | asdict(fetched))
        return
    count, state = len(fetched.files) + len(fetched.beside), f"job {chosen.name} is {chosen.job.state}"
    print(f"Fetched {count:,} new files, {size(fetched.received)}, to {fetched.directory}; {state}")
    if fetched.left:
        print(f"  left there, as they may hold credentials: {printable(listed(fetched.left))}")


def _rerun(chosen: "Chosen", asked: ActionOptions, *, keep: int) -> None:
    from imgbuild.cli.submitted import report
    from imgbuild.cluster.submit import Submitted
    from imgbuild.jobs.rerun import rerun

    entry = rerun(chosen, only_failed=asked.failed, keep=keep)
    print(f"This runs the code and the image of job {chosen.name}. To run later edits, submit again.", file=sys.stderr)
    logs = [*entry.record.logs, "0", "0"] if asked.follow else None
    report(Submitted.of(entry, sent=0), chosen.remote, logs, as_json=asked.as_json)
