"""The ways into a container, each with the runtime's own command."""

import contextlib
import functools
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from imgbuild.errors import Error
from imgbuild.runtimes import Unavailable, apptainer, enroot
from imgbuild.runtimes.container import contained_process, foreign_namespaces
from imgbuild.system import process
from imgbuild.verify.image import TestedImage

OTHER_UID = "1457"
OTHER_HOME = "/tmp/another-home"
HOLD = ["/bin/sh", "-c", 'echo "imgbuild-holds $$" && exec sleep 86399']
"""probe.sh knows this process by its number of seconds."""
OURS = "IMGBUILD_VERIFY=1"
"""probe.sh ends only processes that have this."""
LOGIN = ["/bin/sh", "-c", 'exec "$(command -v bash || echo /bin/sh)" -l -c \'exec "$@"\' login "$@"', "sh"]
NSENTER_FLAGS = {"mnt": "--mount"}


class RouteFailed(Exception):
    """The route is there, but the image does not run a command by it."""


@dataclass(frozen=True)
class Way:
    argv: Sequence[str]
    """The command goes after these words."""
    env: process.Variables = field(default_factory=dict)
    typed: bool = False
    """The command goes to standard input instead."""


@dataclass(frozen=True)
class Route:
    name: str
    enter: Callable[[], AbstractContextManager[Way]]
    """Raises Unavailable if this machine or this image has no such route."""
    entrypoint: bool = False
    scripts: bool = True
    """Whether any of the image's start-up scripts runs."""
    patience: float = 0
    """Seconds that the runtime itself may need."""


class Routes:
    def __init__(self, subject: TestedImage, timeout: float, srun_options: Sequence[str] = ()) -> None:
        self._subject = subject
        self._timeout = timeout
        self._srun_options = srun_options

    def all(self) -> list[Route]:
        other = ["--user", f"{OTHER_UID}:{OTHER_UID}", "--env", f"HOME={OTHER_HOME}"]
        routes = [
            Route("docker run, root", lambda: self._docker_run(["--user", "0"]), entrypoint=True, scripts=False),
            Route("docker run, other user", lambda: self._docker_run(other), entrypoint=True, scripts=False),
            Route("docker exec", self._docker_exec, scripts=False),
            Route("docker, login shell", lambda: self._docker_run([], LOGIN), entrypoint=True),
            Route("enroot start", self._enroot, entrypoint=True),
            Route("srun with pyxis", self._pyxis, patience=enroot.QUEUE_SECONDS + 240),
            Route("apptainer exec", lambda: self._apptainer("exec")),
            Route("apptainer run", lambda: self._apptainer("run"), entrypoint=True),
            Route("apptainer shell", lambda: self._apptainer("shell")),
        ]
        holders: dict[str, Callable[[], AbstractContextManager[int]]] = {
            "docker": self._docker_pid,
            "enroot": lambda: self._held(self._enroot()),
            "apptainer": lambda: self._held(self._apptainer("exec")),
        }
        for name, holder in holders.items():
            routes.append(Route(f"attach to {name}", functools.partial(_attach, holder), scripts=name != "docker"))
            routes.append(Route(f"nsenter {name}, login shell", functools.partial(_nsenter, holder)))
        return routes

    def plain(self) -> list[Route]:
        """Routes that add as little as they can, to see the image as its author did. The best comes first."""
        return [
            Route("docker", lambda: self._docker_run(["--entrypoint", ""])),
            Route("apptainer", lambda: self._apptainer("exec", ["--no-mount", "home,cwd"])),
            Route("enroot", lambda: self._enroot(["--root", "--rc", str(self._subject.plain_rc())])),
        ]

    @contextlib.contextmanager
    def _docker(self, options: Sequence[str]) -> Iterator[tuple[list[str], list[str]]]:
        """The client with the container's name, and the command that starts the container."""
        daemon, image = self._subject.docker()
        with daemon.container(image, options) as (name, argv):
            yield [argv[0], name], argv

    @contextlib.contextmanager
    def _docker_run(self, options: Sequence[str], prefix: Sequence[str] = ()) -> Iterator[Way]:
        with self._docker(options) as (_, argv):
            yield Way([*argv, *prefix])

    @contextlib.contextmanager
    def _docker_held(self) -> Iterator[list[str]]:
        with self._docker([]) as (container, argv), self._held(contextlib.nullcontext(Way(argv))):
            try:
                yield container
            finally:
                # The client would sit out a request to stop.
                process.run([container[0], "kill", container[1]])

    @contextlib.contextmanager
    def _docker_exec(self) -> Iterator[Way]:
        with self._docker_held() as (client, name):
            yield Way([client, "exec", name])

    @contextlib.contextmanager
    def _docker_pid(self) -> Iterator[int]:
        if not self._subject.docker()[0].is_local or os.geteuid() != 0:
            raise Unavailable("it needs root on the daemon's machine")
        with self._docker_held() as (client, name):
            found = process.run([client, "inspect", "--format", "{{.State.Pid}}", name])
            if not found.text.isdigit():
                raise RouteFailed("the container stopped at once")
            yield int(found.text)

    @contextlib.contextmanager
    def _enroot(self, options: Sequence[str] = ()) -> Iterator[Way]:
        yield Way(["enroot", "start", "--env", OURS, *options, self._subject.enroot()], enroot.gpu_hook_variables())

    @contextlib.contextmanager
    def _pyxis(self) -> Iterator[Way]:
        srun = enroot.srun_command(self._srun_options, self._timeout)
        yield Way(["env", OURS, *srun, f"--container-image={self._subject.file('sqsh')}"], enroot.gpu_hook_variables())

    @contextlib.contextmanager
    def _apptainer(self, action: str, options: Sequence[str] = ()) -> Iterator[Way]:
        argv = apptainer.command(action, "--env", OURS, *options, *self._subject.apptainer())
        yield Way(argv, typed=action == "shell")

    @contextlib.contextmanager
    def _held(self, entering: AbstractContextManager[Way]) -> Iterator[int]:
        """Keep a container running, and give the number that its process has for itself."""
        with entering as way, process.running([*way.argv, *HOLD], env=way.env) as child:
            if (found := child.wait_for(rb"imgbuild-holds (\d+)\n", self._timeout)) is None:
                raise RouteFailed("the container never ran its command; the entrypoint may have taken over")
            yield int(found[1])


@contextlib.contextmanager
def _attach(holder: Callable[[], AbstractContextManager[int]]) -> Iterator[Way]:
    with holder() as pid:
        yield Way([sys.executable, "-m", "imgbuild", "attach", str(pid), "--"])


@contextlib.contextmanager
def _nsenter(holder: Callable[[], AbstractContextManager[int]]) -> Iterator[Way]:
    if not (nsenter := shutil.which("nsenter")):
        raise Unavailable("nsenter is not installed")
    with holder() as pid:
        try:
            target = contained_process(pid)
            flags = [NSENTER_FLAGS.get(name, f"--{name}") for name in foreign_namespaces(target)]
        except (Error, OSError) as error:
            raise Unavailable(f"the container cannot be entered: {error}") from error
        if os.geteuid() != 0 and "--user" not in flags:
            raise Unavailable("this runtime's containers need root to enter")
        # As condor_ssh_to_job arrives: with the host's few variables, and none of the job's.
        bare = ["env", "-i", "PATH=/usr/bin:/bin", f"HOME={OTHER_HOME}"]
        yield Way([*bare, nsenter, "--target", target.name, *flags, "--preserve-credentials", "--root", *LOGIN])
