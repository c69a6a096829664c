"""Base classes for engines that are other programs, which build a generated Dockerfile or definition file."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from imgbuild.engines.auth import RegistryAuth, registry_auth
from imgbuild.engines.protocol import Finish, Job, Made, platform_option
from imgbuild.engines.steplog import StepFailed
from imgbuild.engines.trace import Trace
from imgbuild.errors import Error
from imgbuild.oci.image import Config, Image, Layer, Opener, Readable
from imgbuild.oci.platform import Platform
from imgbuild.oci.reference import Reference, parse_reference
from imgbuild.oci.writer import write_archive
from imgbuild.progress import Progress, Task
from imgbuild.render import context
from imgbuild.render.dockerfile import render_finish
from imgbuild.system import cache, process

# Now and then a message between Docker and its client is cut short. That is no step's fault, so we try once more.
CUT_SHORT = "failed to solve: rpc error: code = Internal desc = unexpected EOF"


@dataclass(frozen=True)
class BuildRequest:
    directory: Path  # The build context.
    result: Path  # Where the builder leaves the image's ID, or for Apptainer the SIF itself.
    platform: Platform
    log: Path | None = None
    secrets: Path | None = None  # A directory with a file for each secret.
    agents: Mapping[str, Path] = field(default_factory=dict)
    arguments: Mapping[str, str] = field(default_factory=dict)
    no_cache: bool = False
    cache_from: Sequence[Reference] = ()
    cache_to: Reference | None = None
    auth: RegistryAuth = field(default_factory=RegistryAuth)

    def options(self) -> list[str]:
        """The options that `docker build` and `buildah build` spell alike."""
        options = ["--iidfile", str(self.result), *platform_option(self.platform)]
        if self.no_cache:
            options.append("--no-cache")
        for path in sorted(self.secrets.iterdir()) if self.secrets else ():
            options += ["--secret", f"id={path.name},src={path}"]
        options += (f"--ssh={name}={socket}" for name, socket in self.agents.items())
        for name, value in self.arguments.items():
            options += ["--build-arg", f"{name}={value}"]
        return options

    def image_id(self) -> str:
        return "sha256:" + self.result.read_text().strip().removeprefix("sha256:")


class ExternalEngine(ABC):
    name: str

    @abstractmethod
    def build_context(self, request: BuildRequest, on_line: Callable[[str], None]) -> process.Result: ...

    @abstractmethod
    def run(self, image: str, argv: Sequence[str]) -> process.Result: ...

    def build(self, job: Job) -> Made:
        plan, rendered = job.plan, context.render(job.plan, job.inputs)
        # Apptainer pulls the bases itself.
        remote = [*job.cache_from, *filter(None, [job.cache_to]), *map(parse_reference, plan.bases if job.sif else ())]
        with cache.scratch() as scratch, registry_auth(remote, job.access) as auth:
            request = BuildRequest(
                directory=scratch / "context" / f"{plan.name}-{plan.variant}",
                result=job.sif or scratch / "id",
                platform=plan.platform,
                log=job.log,
                secrets=job.write_secrets(scratch),
                agents=job.agents,
                no_cache=job.no_cache,
                cache_from=job.cache_from,
                cache_to=job.cache_to,
                auth=auth,
            )
            context.write_files(rendered.files, request.directory, durable=False)
            built = self.build_context(request, trace := Trace(rendered, job.task, job.steps))
            if built.status and built.last_line.endswith(CUT_SHORT):
                built = self.build_context(request, trace := Trace(rendered, job.task, job.steps))
            if built.status:
                raise StepFailed(trace.failed, trace.tail or built.tail)
            return Made(str(job.sif) if job.sif else request.image_id())

    def read(self, image: str, path: str) -> bytes:
        command = ["/bin/sh", "-c", 'PATH=/usr/bin:/bin:$PATH && cat "$0"', path]
        return self.run(image, command).checked(f"cannot read {path} in the image").stdout


class DockerfileEngine(ExternalEngine):
    loads_top_layers: bool  # Whether an archive may leave out the layers that the engine has.

    @abstractmethod
    def config(self, image: str) -> Config | None: ...

    @abstractmethod
    def load(self, archive: Path) -> None: ...

    @abstractmethod
    def export(
        self, config: Config, first: int, *, directory: Path, task: Task
    ) -> contextlib.AbstractContextManager[dict[str, Opener]]:
        """Export the layers from index `first` upwards into the empty `directory`. Yield them by diff ID."""

    @abstractmethod
    def as_base(self, image: str) -> contextlib.AbstractContextManager[str]:
        """Give an image ID a name that FROM accepts."""

    @property
    def store(self) -> Self:
        return self

    def finish(self, image: str, platform: Platform, finish: Finish) -> str:
        with self.as_base(image) as name, cache.scratch() as scratch:
            text, arguments = render_finish(name, *finish)
            request = BuildRequest(scratch / "context", scratch / "id", platform, arguments=arguments)
            request.directory.mkdir()
            (request.directory / "Dockerfile").write_text(text, "utf-8")
            self.build_context(request, lambda line: None).checked("cannot add the baked variables and the labels")
            return request.image_id()

    @contextlib.contextmanager
    def open(self, config: Config, progress: Progress) -> Iterator[Image]:
        with contextlib.ExitStack() as stack:
            exported: dict[str, Opener] = {}

            def open_layer(diff_id: str) -> contextlib.AbstractContextManager[Readable]:
                if diff_id not in exported:
                    first, count = config.diff_ids.index(diff_id), len(config.diff_ids)
                    directory = stack.enter_context(cache.scratch())
                    with progress.task(f"Exporting {count - first} of {count} layers from {self.name}") as task:
                        exported.update(stack.enter_context(self.export(config, first, directory=directory, task=task)))
                return exported[diff_id]()

            layers = (Layer(diff_id, functools.partial(open_layer, diff_id)) for diff_id in config.diff_ids)
            yield Image(config, tuple(layers))

    def add(self, image: Image, name: Reference, *, parent: Config | None, progress: Progress) -> str:
        with progress.task(f"Loading {name} into {self.name}") as task, cache.scratch() as scratch:

            def load(without: Sequence[str]) -> str:
                write_archive(image, scratch / "image.tar", task.advance, names=[str(name)], without=without)
                self.load(scratch / "image.tar")
                if (config := self.config(str(name))) is None:
                    raise Error(f"{self.name} does not have {name} after loading it")
                return config.digest

            if parent and self.loads_top_layers and self.config(parent.digest):
                with contextlib.suppress(Error):
                    return load(parent.diff_ids)
            return load(())
