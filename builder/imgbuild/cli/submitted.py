"""What `submit` and `jobs rerun` do once a job is queued."""

import sys
from collections.abc import Sequence
from dataclasses import asdict

import typer

from imgbuild.cli import options
from imgbuild.cli.display import size
from imgbuild.cluster.remote import Remote
from imgbuild.cluster.submit import Submitted


def report(submitted: Submitted, remote: Remote, logs: Sequence[str] | None, *, as_json: bool) -> None:
    """With `logs`, which are follow.sh's last arguments, follow the job, and exit as it does."""
    if as_json:
        options.print_json(asdict(submitted))
    else:
        print(f"\nSubmitted job {submitted.job} on {remote.name}, under {submitted.runtime}")
        print(f"  sent     {size(submitted.sent)}")
        print(f"  log      {remote.place(submitted.log)}")
        print(f"  results  {remote.place(submitted.results)}")
        print(f"To get them: imgbuild jobs fetch {submitted.job}", end="\n\n" if logs else "\n")
    sys.stdout.flush()
    if logs:
        try:
            raise typer.Exit(remote.follow(submitted.job, submitted.cluster, *logs, to_stderr=as_json))
        except KeyboardInterrupt:
            print(f"Job {submitted.job} goes on. To end it: imgbuild jobs cancel {submitted.job}", file=sys.stderr)
            raise
