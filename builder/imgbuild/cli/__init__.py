"""The command line. Each command imports what it needs when it runs, so that `--help` stays quick."""

import atexit
import contextlib
import errno
import gc
import importlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import Annotated, NoReturn

import typer

from imgbuild.cli.command import Command, with_groups
from imgbuild.errors import Error
from imgbuild.system import limits

# In the order of `--help`. Each is a function in the module of the same name; `list` is spelled `list_`.
COMMANDS = (
    "init list show generate build run submit jobs push convert size doctor adapt verify job module attach matrix lock "
    "cache schema pyxis"
)
INTERRUPTED = 130
CLEAN_UP_SECONDS = 1.6


def application(names: Sequence[str] = ()) -> typer.Typer:
    """Return the command line with these commands, or with all. Each takes a few milliseconds to set up."""
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(imgbuild)
    for name in names or COMMANDS.split():
        module = vars(importlib.import_module(f"{__name__}.{name}"))
        app.command(name, cls=module.get("Parser", Command))(with_groups(module.get(name) or module[f"{name}_"]))
    return app


def __getattr__(name: str) -> typer.Typer:
    if name != "app":
        raise AttributeError(name)
    return application()


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"imgbuild {version('imgbuild')}")
        raise typer.Exit


def imgbuild(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """One recipe, one image that runs the same under Docker, enroot and Apptainer."""


def _interrupt(*_: object) -> NoReturn:
    """Start the clean-up, and cut it short if it takes long. The next run removes whatever is left then."""
    # The signal may have come before that module was loaded, or while it was.
    killer = getattr(sys.modules.get("imgbuild.system.process"), "killer", None)
    kill = killer() if killer else None

    def leave(*_: object) -> NoReturn:
        if kill:
            kill()
        os._exit(INTERRUPTED)

    if not signal.getitimer(signal.ITIMER_REAL)[0]:
        signal.signal(signal.SIGALRM, leave)
        signal.setitimer(signal.ITIMER_REAL, CLEAN_UP_SECONDS)
    raise KeyboardInterrupt


def main() -> None:
    # Modules and file trees are many objects that live to the end. The collector would walk them again and again.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # A scheduler's or CI's signal gets the same clean-up as Ctrl-C.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    with _reporting():
        limits.keep_to_allowance()
    run_command(sys.argv[1:])


def run_command(argv: list[str]) -> None:
    """Do what a command line says, and raise SystemExit with its status."""
    with _reporting():
        application([name for name in argv[:1] if name in COMMANDS.split()])(argv, prog_name="imgbuild")


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except (Error, OSError, MemoryError, ImportError) as failure:
        failure.__traceback__ = None  # Its frames hold the memory that may have run out.
        error = _as_error(failure)
        print(error if error.at else f"error: {error}", file=sys.stderr)
        sys.exit(error.status)


def _as_error(error: Error | OSError | MemoryError | ImportError) -> Error:
    from imgbuild.system import places

    if isinstance(error, Error):
        return error
    if isinstance(error, ImportError) and "failed to map segment" not in str(error):
        raise error
    if not isinstance(error, OSError) or error.errno == errno.ENOMEM:
        return limits.out_of_memory()
    if error.errno in places.DISK_FULL:
        with contextlib.suppress(Error):
            return places.no_room(error)
    where = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
    advice = "`ulimit -n` limits the open files. IMGBUILD_THREADS=1 needs fewer." if error.errno == errno.EMFILE else ""
    return Error(f"{where}{error.strerror or error}", advice=advice)
