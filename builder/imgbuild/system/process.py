"""The one place that runs other programs."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn, Self

from imgbuild.errors import Error, hidden
from imgbuild.system import limits, places, threads

TAIL_LINES = 25
GRACE_SECONDS = 1  # Between SIGTERM and SIGKILL. srun needs a moment to cancel its job.
TIMED_OUT = -1000
PIPE_BYTES = 1 << 16

Variables = Mapping[str, str | None]  # Changes to our own environment for a child; None removes a variable.


class Children:
    """Programs that several threads have started, and that any thread can stop."""

    def __init__(self) -> None:
        self.running: set[subprocess.Popen[bytes]] = set()
        self.stopped = False

    def stop(self) -> None:
        """Kill them. A thread that starts another gets KeyboardInterrupt."""
        self.stopped = True
        _terminate(*list(self.running))


_ALL = Children()


@dataclass(frozen=True)
class Result:
    """A finished program's exit status and output."""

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
    def last_line(self) -> str:
        """The last line of output, which is where programs say why they failed."""
        return (self.output.strip().splitlines() or [f"exit status {self.status}"])[-1]

    def checked(self, summary: str) -> Self:
        """Return this result, or raise an Error if the program failed."""
        if self.status:
            raise Error(summary, details=self.tail)
        return self


def require(program: str, purpose: str, advice: str) -> None:
    if not shutil.which(program):
        raise Error(f"{program} is not installed, and {purpose} needs it", advice=advice)


def run(
    argv: Sequence[str], *, env: Variables | None = None, stdin: bytes = b"", timeout: float | None = None
) -> Result:
    """Run a program to its end and keep what it printed. Past the timeout, the status is TIMED_OUT."""
    with running(argv, env=env, stdin=stdin) as child:
        return child.finish(timeout)


@dataclass(frozen=True)
class Running:
    """A started program. Its output goes to files, because its descendants could hold a pipe open."""

    child: subprocess.Popen[bytes]
    stdout: IO[bytes]
    stderr: IO[bytes]

    def finish(self, timeout: float | None) -> Result:
        """Wait for the program. Kill it after `timeout` seconds."""
        # Popen.wait polls when it has a timeout, which would blur the times that verify measures.
        ended, timed_out = threading.Event(), threading.Event()

        def watch() -> None:
            if not ended.wait(timeout):
                timed_out.set()
                _terminate(self.child)

        is_watched = not timeout or threads.start(watch)
        try:
            self.child.wait(None if is_watched else timeout)
        except subprocess.TimeoutExpired:
            timed_out.set()
            _terminate(self.child)
        finally:
            ended.set()
        status = self.child.returncode
        return Result(TIMED_OUT if timed_out.is_set() else status, _contents(self.stdout), _contents(self.stderr))

    def wait_for(self, pattern: bytes, timeout: float) -> re.Match[bytes] | None:
        """Wait until the output matches, the program ends, or the time is up."""
        deadline = time.monotonic() + timeout
        while self.child.poll() is None and time.monotonic() < deadline:
            if found := re.search(pattern, _contents(self.stdout)):
                return found
            time.sleep(0.02)
        return None


@contextlib.contextmanager
def running(argv: Sequence[str], *, env: Variables | None = None, stdin: bytes = b"") -> Iterator[Running]:
    """Start a program. If it still runs when the block ends, its process group is killed."""
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        os.pwrite(given.fileno(), stdin, 0)
        with _spawn(argv, env, stdin=given, stdout=out, stderr=err) as child:
            yield Running(child, out, err)
            if child.poll() is None:
                _terminate(child)


def _contents(file: IO[bytes]) -> bytes:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)


def follow(
    argv: Sequence[str],
    on_line: Callable[[str], None],
    *,
    log: Path | None = None,
    env: Variables | None = None,
    cwd: Path | None = None,
    among: Children = _ALL,
) -> Result:
    """Run a long program, passing each line to `on_line`. The result holds only the last lines."""
    tail: deque[bytes] = deque(maxlen=TAIL_LINES)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with (log or Path(os.devnull)).open("ab", 0) as sink, _spawn(argv, env, among, cwd=cwd, **streams) as child:
        for line in child.stdout or ():
            text = hidden(line.decode(errors="replace"))
            tail.append(text.encode())
            try:
                sink.write(tail[-1])
            except OSError as error:
                raise places.cannot_write(Path(sink.name), error) from error
            on_line(text.rstrip())
    return Result(child.returncode, b"".join(tail))


def on_terminal(argv: Sequence[str], *, typed: bytes | None = None, **streams: Any) -> int:
    """Run a program that shares our terminal and, by default, our input and output. Return its exit status.

    With `typed`, it reads that instead, from an input that stays open as long as we do.
    """
    streams |= {} if typed is None else {"stdin": subprocess.PIPE, "bufsize": 0}
    with _spawn(argv, None, _ALL, start_new_session=False, **streams) as child:
        _send(child, typed or b"")
        status = child.wait()
    return status if status >= 0 else 128 - status


def _send(child: subprocess.Popen[bytes], data: bytes) -> None:
    with contextlib.suppress(BrokenPipeError):
        while data and child.stdin:
            data = data[child.stdin.write(data) :]


@dataclass(frozen=True)
class Conversation:
    """A program that answers what it reads. Its input ends with this process, even by SIGKILL."""

    child: subprocess.Popen[bytes]
    stderr: IO[bytes]

    def ask(self, question: bytes, end: bytes) -> bytes | None:
        """Return what it prints before `end`. None if it ends first."""
        assert self.child.stdout
        said = bytearray()
        _send(self.child, question)
        while chunk := self.child.stdout.read(PIPE_BYTES):
            said += chunk
            if (size := said.find(end, -len(chunk) - len(end))) >= 0:
                return bytes(said[:size])
        self.child.wait()
        return None

    @property
    def complaints(self) -> bytes:
        return _contents(self.stderr)


@contextlib.contextmanager
def conversation(argv: Sequence[str]) -> Iterator[Conversation]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with tempfile.TemporaryFile() as stderr, _spawn(argv, None, _ALL, stderr=stderr, **pipes) as child:
        yield Conversation(child, stderr)
        _terminate(child)


def become(argv: Sequence[str], env: Variables | None = None) -> NoReturn:
    """Replace this process by a program, which then gets the terminal and the signals, and gives the exit status."""
    sys.stdout.flush()
    limits.give_back_cores()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that would be inherited.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], list(argv), _environment(env))
    except OSError as error:
        raise Error(f"cannot run {argv[0]}: {error.strerror}") from error


def _environment(changes: Variables | None) -> dict[str, str]:
    # Engines get credentials in a file. In the environment, a definition file's steps would see them.
    changed = {**os.environ, "IMGBUILD_PASSWORD": None, **(changes or {})}
    return {name: value for name, value in changed.items() if value is not None}


@contextlib.contextmanager
def _spawn(
    argv: Sequence[str], env: Variables | None, among: Children = _ALL, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    # In its own session, a child cannot block on the terminal, and its whole process group can be killed.
    options.setdefault("start_new_session", True)
    try:
        child = subprocess.Popen(argv, env=_environment(env), **options)
    except BlockingIOError as error:
        raise limits.out_of_processes(argv[0]) from error
    except OSError as error:
        raise Error(f"cannot run {argv[0]}: {error.strerror}") from error
    with child:
        try:
            for group in (_ALL, among):
                group.running.add(child)
                if group.stopped:
                    raise KeyboardInterrupt
            yield child
        except BaseException:
            _terminate(child)
            raise
        finally:
            for group in (_ALL, among):
                group.running.discard(child)


@contextlib.contextmanager
def stopped_on_error(pool: threads.Pool, kind: type[BaseException] = BaseException) -> Iterator[threads.Pool]:
    """Enter a pool whose threads run programs. After an exception, kill every program, and let no more start."""
    before = _ALL.stopped
    try:
        with pool:
            try:
                yield pool
            except kind:
                _ALL.stop()
                raise
    finally:
        _ALL.stopped = before


def killer() -> Callable[[], None]:
    """Return a function that kills those programs that run now, and none that clean up after them."""
    children = list(_ALL.running)

    def kill() -> None:
        for child in children:
            if child.returncode is None:
                _signal(child, signal.SIGKILL)

    return kill


def _terminate(*children: subprocess.Popen[bytes]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        deadline = time.monotonic() + GRACE_SECONDS
        for child in children:
            _signal(child, number)
        for child in children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(max(deadline - time.monotonic(), 0))


def _signal(child: subprocess.Popen[bytes], number: signal.Signals) -> None:
    try:
        os.killpg(child.pid, number)
    except (ProcessLookupError, PermissionError):
        with contextlib.suppress(PermissionError):
            child.send_signal(number)  # One that shares our terminal leads no group.
