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
from imgbuild.errors import FAILED, Error

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("init")(init.init)
app.command("list")(variants.list_variants)
app.command("show")(show.show)
app.command("generate")(generate.generate)
app.command("build")(build.build)
app.command("push")(push.push)
app.command("convert")(convert.convert)
app.command("doctor")(doctor.doctor)
app.command("adapt")(adapt.adapt)
app.command("verify")(verify.verify)
app.command("job", cls=job.JobCommand)(job.job)
app.command("attach")(attach.attach)
app.command("matrix")(matrix.matrix)
app.command("lock")(lock.lock)
app.command("cache")(cache.cache)
app.command("schema")(schema.schema)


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
