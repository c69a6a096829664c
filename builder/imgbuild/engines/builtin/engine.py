"""The built-in engine as the pipeline sees it.

It carries out `render`'s instructions itself (stages.py). A step runs in a sandbox (container.py), on an overlay or a
plain tree on the node's own disk, and what it changes (changes.py) goes into the cache as a layer (images.py).
"""

import contextlib
import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from imgbuild import environment
from imgbuild.convert.codec import CODECS
from imgbuild.engines.builtin.container import Command, Container
from imgbuild.engines.builtin.images import Images, StoredImage
from imgbuild.engines.builtin.overlay import Overlay
from imgbuild.engines.builtin.snapshot import Snapshot
from imgbuild.engines.builtin.stages import Build
from imgbuild.engines.protocol import Finish, Job, Made, Traits
from imgbuild.errors import Error
from imgbuild.oci.files import Files
from imgbuild.oci.image import Config, Image, config_from_document
from imgbuild.oci.platform import Platform, native
from imgbuild.oci.reference import Reference, parse_reference
from imgbuild.progress import SILENT, Progress, Task
from imgbuild.registry.credentials import Access
from imgbuild.render.stage import Copying
from imgbuild.runtimes import Unavailable, sandbox
from imgbuild.system import cache, local, process

NETWORKS = (None, "default", "host", "none")
CHANGES_USER = re.compile(r"\b(su|sudo|runuser|setpriv|gosu|chroot|set\w*uid)\b|\.sh\b")


class Builtin:
    name = "builtin"
    traits = Traits(Copying(keeps_status=True), is_in_process=True)

    def __init__(
        self,
        network: str | None = None,
        sandbox_name: str = "auto",
        *,
        building: bool = True,
        compression: str = "gzip",
    ) -> None:
        if sys.platform != "linux":
            raise Unavailable("it needs Linux")
        if network not in NETWORKS:
            raise Unavailable(f"it has no network {network}, only host and none")
        self._images, self._network = Images(), network != "none"
        self._codec = CODECS[compression]
        self._built: dict[tuple[str, ...], Snapshot] = {}  # For the checks, which run on the same files.
        self.description = "builtin"
        if building:
            self._sandbox = found = sandbox.most_capable(sandbox_name)
            through = [] if found.name == "namespace" else [f"through {found.name}"]
            self.description = ", ".join(["builtin", *through, *([] if found.has_overlay else ["without overlays"])])
            self.traits = replace(self.traits, shares_files=found.has_overlay)

    @property
    def store(self) -> Self:
        return self

    def adjust_to(self, base: str) -> str:
        return ""

    def build(self, job: Job) -> Made:
        bases = {name: self._get(name) for name in job.plan.bases}
        if bases[job.plan.base].config.triggers:
            summary = f"{job.plan.base} has ONBUILD instructions, which a recipe does not carry out"
            raise Error(summary, advice="Write them as its first steps, and set `onbuild: skip`.")
        with local.scratch() as scratch:
            secrets = job.write_secrets(scratch)
            build = Build(
                job, self._images, self._sandbox, bases, secrets=secrets, network=self._network, codec=self._codec
            )
            made, snapshot = build.run()
        self._built = {self._get(made.image).config.diff_ids: snapshot}
        return made

    def finish(self, image: str, platform: Platform, finish: Finish) -> str:
        stored = self._get(image)
        runtime, document = stored.config.runtime, json.loads(stored.config.data)
        env = {**runtime.env, **finish.variables, environment.MARKER: "baked" if finish.variables else "declared"}
        labels, cmd = {**runtime.labels, **finish.labels}, finish.cmd or runtime.cmd
        document["config"] |= replace(runtime, env=env, labels=labels, cmd=cmd).document()
        return self._images.save(config_from_document(document), stored.layers)

    def run(self, image: str, argv: Sequence[str]) -> process.Result:
        runtime = self._get(image).config.runtime
        may_change_user = any(map(CHANGES_USER.search, argv))
        command = Command(argv, runtime.env, runtime.workdir or "/", runtime.user, self._network, may_change_user)
        with local.scratch() as scratch:
            snapshot = self._snapshot(image)
            container = Container(self._sandbox, snapshot, command, mounts=(), scratch=scratch)
            result = self._sandbox.run(container.request)
            container.finish()
        return result

    def overlay(self, image: str, scratch: Path, *, with_owners: bool) -> tuple[Files, Overlay]:
        """Return an image's files, and the directories that make them up."""
        snapshot = self._snapshot(image)
        return snapshot.files(), Overlay(snapshot, scratch, with_owners=with_owners)

    def read(self, image: str, path: str) -> bytes:
        return self._snapshot(image).files().read(path, sys.maxsize)

    def _snapshot(self, image: str) -> Snapshot:
        stored = self._get(image)
        return self._built.get(stored.config.diff_ids) or Snapshot(stored.layers, self._images, self._codec, SILENT)

    def _get(self, image: str) -> StoredImage:
        if (stored := self._images.find(image)) is None:
            raise Error(f"{image} was removed from the cache meanwhile", advice="Build again.")
        return stored

    def config(self, image: str) -> Config | None:
        return stored.config if (stored := self._images.find(image)) else None

    @contextlib.contextmanager
    def open(self, config: Config, progress: Progress) -> Iterator[Image]:
        yield Image(config, tuple(map(self._images.layer, self._get(config.digest).layers)))

    def pull(self, reference: Reference, platform: Platform, access: Access, task: Task) -> process.Result:
        from imgbuild.registry.repository import Repository

        try:
            repository = Repository(reference, access)
            remote = repository.image(platform, keep_in=cache.directory("blobs"))
            image = self._images.pull(remote, self._codec, task)
        except Error as error:
            return process.Result(1, stderr=" ".join(str(error).splitlines()).encode())
        self._images.tag(image, reference, pulled_as=repository.digest())
        return process.Result(0)

    def pulled_as(self, reference: Reference) -> str:
        return self._images.pulled_as(reference)

    def add(self, image: Image, name: Reference, *, parent: Config | None, progress: Progress) -> str:
        with progress.task(f"Loading {name} into {self.name}") as task:
            self._images.tag(digest := self._images.add_image(image, task.advance), name)
        return digest

    def load(self, archive: Path) -> None:
        from imgbuild.oci.archive import names_in, open_archive

        with open_archive(archive, "", native()) as image:
            digest = self._images.add_image(image, lambda size: None)
        for name in names_in(archive):
            self._images.tag(digest, parse_reference(name))

    def tag(self, image: str, reference: Reference) -> None:
        self._images.tag(self._get(image).config.digest, reference)
