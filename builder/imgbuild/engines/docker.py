"""Docker as an engine. Builds use the client program, since the Python library has no BuildKit."""

import contextlib
import functools
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import docker.errors

from imgbuild.engines.auth import registry_auth
from imgbuild.engines.described import described_config, docker_history
from imgbuild.engines.external import BuildRequest, DockerfileEngine
from imgbuild.engines.protocol import Traits, platform_option
from imgbuild.engines.receiver import LayerReceiver
from imgbuild.errors import Error
from imgbuild.oci.archive import open_archive
from imgbuild.oci.image import Config, Opener
from imgbuild.oci.platform import Platform
from imgbuild.oci.reference import Reference, parse_reference
from imgbuild.progress import Task
from imgbuild.registry.credentials import Access
from imgbuild.render.stage import Copying
from imgbuild.runtimes import Unavailable
from imgbuild.runtimes.docker import FAILURES, Daemon
from imgbuild.system import limits, process, web

FIRST_BUILDX_CLIENT = 23
IDLE_SECONDS = 20
NO_CREDENTIALS = {"X-Registry-Auth": "e30="}  # {} in base64
# A push takes about this many times as long for each byte as `docker save`, because the daemon compresses.
PUSH_COST = 4
ALWAYS_PUSH_BYTES = 64 << 20
# Attestations carry the time of the build, so the same build would get another ID.
BUILD_VARIABLES = {"DOCKER_BUILDKIT": "1", "BUILDX_NO_DEFAULT_ATTESTATIONS": "1", "DOCKER_CLI_HINTS": "false"}


class Docker(DockerfileEngine):
    name = "docker"
    traits = Traits(Copying(keeps_status=True))

    def __init__(self, network: str | None = None, *, building: bool = True) -> None:
        self.daemon = Daemon(network)
        self.description = f"Docker {self.daemon.version}"
        self.loads_top_layers = not self.daemon.uses_containerd
        self._api = self.daemon.api
        if building:
            # A client that cannot build, or podman under Docker's name, may come first on PATH.
            self.daemon.client = next(filter(_has_buildkit, self.daemon.clients), "")
            if not self.daemon.client:
                raise Unavailable("its client cannot use BuildKit; install the buildx plugin")

    def adjust_to(self, base: str) -> str:
        return "The daemon has no bridge, so steps use the host's network." if self.daemon.lacks_bridge else ""

    def build_context(self, request: BuildRequest, on_line: Callable[[str], None]) -> process.Result:
        client, options = self.daemon.client, [*self.daemon.network_options, *request.options()]
        options += [f"--cache-from={name}" for name in request.cache_from]
        if request.cache_to:
            # The daemon's own builder can export only an inline cache.
            options += ["--build-arg", "BUILDKIT_INLINE_CACHE=1", "--tag", str(request.cache_to)]
        # In containerd's store an ID is the digest of a manifest, and not of the config.
        # There, many releases of buildx write an ID that the daemon does not know.
        metadata = request.result.with_name("metadata.json")
        if self.daemon.uses_containerd and _client_version(client) >= FIRST_BUILDX_CLIENT:
            options += ["--metadata-file", str(metadata)]
        variables = {**BUILD_VARIABLES, **request.auth.variables}
        argv = [client, "build", "--progress", "plain", *options, str(request.directory)]
        built = process.follow(argv, on_line, log=request.log, env=variables)
        if metadata.exists() and not built.status:
            request.result.write_text(json.loads(metadata.read_bytes())["containerimage.digest"])
        if request.cache_to and not built.status:
            pushed = process.run([client, "push", "--quiet", str(request.cache_to)], env=variables)
            pushed.checked(f"Docker cannot push the cache to {request.cache_to}")
        return built

    def run(self, image: str, argv: Sequence[str]) -> process.Result:
        with self.daemon.container(image, ["--entrypoint", argv[0]]) as (_, start):
            return process.run([*start, *argv[1:]])

    def remove(self, image: str) -> None:
        with contextlib.suppress(docker.errors.APIError):
            self._api.remove_image(image, noprune=True)

    def _inspect(self, image: str) -> Any:
        with _reporting(f"inspect {image}"):
            return self._api.inspect_image(image)  # type: ignore[no-untyped-call]

    def config(self, image: str) -> Config | None:
        with _reporting(f"inspect {image}"), contextlib.suppress(docker.errors.NotFound):
            found = self._api.inspect_image(image)  # type: ignore[no-untyped-call]
            steps = []
            # containerd gives no history for an image that it has not unpacked, such as another platform's.
            with contextlib.suppress(docker.errors.APIError):
                steps = self._api.history(found["Id"])  # type: ignore[no-untyped-call]
            return described_config(found, docker_history(steps, len(found["RootFS"].get("Layers") or ())))
        return None

    def pull(self, reference: Reference, platform: Platform, access: Access, task: Task) -> process.Result:
        argv = [self.daemon.client, "pull", *platform_option(platform), str(reference)]
        with registry_auth([reference], access) as auth:
            return process.follow(argv, task.output, env=auth.variables)

    def pulled_as(self, reference: Reference) -> str:
        names = map(parse_reference, self._inspect(str(reference)).get("RepoDigests") or ())
        return next((name.digest for name in names if name.repository == reference.repository), "")

    def load(self, archive: Path) -> None:
        self.daemon.call("load", "--input", str(archive)).checked(f"Docker cannot load {archive}")

    @contextlib.contextmanager
    def export(self, config: Config, first: int, *, directory: Path, task: Task) -> Iterator[dict[str, Opener]]:
        # containerd saves its blobs as they are, and its pushes do not say which layer is which.
        by_push = first and self.daemon.is_local and not self.daemon.uses_containerd
        by_push = by_push and limits.within_ulimits() > 1  # The receiver needs threads.
        if by_push and (files := self._top_layers(config, first, directory=directory, task=task)):
            yield {diff_id: functools.partial(io.FileIO, path) for diff_id, path in files.items()}
            return
        if first:
            task.detail("by `docker save` of the whole image")
        archive = directory / "image.tar"
        self.daemon.call("save", "--output", str(archive), config.digest).checked("Docker cannot export layers")
        with open_archive(archive, "", config.platform) as image:
            yield {layer.diff_id: layer.open for layer in image.layers}

    def _top_layers(self, config: Config, first: int, *, directory: Path, task: Task) -> dict[str, Path] | None:
        """Get the layers by a push. None if saving is quicker, or the daemon cannot reach us, as in Docker Desktop."""
        found = self._inspect(config.digest)
        if not found["RepoTags"]:
            return None  # Removing the temporary tag would delete the image.
        receiver = LayerReceiver(config.diff_ids, first, directory=directory, advance=task.advance)
        name = receiver.reference
        # The library's push() cannot be cut short.
        url = f"{self._api.base_url}/v{self._api.api_version}/images/{name.repository}/push?tag={name.tag}"
        with receiver.serving(), contextlib.ExitStack() as stack, contextlib.suppress(*web.FAILURES):
            self.tag(config.digest, name)
            stack.callback(self.remove, str(name))
            answer = stack.enter_context(self._api.post(url, headers=NO_CREDENTIALS, stream=True, timeout=IDLE_SECONDS))
            events = (json.loads(line) for line in answer.iter_lines(None) if line)
            return receiver.follow(events, max(found["Size"] // PUSH_COST, ALWAYS_PUSH_BYTES))
        return None

    def tag(self, image: str, reference: Reference) -> None:
        with _reporting(f"tag {reference}"):
            self._api.tag(image, reference.repository, reference.tag, force=True)

    @contextlib.contextmanager
    def as_base(self, image: str) -> Iterator[str]:
        # BuildKit would look for an ID on Docker Hub.
        name = Reference("localhost", "imgbuild-unbaked", image[7:19])
        self.tag(image, name)
        try:
            yield str(name)
        finally:
            self.remove(str(name))


@functools.cache
def _client_version(client: str) -> int:
    """Return its major version, or 0 if it is podman under Docker's name."""
    version = re.match(r"Docker version (\d+)", process.run([client, "--version"]).text)
    return int(version[1]) if version else 0


def _has_buildkit(client: str) -> bool:
    if (version := _client_version(client)) < FIRST_BUILDX_CLIENT:
        return version > 0
    return process.run([client, "buildx", "version"]).status == 0


@contextlib.contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except FAILURES as error:
        raise Error(f"Docker cannot {action}: {getattr(error, 'explanation', None) or web.reason(error)}") from error
