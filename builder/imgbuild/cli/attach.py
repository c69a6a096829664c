import os
from typing import Annotated

import typer

from imgbuild.errors import bad_input


def attach(
    pid: Annotated[str, typer.Argument(help="A process in the container, or the runtime's own.", metavar="PID")],
    command: Annotated[list[str] | None, typer.Argument(help="Default: a shell.", metavar="-- COMMAND")] = None,
    tty: Annotated[bool, typer.Option("--tty", help="Allocate a terminal even if imgbuild has none.")] = False,
) -> None:
    """Enter a running container, under any runtime, with that process's environment and directory.

    Example: imgbuild attach 4242 -- nvidia-smi
    """
    from imgbuild.cluster import attach
    from imgbuild.runtimes.container import FINDING_A_PID

    if not pid.isdecimal():
        raise bad_input(f'"{pid}" is not the number of a process', advice=FINDING_A_PID)
    # Skip Python's shutdown, which would look for its own files inside the container.
    os._exit(attach.attach(int(pid), command or (), force_terminal=tty))
