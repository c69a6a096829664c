"""The built-in engine as the pipeline sees it.

It carries out `render`'s instructions itself (stages.py). A step runs in a sandbox (container.py), on an overlay or a
plain tree on the node's own disk, and what it changes (changes.py) goes into the cache as a layer (images.py).
"""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from imgbuild import environment
from imgbuild.convert.codec import CODECS
from imgbuild.engines.builtin.container import Command, Container
from imgbuild.engines.builtin.images import Images, StoredImage
from imgbuild.engines.builtin.overlay import Overlay
from imgbuild.engines.builtin.snapshot import Snapshot
from imgbuild.engines.builtin.stages import Build, Job
from imgbuild.errors import Error
from imgbuild.oci.files import Files
from imgbuild.oci.image import Config, Image, config_from_document
from imgbuild.oci.platform import Platform, native
from imgbuild.oci.reference import Reference, parse_reference
from imgbuild.progress import SILENT, Task
from imgbuild.registry.credentials import Access
from imgbuild.runtimes import Unavailable, sandbox
from imgbuild.system import cache, local, process

NETWORKS = (None, "default", "host", "none")


class Builtin:
    name = "builtin"
    loads_top_layers = False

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

    @property
    def has_overlay(self) -> bool:
        return self._sandbox.has_overlay

    def adjust_to(self, base: str) -> str:
        if self._sandbox.keeps_owners:
            return ""
        return (
            "this machine cannot keep the owners that `run` steps set: new files belong to the step's user, "
            "and changed files lose their capabilities.\nA .sqsh or SIF has no owners anyway. Keeping them needs "
            "user namespaces, Linux 5.5 or later, and extended attributes in IMGBUILD_SCRATCH."
        )

    def execute(self, job: Job) -> str:
        """Build an image on bases that are here already, and return its ID."""
        bases = {name: self._get(name) for name in job.plan.bases}
        if (json.loads(bases[job.plan.base].config.data).get("config") or {}).get("OnBuild"):
            raise Error(f"{job.plan.base} has ONBUILD instructions, which the built-in engine does not carry out")
        build = Build(job, self._images, self._sandbox, bases, network=self._network, codec=self._codec)
        image, snapshot = build.run()
        self._built = {self._get(image).config.diff_ids: snapshot}
        return image

    def finish(self, image: str, variables: Mapping[str, str], labels: Mapping[str, str]) -> str:
        """Add the baked variables and the labels to an image's config, and return the new ID."""
        stored = self._get(image)
        runtime, document = stored.config.runtime, json.loads(stored.config.data)
        env = {**runtime.env, **variables, environment.MARKER: "baked" if variables else "declared"}
        document["config"] |= replace(runtime, env=env, labels={**runtime.labels, **labels}).document()
        return self._images.save(config_from_document(document), stored.layers)

    def run(self, image: str, argv: Sequence[str]) -> process.Result:
        runtime = self._get(image).config.runtime
        command = Command(argv, runtime.env, runtime.workdir or "/", runtime.user, self._network)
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

    def image(self, config: Config) -> Image:
        return Image(config, tuple(map(self._images.layer, self._get(config.digest).layers)))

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

    def add(self, image: Image, name: Reference, task: Task) -> str:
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
