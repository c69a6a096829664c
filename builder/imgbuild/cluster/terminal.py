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
    sources, typed = [master, 0], b""
    try:
        if modes:
            tty.setraw(0, termios.TCSADRAIN)
        # Reading fails with EIO once the other side is closed.
        with contextlib.suppress(OSError):
            while True:
                readable, writable, _ = select.select([master] if typed else sources, [master] * bool(typed), [], 0.2)
                if master in readable:
                    shown = os.read(master, CHUNK)
                    while shown:
                        shown = shown[os.write(1, shown) :]
                elif os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    return
                elif not readable and not writable and 0 not in sources:
                    # A shell drops an end of input that comes before it reads, so it is repeated.
                    typed = END_OF_INPUT
                if writable:
                    typed = typed[os.write(master, typed) :]
                elif 0 in readable and not (typed := os.read(0, CHUNK)):
                    sources = [master]
    finally:
        if modes:
            termios.tcsetattr(0, termios.TCSADRAIN, modes)
