"""Connecting our own input and output to a pseudo-terminal."""

import contextlib
import os
import select
import signal
import termios
import tty

END_OF_INPUT = b"\x04"
CHUNK = 4096


def copy_size(master: int) -> None:
    with contextlib.suppress(termios.error):
        termios.tcsetwinsize(master, termios.tcgetwinsize(0))


def relay(master: int, child: int) -> None:
    """Copy bytes both ways until the child has ended and all its output is shown."""
    modes = termios.tcgetattr(0) if os.isatty(0) else None
    signal.signal(signal.SIGWINCH, lambda *_: copy_size(master))
    os.set_blocking(master, False)
    sources, pending = [master, 0], b""
    try:
        if modes:
            tty.setraw(0, termios.TCSADRAIN)
        # Reading fails with EIO once the other side is closed.
        with contextlib.suppress(OSError):
            while True:
                readers, writers = ([master], [master]) if pending else (sources, [])
                readable, writable, _ = select.select(readers, writers, [], 0.2)
                if master in readable:
                    output = os.read(master, CHUNK)
                    while output:
                        output = output[os.write(1, output) :]
                elif os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    return
                elif not readable and not writable and 0 not in sources:
                    # A shell discards an EOF that arrives before it reads, so keep sending it.
                    pending = END_OF_INPUT
                if writable:
                    pending = pending[os.write(master, pending) :]
                elif 0 in readable and not (pending := os.read(0, CHUNK)):
                    sources = [master]
    finally:
        if modes:
            termios.tcsetattr(0, termios.TCSADRAIN, modes)
