"""The one place that runs other programs."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from imgbuild.errors import Error

TAIL_LINES = 25
GRACE_SECONDS = 10

Variables = Mapping[str, str | None]
"""Changes to our own environment for a child; None removes a variable."""


@dataclass(frozen=True)
class Result:
    status: int
    stdout: bytes = b""
    stderr: bytes = b""

    @property
    def text(self) -> str:
        return self.stdout.decode(errors="replace").strip()

    @property
    def output(self) -> str:
        return (self.stdout + self.stderr).decode(errors="replace")

    @property
    def tail(self) -> str:
        """The end of the output, indented for an error's details."""
        return "\n".join(f"  {line}" for line in self.output.splitlines()[-TAIL_LINES:])

    @property
    def complaint(self) -> str:
        """The last line of output, which is where programs say why they failed."""
        return (self.output.strip().splitlines() or [f"exit status {self.status}"])[-1]

    def checked(self, summary: str) -> Result:
        if self.status:
            raise Error(summary, details=self.tail)
        return self


def require(program: str, purpose: str, advice: str) -> None:
    if not shutil.which(program):
        raise Error(f"{program} is not installed, and {purpose} needs it", advice=advice)


def run(argv: Sequence[str], *, env: Variables | None = None) -> Result:
    """Run a program to its end and keep what it printed."""
    with _child(argv, env, None, subprocess.PIPE) as child:
        stdout, stderr = child.communicate()
    return Result(child.returncode, stdout, stderr)


def follow(
    argv: Sequence[str],
    on_line: Callable[[str], None],
    *,
    log: Path | None = None,
    env: Variables | None = None,
    cwd: Path | None = None,
) -> Result:
    """Run a long program, handing over each line as it comes. The result holds only the last lines."""
    tail: deque[bytes] = deque(maxlen=TAIL_LINES)
    with (log or Path(os.devnull)).open("ab", 0) as sink, _child(argv, env, cwd, subprocess.STDOUT) as child:
        for line in child.stdout or ():
            sink.write(line)
            tail.append(line)
            on_line(line.decode(errors="replace").rstrip())
    return Result(child.returncode, b"".join(tail))


@contextlib.contextmanager
def _child(
    argv: Sequence[str], env: Variables | None, cwd: Path | None, stderr: int
) -> Iterator[subprocess.Popen[bytes]]:
    variables = {name: value for name, value in {**os.environ, **(env or {})}.items() if value is not None}
    try:
        # With a session of its own, nothing in a build can wait for the terminal, and all of it can be ended.
        child = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env=variables,
            cwd=cwd,
            start_new_session=True,
        )
    except OSError as error:
        raise Error(f"cannot run {argv[0]}: {error.strerror}") from error
    with child:
        try:
            yield child
        except BaseException:
            _end(child)
            raise


def _end(child: subprocess.Popen[bytes]) -> None:
    for request in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
            os.killpg(child.pid, request)
            child.wait(GRACE_SECONDS)
