"""A Docker daemon, and the client that talks to it."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import docker
import docker.errors

from imgbuild.launch import Start
from imgbuild.runtimes import Unavailable, oci_cli
from imgbuild.system import process, web

if TYPE_CHECKING:
    from imgbuild.engines.docker import Docker
    from imgbuild.launch.image import LaunchImage
    from imgbuild.run.image import RunImage

PING_SECONDS = 10
REQUEST_SECONDS = 600
FAILURES = (docker.errors.DockerException, *web.FAILURES)


def here(source: "RunImage", gpu: str) -> "tuple[LaunchImage, Start]":
    engine, config = source.in_engine("docker")
    daemon = cast("Docker", engine).daemon
    if not daemon.is_local:
        raise Unavailable("its daemon is on another machine, which does not have the current directory")
    # Without an init, the command would be process 1, which does not die of Ctrl-C or SIGTERM.
    words = [daemon.client, "run", "--init", *daemon.network_options]
    # Under a rootless daemon, root is the user.
    is_rootless = "rootless" in str(daemon.api.info().get("SecurityOptions"))
    words += ["--user", "0:0" if is_rootless else f"{os.getuid()}:{os.getgid()}"]
    words += [] if is_rootless else [f"--group-add={group}" for group in os.getgroups()]
    nvidia = ["--gpus", "all"] if shutil.which("nvidia-container-cli") else []
    return oci_cli.start(words, config, gpu, nvidia=nvidia, uid=0 if is_rootless else None, always_try=False)


class Daemon:
    """The daemon of DOCKER_HOST or of the current context. Raises Unavailable if none answers."""

    def __init__(self, network: str | None = None) -> None:
        on_path = (Path(directory, "docker") for directory in os.get_exec_path())
        self.clients = [str(path) for path in on_path if path.is_file() and os.access(path, os.X_OK)]
        if not self.clients:
            raise Unavailable("it is not installed")
        self.client = self.clients[0]
        host = os.environ.get("DOCKER_HOST") or self._current_endpoint()
        self.is_local = host.startswith("unix://")
        try:
            self.api = docker.from_env(timeout=PING_SECONDS, environment={**os.environ, "DOCKER_HOST": host}).api
            self.api.timeout = REQUEST_SECONDS
            self.version = self.api.version()["Version"]
            self.uses_containerd = "containerd" in str(self.api.info().get("DriverStatus"))
            self.lacks_bridge = not network and not any(found["Name"] == "bridge" for found in self.api.networks())
        except FAILURES as error:
            raise Unavailable(f"no daemon answers at {host}: {web.reason(error)}") from error
        network = "host" if self.lacks_bridge else network
        self.network_options = ["--network", network] if network else []

    def _current_endpoint(self) -> str:
        found = self.call("context", "inspect", "--format", "{{.Endpoints.docker.Host}}")
        return found.text if found.status == 0 and found.text else "unix:///var/run/docker.sock"

    def call(self, *arguments: str) -> process.Result:
        return process.run([self.client, *arguments])

    @contextlib.contextmanager
    def container(self, image: str, options: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
        """Yield a container's name and the command that starts it. It is removed afterwards, even if it runs."""
        name = f"imgbuild-{os.urandom(6).hex()}"
        common = ["--rm", "--name", name, "--pull=never", "--no-healthcheck", "--sig-proxy=false"]
        try:
            yield name, [self.client, "run", *common, *self.network_options, *options, image]
        finally:
            with contextlib.suppress(*FAILURES):
                self.api.remove_container(name, v=True, force=True)
