"""`jobs shell`: a step beside the job's tasks, which enters the container or carries connections to its ports."""

import base64
import contextlib
import itertools
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

from imgbuild.errors import Error, bad_input
from imgbuild.jobs.find import Chosen
from imgbuild.jobs.state import Task
from imgbuild.progress import Progress
from imgbuild.system import process

CHUNK = 48 << 10
# bash cannot close half of a socket. A client that has closed its half gets answers until they pause for this long.
LINGER_SECONDS = 30


def parse_ports(texts: Sequence[str]) -> dict[int, int]:
    """Map each local port to the job's."""
    ports = {}
    for text in texts:
        numbers = [int(word) for word in text.split(":")] if re.fullmatch(r"(?a)\d{1,5}(:\d{1,5})?", text) else [0]
        if not all(0 < number < 1 << 16 for number in numbers):
            raise bad_input(f'--port takes a number, or LOCAL:REMOTE, not "{text}"')
        ports[numbers[0]] = numbers[-1]
    return ports


def enter(chosen: Chosen, command: Sequence[str], ports: Mapping[int, int], progress: Progress) -> int:
    """Return the command's status. With ports and neither a command nor a terminal, wait for the job's end."""
    task, has_terminal = _running_task(chosen), sys.stdin.isatty() and sys.stdout.isatty()
    with _forwarding(chosen, task, ports) if ports else contextlib.nullcontext() as relay:
        for here, there in ports.items():
            progress.note(f"localhost:{here} leads to the job's port {there}")
        if relay and not command and not has_terminal:
            relay.wait()
            return 0
        return process.on_terminal(_step(chosen, task, ["enter_job", *command], terminal=has_terminal))


def _running_task(chosen: Chosen) -> Task:
    running = [task for task in chosen.job.tasks if task.state == "RUNNING"]
    if len(running) > 1:
        raise bad_input(
            f"job {chosen.name} has {len(running)} running tasks", advice=f"Name one, such as {running[0].name}."
        )
    if not running or "work" not in running[0].notes:
        state = "STARTING" if running else chosen.job.state
        raise Error(
            f"job {chosen.name} is not running: it is {state}",
            advice=f"See `imgbuild jobs logs --follow {chosen.name}`.",
        )
    return running[0]


def _step(chosen: Chosen, task: Task, call: Sequence[str], *, terminal: bool) -> list[str]:
    entry, notes = chosen.job.entry, task.notes
    words = ["srun", f"--jobid={notes['id']}", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={notes['node']}"]
    words += ["--mpi=none", "--mem=0", "--quiet", "--job-name=shell", "--chdir=/", *["--pty"] * terminal]
    words += [f"--clusters={entry.cluster}"] if entry.cluster else []
    # The job may still be preparing the node.
    waiting = 'for _ in {1..600}; do [ ! -s "$0/ready" ] || exec bash "$0/task" "$@"; sleep 0.5; done; exit 1'
    words += ["bash", "-c", waiting, notes["work"], *call]
    [script] = chosen.remote.call("write_entry", entry.directory, entry.record.id, *words, doing="enter")
    return chosen.remote.command("bash", script, terminal=terminal)


@contextlib.contextmanager
def _forwarding(chosen: Chosen, task: Task, ports: Mapping[int, int]) -> Iterator[subprocess.Popen[bytes]]:
    with contextlib.ExitStack() as stack:
        listeners = {}
        for here, there in ports.items():
            try:
                listeners[stack.enter_context(socket.create_server(("127.0.0.1", here)))] = there
            except OSError as error:
                advice = f"Take another for this end, as in --port {here + 1}:{there}."
                raise Error(
                    f"cannot listen on port {here}: {error.strerror.partition(' (')[0] if error.strerror else error}",
                    advice=advice,
                ) from error
        argv = _step(chosen, task, ["relay_ports"], terminal=False)
        step = stack.enter_context(
            subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        )
        assert step.stdin and step.stdout
        stack.callback(step.terminate)
        if not any(line == b"0 open\n" for line in step.stdout):
            raise Error(f"cannot reach the node of job {task.name}")
        relay = _Relay(step.stdin)
        threading.Thread(target=relay.answer, args=(step.stdout,), daemon=True).start()
        for listener, port in listeners.items():
            threading.Thread(target=relay.accept, args=(listener, port), daemon=True).start()
        yield step


class _Relay:
    """The other end of relay_ports, in slurm-enter.sh."""

    def __init__(self, orders: IO[bytes]) -> None:
        self._orders, self._lock = orders, threading.Lock()
        self._connections: dict[bytes, socket.socket] = {}
        self._answered: dict[bytes, threading.Event] = {}
        self._numbers = itertools.count(1)

    def accept(self, listener: socket.socket, port: int) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=(listener.accept()[0], port), daemon=True).start()

    def _carry(self, connection: socket.socket, port: int) -> None:
        self._connections[number := b"%d" % next(self._numbers)] = connection
        self._answered[number] = answered = threading.Event()
        with connection, contextlib.suppress(OSError, ValueError):
            self._send(number, b"open %d" % port)
            with contextlib.suppress(OSError):
                while data := connection.recv(CHUNK):
                    self._send(number, b"data " + base64.b64encode(data))
                while number in self._connections and answered.wait(LINGER_SECONDS):
                    answered.clear()
            self._connections.pop(number, None)
            del self._answered[number]
            self._send(number, b"close")

    def _send(self, number: bytes, text: bytes) -> None:
        with self._lock:
            self._orders.write(b"%b %b\n" % (number, text))
            self._orders.flush()

    def answer(self, lines: IO[bytes]) -> None:
        with contextlib.suppress(ValueError):  # The stream has been closed.
            for number, word, *text in map(bytes.split, lines):
                with contextlib.suppress(KeyError):
                    self._pass_on(number, base64.b64decode(text[0]) if word == b"data" else None)
                    self._answered[number].set()

    def _pass_on(self, number: bytes, data: bytes | None) -> None:
        """Without `data`, the server has closed the connection."""
        with contextlib.suppress(OSError):
            if data is not None:
                self._connections[number].sendall(data)
                return
        with contextlib.suppress(OSError):
            self._connections.pop(number).shutdown(socket.SHUT_RDWR)
