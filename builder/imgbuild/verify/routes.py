"""The ways into a container, each with the runtime's own command."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from imgbuild.errors import Error
from imgbuild.runtimes import ON_NODES, Unavailable, apptainer, enroot, pyxis
from imgbuild.runtimes.container import contained_process, foreign_namespaces
from imgbuild.schedulers import slurm
from imgbuild.system import process
from imgbuild.verify import hostile, world
from imgbuild.verify.failure import RouteFailed
from imgbuild.verify.image import TestedImage

OTHER_UID = "1457"
OTHER_HOME = "/tmp/another-home"
HOLD = ["/bin/sh", "-c", Path(__file__).with_name("hold.sh").read_text()]
MARKER = "IMGBUILD_VERIFY=1"  # probe.sh kills only processes that have this variable.
IN_SLURM = [word for pair in hostile.SLURM.items() for word in ("--env", "=".join(pair))]
LOGIN = ["/bin/sh", "-c", Path(__file__).with_name("login.sh").read_text(), "sh"]


@dataclass(frozen=True)
class Launcher:
    """The words that go before a command, to run it in the container."""

    argv: Sequence[str]
    env: process.Variables = field(default_factory=dict)
    via_stdin: bool = False  # The command goes to standard input instead.
    carrying: Callable[[Sequence[str]], Sequence[str]] | None = None  # Returns the words that stand for the command.


@dataclass(frozen=True)
class Route:
    name: str
    # Raises Unavailable if this machine or this image has no such route.
    enter: Callable[[], AbstractContextManager[Launcher]]
    entrypoint: bool = False
    scripts: bool = True  # Whether any of the image's start-up scripts runs.
    extra_seconds: float = 0  # Added to the timeout, for a runtime that queues.
    read_only: bool = False  # Only /tmp and the volumes can be written, and no script moves the caches there.
    volumes: bool = False  # Whether the image's volumes must be writable.
    job: bool = False


Holder = Callable[[], AbstractContextManager[int]]  # Keeps a container running, and yields the PID of its process.


class Routes:
    def __init__(self, image: TestedImage, timeout: float, srun_options: Sequence[str], *, has_glvnd: bool) -> None:
        self._has_glvnd = has_glvnd
        self._image = image
        self._timeout = timeout
        self._srun_options = srun_options

    def all(self) -> list[Route]:
        other = ["--user", f"{OTHER_UID}:{OTHER_UID}", "--env", f"HOME={OTHER_HOME}"]
        routes = [
            Route("docker run, root", lambda: self._docker_run(["--user", "0"]), entrypoint=True, scripts=False),
            Route(
                "docker run, other user", lambda: self._docker_run(other), entrypoint=True, scripts=False, volumes=True
            ),
            Route("docker run, read-only", self._docker_read_only, entrypoint=True, scripts=False, read_only=True),
            Route("docker exec", self._docker_exec, scripts=False),
            Route("docker, login shell", lambda: self._docker_run(IN_SLURM, LOGIN), entrypoint=True),
            Route("enroot start", lambda: self._enroot(self._enroot_planted()), entrypoint=True, volumes=True),
            Route("srun with pyxis", self._pyxis, extra_seconds=slurm.QUEUE_SECONDS + 240),
            Route("apptainer exec", lambda: self._on_node("exec")),
            Route("apptainer run", lambda: self._on_node("run"), entrypoint=True),
            Route("apptainer shell", lambda: self._on_node("shell")),
        ]
        for runtime in ON_NODES:
            seconds = slurm.QUEUE_SECONDS + 240
            routes.append(
                Route(f"job, {runtime}", partial(self._job, runtime), extra_seconds=seconds, volumes=True, job=True)
            )
        holders: dict[str, Holder] = {
            "docker": self._docker_pid,
            "enroot": lambda: self._held(self._enroot()),
            "apptainer": lambda: self._held(self._apptainer("exec")),
        }
        for name, holder in holders.items():
            routes.append(Route(f"attach to {name}", partial(_attach, holder), scripts=name != "docker"))
            routes.append(Route(f"nsenter {name}, login shell", partial(_nsenter, holder)))
        return routes

    def plain(self) -> list[Route]:
        """Routes that add as little as they can, to see the image as its author did. The best comes first."""
        return [
            Route("docker", lambda: self._docker_run(["--entrypoint", ""])),
            Route("apptainer", lambda: self._apptainer("exec", ["--no-mount", "home,cwd"])),
            Route("enroot", lambda: self._enroot(["--root", "--rc", str(enroot.SKIP_ENTRYPOINT)])),
        ]

    @contextmanager
    def _docker_run(self, options: Sequence[str], prefix: Sequence[str] = ()) -> Iterator[Launcher]:
        daemon, image = self._image.docker
        with daemon.container(image, options) as (_, argv):
            yield Launcher([*argv, *prefix])

    def _docker_read_only(self) -> AbstractContextManager[Launcher]:
        if not self._image.docker[0].is_local:
            raise Unavailable("the daemon is on another machine")
        options = ["--user", f"{OTHER_UID}:{OTHER_UID}", "--read-only", "--tmpfs", "/tmp:exec,mode=1777"]
        home = ["--volume", f"{self._image.planted.home}:{hostile.HOME}:ro", "--env", f"HOME={hostile.HOME}"]
        return self._docker_run([*options, *home])

    def _enroot_planted(self) -> list[str]:
        mount = f"{self._image.planted.home}:{hostile.HOME}:x-create=dir,bind,rw".replace(" ", r"\040")
        return ["--mount", mount, "--env", f"HOME={hostile.HOME}", *IN_SLURM]

    def _on_node(self, action: str) -> AbstractContextManager[Launcher]:
        planted = self._image.planted
        options = [
            "--home",
            f"{planted.home}:{hostile.HOME}",
            "--bind",
            f"{planted.glvnd}:/.singularity.d/libs/{planted.glvnd.name}",
        ]
        return self._apptainer(action, options if self._has_glvnd else options[:2])

    @contextmanager
    def _job(self, runtime: str) -> Iterator[Launcher]:
        """The script that `imgbuild job` writes, submitted from a login node that has software of its own."""
        with world.job(runtime, self._image, self._srun_options, self._timeout, tasks=1) as job:
            yield Launcher(job.salloc, {**job.env, **hostile.VARIABLES}, carrying=job.script)

    @contextmanager
    def _docker_held(self) -> Iterator[str]:
        daemon, image = self._image.docker
        with daemon.container(image, []) as (name, argv), self._held(nullcontext(Launcher(argv))):
            try:
                yield name
            finally:
                daemon.call("kill", name)  # The client does not stop on SIGTERM.

    @contextmanager
    def _docker_exec(self) -> Iterator[Launcher]:
        daemon, _ = self._image.docker
        with self._docker_held() as name:
            yield Launcher([daemon.client, "exec", name])

    @contextmanager
    def _docker_pid(self) -> Iterator[int]:
        daemon, _ = self._image.docker
        if not daemon.is_local or os.geteuid() != 0:
            raise Unavailable("it needs root on the daemon's machine")
        with self._docker_held() as name:
            if not (pid := daemon.call("inspect", "--format", "{{.State.Pid}}", name).text).isdigit():
                raise RouteFailed("the container stopped at once")
            yield int(pid)

    @contextmanager
    def _enroot(self, options: Sequence[str] = ()) -> Iterator[Launcher]:
        yield Launcher(["enroot", "start", "--env", MARKER, *options, self._image.enroot], enroot.gpu_hook_variables())

    @contextmanager
    def _pyxis(self) -> Iterator[Launcher]:
        slurm.require()
        pyxis.require(self._timeout)
        srun = slurm.srun_command(self._srun_options, tasks=1)
        argv = ["env", MARKER, *srun, f"--container-image={self._image.file('sqsh')}"]
        yield Launcher(argv, enroot.gpu_hook_variables())

    @contextmanager
    def _apptainer(self, action: str, options: Sequence[str] = ()) -> Iterator[Launcher]:
        argv = apptainer.command(action, "--env", MARKER, *options, *self._image.apptainer)
        yield Launcher(argv, via_stdin=action == "shell")

    @contextmanager
    def _held(self, entering: AbstractContextManager[Launcher]) -> Iterator[int]:
        """The PID is as seen from inside the container."""
        with entering as launcher, process.running([*launcher.argv, *HOLD], env=launcher.env) as child:
            if (found := child.wait_for(rb"imgbuild-holds (\d+)\n", self._timeout)) is None:
                raise RouteFailed("the container never ran its command; the entrypoint may have taken over")
            yield int(found[1])


@contextmanager
def _attach(holder: Holder) -> Iterator[Launcher]:
    with holder() as pid:
        yield Launcher([sys.executable, "-m", "imgbuild", "attach", str(pid), "--"])


@contextmanager
def _nsenter(holder: Holder) -> Iterator[Launcher]:
    if not (nsenter := shutil.which("nsenter")):
        raise Unavailable("nsenter is not installed")
    with holder() as pid:
        try:
            target = contained_process(pid)
            flags = ["--mount" if name == "mnt" else f"--{name}" for name in foreign_namespaces(target)]
        except (Error, OSError) as error:
            raise Unavailable(f"the container cannot be entered: {error}") from error
        if os.geteuid() != 0 and "--user" not in flags:
            raise Unavailable("this runtime's containers need root to enter")
        # Enter as condor_ssh_to_job does: with a few of the host's variables, and none of the job's.
        bare = ["env", "-i", "PATH=/usr/bin:/bin", f"HOME={OTHER_HOME}"]
        yield Launcher([*bare, nsenter, "--target", target.name, *flags, "--preserve-credentials", "--root", *LOGIN])
