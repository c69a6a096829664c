"""The command line. Each command imports what it needs when it runs, so that `--help` stays quick."""

import atexit
import gc
import importlib
import os
import signal
import sys
from typing import Annotated

import typer

from imgbuild.cli.command import Command, with_groups
from imgbuild.errors import FAILED, Error
from imgbuild.system import threads

# In the order of `--help`. Each is a function in the module of the same name; `list` is spelled `list_`.
COMMANDS = "init list show generate build push convert doctor adapt verify job attach matrix lock cache schema"

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for name in COMMANDS.split():
    module = vars(importlib.import_module(f"{__name__}.{name}"))
    app.command(name, cls=module.get("Parser", Command))(with_groups(module.get(name) or module[f"{name}_"]))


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
    # Modules and file trees are many objects that live to the end. The collector would walk them again and again.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # A scheduler's or CI's signal gets the same clean-up as Ctrl-C.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        threads.keep_to_allowance()
        app(prog_name="imgbuild")
    except Error as error:
        print(error if error.at else f"error: {error}", file=sys.stderr)
        sys.exit(error.status)
    except OSError as error:
        where = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
        print(f"error: {where}{error.strerror or error}", file=sys.stderr)
        sys.exit(FAILED)
