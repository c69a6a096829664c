import os
from typing import Annotated

import typer


def attach(
    pid: Annotated[int, typer.Argument(help="A process in the container, or the runtime's own.", metavar="PID")],
    command: Annotated[list[str] | None, typer.Argument(help="Else a shell.", metavar="[-- COMMAND]")] = None,
    tty: Annotated[bool, typer.Option("--tty", help="Make a terminal even if imgbuild has none.")] = False,
) -> None:
    """Enter a running container, under any runtime, with that process's environment and folder.

    Example: imgbuild attach 4242 -- nvidia-smi
    """
    from imgbuild.cluster import attach

    # Python's own shutdown would look for its files in the container.
    os._exit(attach.attach(pid, command or (), tty))
