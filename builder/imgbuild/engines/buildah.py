"""buildah and podman, which share a store and most of a command line."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from imgbuild.engines.auth import RegistryAuth, registry_auth
from imgbuild.engines.described import described_config
from imgbuild.engines.external import BuildRequest, DockerfileEngine
from imgbuild.engines.protocol import Traits, platform_option
from imgbuild.errors import Error
from imgbuild.oci.archive import open_archive
from imgbuild.oci.image import Config, Opener, parse_config
from imgbuild.oci.platform import Platform
from imgbuild.oci.reference import DIGEST, Reference
from imgbuild.progress import Task
from imgbuild.registry.credentials import Access
from imgbuild.render.stage import Copying
from imgbuild.runtimes import Unavailable
from imgbuild.system import cache, local, process
from imgbuild.system.subordinate import has_subordinate_ids

RESULTS = "/run/imgbuild-results"
# It fails on purpose, so that the builder commits no layer.
SAVE_RESULTS = f'"$@" >{RESULTS}/stdout 2>{RESULTS}/stderr; echo "$?" >{RESULTS}/status; exit 1'
NO_SUBORDINATE_IDS = "you have no subordinate ids, which need uidmap and a range in /etc/subuid and /etc/subgid"


class Buildah(DockerfileEngine):
    traits = Traits(
        Copying(
            keeps_status=True, renames_to_ascii_only=True, takes_links_for_directories=True, loses_mount_points=True
        ),
        sees_changed_mounts=False,
    )
    loads_top_layers = True

    def __init__(self, program: str, network: str | None = None, *, strict: bool = False) -> None:
        """With `strict`, refuse a machine where only some images can be built."""
        if strict and not has_subordinate_ids():
            raise Unavailable(NO_SUBORDINATE_IDS)
        self.name = program
        # Both refuse to work when DOCKER_CONFIG names a directory without a config.json.
        has_config = os.access(Path(os.environ.get("DOCKER_CONFIG", ""), "config.json"), os.R_OK)
        self._variables = {} if has_config else {"DOCKER_CONFIG": None}
        if (info := self._call("info")).status:
            raise Unavailable(info.last_line)
        store = re.search(r'(?im)GraphRoot"?: "?([^"\n]+)', info.text)
        if strict and store and local.NETWORK_FILESYSTEMS.fullmatch(kind := local.filesystem_of(Path(store[1]))):
            raise Unavailable(f"its storage {store[1]} is on {kind}, which cannot hold the files of subordinate ids")
        version = re.search(r"\d[\d.]+", self._call("--version").text)
        self.description = f"{program} {version[0] if version else ''}"
        self._copies_every_step = re.search(r'(?i)GraphDriverName"?: "?vfs', info.text) is not None
        self._network = network
        self._options: list[str] = []
        self._note: str | None = None

    def _call(self, *words: str) -> process.Result:
        return process.run([self.name, *words], env=self._variables)

    def adjust_to(self, base: str) -> str:
        if self._note is None:
            self._options, self._note = self._first_that_works(base)
            if self._copies_every_step:
                self._note += " Its vfs storage copies the whole image at every step; overlay is far quicker."
        return self._note.strip()

    def _first_that_works(self, base: str) -> tuple[list[str], str]:
        ways = [(["--network", self._network] if self._network else [], "")]
        if not self._network:
            ways.append((["--network", "host"], "It cannot make a network, so steps use the host's."))
        # A chroot always has the host's network.
        if self._network in (None, "host") and "BUILDAH_ISOLATION" not in os.environ:
            ways.append((["--isolation", "chroot"], "It cannot start containers, so steps run in a chroot."))
        for options, note in ways:
            ran, failure = self._run_as_step(base, ["/bin/sh", "-c", ":"], options)
            if ran:
                return options, note
        raise Error(
            f"{self.name} cannot run /bin/sh in {base}",
            details=failure.tail,
            advice="The base needs a shell; another processor's needs qemu-user-static; a user who is not root\n"
            "needs uidmap, and a range in /etc/subuid and /etc/subgid.",
        )

    def _build_command(self, options: Sequence[str]) -> list[str]:
        # Only Docker's format has HEALTHCHECK, and enroot cannot import the OCI format from every registry.
        return [self.name, "build", "--format", "docker", "--pull=never", "--force-rm", *options]

    def build_context(self, request: BuildRequest, on_line: Callable[[str], None]) -> process.Result:
        options = ["--layers", *self._options, *request.options(), *_tls_options(request.auth)]
        options += [f"--cache-from={name}" for name in dict.fromkeys(name.repository for name in request.cache_from)]
        options += [f"--cache-to={request.cache_to.repository}"] if request.cache_to else []
        argv = self._build_command([*options, str(request.directory)])
        return process.follow(argv, on_line, log=request.log, env={**self._variables, **request.auth.variables})

    def run(self, image: str, argv: Sequence[str]) -> process.Result:
        ran, result = self._run_as_step(image, argv, self._options)
        if not ran:
            raise Error(f"{self.name} cannot run a command in {image}", details=result.tail)
        return result

    def _run_as_step(self, image: str, argv: Sequence[str], options: Sequence[str]) -> tuple[bool, process.Result]:
        """Return whether the command ran, and its result. A step works wherever building does; `podman run` may not."""
        with cache.scratch() as scratch:
            results, context = scratch / "results", scratch / "context"
            context.mkdir()
            results.mkdir()
            results.chmod(0o777)
            command = json.dumps(["/bin/sh", "-c", SAVE_RESULTS, "sh", *argv])
            (context / "Dockerfile").write_text(f"FROM {image}\nRUN {command}\n")
            words = [*options, "--layers=false", "--volume", f"{results}:{RESULTS}:z", str(context)]
            built = process.run(self._build_command(words), env=self._variables)
            if not (results / "status").exists():
                return False, built
            stdout, stderr, status = ((results / name).read_bytes() for name in ("stdout", "stderr", "status"))
            return True, process.Result(int(status), stdout, stderr)

    def config(self, image: str) -> Config | None:
        found = self._call("inspect", "--type", "image", image)
        if found.status:
            return None
        document = json.loads(found.stdout)
        if self.name == "podman":
            return described_config(document[0], document[0].get("History") or [])
        return replace(parse_config(document["Config"].encode()), digest=f"sha256:{document['FromImageID']}")

    def pull(self, reference: Reference, platform: Platform, access: Access, task: Task) -> process.Result:
        always = ["--policy", "always"] if self.name == "buildah" else []
        with registry_auth([reference], access) as auth:
            argv = [self.name, "pull", *always, *platform_option(platform), *_tls_options(auth), str(reference)]
            return _explained(process.follow(argv, task.output, env={**self._variables, **auth.variables}))

    def pulled_as(self, reference: Reference) -> str:
        field = "{{.FromImageDigest}}" if self.name == "buildah" else "{{.Digest}}"
        found = self._call("inspect", "--type", "image", "--format", field, str(reference)).text
        return found if DIGEST.fullmatch(found) and not reference.local else ""

    def load(self, archive: Path) -> None:
        loaded = _explained(self._call("pull", "--quiet", f"docker-archive:{archive}"))
        loaded.checked(f"{self.name} cannot load {archive}")

    @contextlib.contextmanager
    def export(self, config: Config, first: int, *, directory: Path, task: Task) -> Iterator[dict[str, Opener]]:
        # A push leaves out each layer that has a file in the layout already, whatever that file holds.
        (directory / "blobs/sha256").mkdir(parents=True)
        for diff_id in set(config.diff_ids[:first]) - set(config.diff_ids[first:]):
            (directory / "blobs" / diff_id.replace(":", "/")).write_text("left out")
        plain = ["--disable-compression"] if self.name == "buildah" else []
        # "." because a colon in the directory's path would be read as the start of the tag.
        argv = [self.name, "push", "--quiet", "--remove-signatures", *plain, config.digest, "oci:.:export"]
        pushed = process.follow(argv, task.output, env=self._variables, cwd=directory)
        pushed.checked(f"{self.name} cannot export layers")
        with open_archive(directory, "", config.platform) as image:
            yield {layer.diff_id: layer.open for layer in image.layers[first:]}

    def tag(self, image: str, reference: Reference) -> None:
        self._call("tag", image, str(reference)).checked(f"{self.name} cannot tag {reference}")

    def as_base(self, image: str) -> contextlib.AbstractContextManager[str]:
        return contextlib.nullcontext(image)


def _explained(result: process.Result) -> process.Result:
    """Put the cause in place of the error at the base's first lchown."""
    if result.status and "lchown" in result.output and not has_subordinate_ids():
        return process.Result(result.status, stderr=f"{NO_SUBORDINATE_IDS}; --engine builtin needs none".encode())
    return result


def _tls_options(auth: RegistryAuth) -> list[str]:
    return ["--tls-verify=false"] if auth.insecure else []
