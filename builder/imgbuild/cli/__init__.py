"""The command line. Each command imports what it needs when it runs, so that `--help` stays quick."""

from __future__ import annotations

import os
import signal
import sys
from typing import Annotated

import typer

from imgbuild.cli import (
    adapt,
    attach,
    build,
    cache,
    convert,
    doctor,
    generate,
    init,
    job,
    lock,
    matrix,
    push,
    schema,
    show,
    variants,
    verify,
)
from imgbuild.cli.command import Command
from imgbuild.errors import FAILED, Error

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("init", cls=Command)(init.init)
app.command("list", cls=Command)(variants.list_variants)
app.command("show", cls=Command)(show.show)
app.command("generate", cls=Command)(generate.generate)
app.command("build", cls=Command)(build.build)
app.command("push", cls=Command)(push.push)
app.command("convert", cls=Command)(convert.convert)
app.command("doctor", cls=Command)(doctor.doctor)
app.command("adapt", cls=Command)(adapt.adapt)
app.command("verify", cls=Command)(verify.verify)
app.command("job", cls=job.JobCommand)(job.job)
app.command("attach", cls=Command)(attach.attach)
app.command("matrix", cls=Command)(matrix.matrix)
app.command("lock", cls=Command)(lock.lock)
app.command("cache", cls=Command)(cache.cache)
app.command("schema", cls=Command)(schema.schema)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"imgbuild {version('imgbuild')}")
        raise typer.Exit


@app.callback()
def imgbuild(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """One recipe, one image that runs the same under Docker, enroot and Apptainer."""


def main() -> None:
    # A scheduler's or CI's signal gets the same clean-up as Ctrl-C.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="imgbuild")
    except Error as error:
        print(error if error.at else f"error: {error}", file=sys.stderr)
        sys.exit(error.status)
    except OSError as error:
        where = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
        print(f"error: {where}{error.strerror or error}", file=sys.stderr)
        sys.exit(FAILED)
