"""What a build needs from an engine."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from imgbuild.engines.auth import RegistryAuth
from imgbuild.oci.image import Config, Opener
from imgbuild.oci.platform import Platform, native
from imgbuild.oci.reference import Reference
from imgbuild.progress import Task
from imgbuild.registry.credentials import Access
from imgbuild.system import process


@dataclass(frozen=True)
class BuildRequest:
    directory: Path  # The build context.
    result: Path  # Where the builder leaves the image's ID, or for Apptainer the SIF itself.
    platform: Platform
    log: Path | None = None
    secrets: Path | None = None  # A directory with a file for each secret.
    arguments: Mapping[str, str] = field(default_factory=dict)
    no_cache: bool = False
    cache_from: Sequence[Reference] = ()
    cache_to: Reference | None = None  # Docker uses the tag, and buildah the whole repository.
    auth: RegistryAuth = field(default_factory=RegistryAuth)

    def options(self) -> list[str]:
        """The options that `docker build` and `buildah build` spell alike."""
        options = ["--iidfile", str(self.result), *platform_option(self.platform)]
        if self.no_cache:
            options.append("--no-cache")
        for path in sorted(self.secrets.iterdir()) if self.secrets else ():
            options += ["--secret", f"id={path.name},src={path}"]
        for name, value in self.arguments.items():
            options += ["--build-arg", f"{name}={value}"]
        return options

    def image_id(self) -> str:
        return "sha256:" + self.result.read_text().strip().removeprefix("sha256:")


class Engine(Protocol):
    name: str
    description: str

    def adjust_to(self, base: str) -> str:
        """Find out how steps can run on this machine. Return a note for the user if that is unusual."""

    def run(self, image: str, argv: Sequence[str]) -> process.Result:
        """Run a command in a throwaway container, without the image's entrypoint."""


@runtime_checkable
class FileEngine(Engine, Protocol):
    """An engine that builds a generated file in its context. Every engine but the built-in one does."""

    def build(self, request: BuildRequest, on_line: Callable[[str], None]) -> process.Result: ...


@runtime_checkable
class Store(Engine, Protocol):
    """An engine that keeps images by name. Every engine but Apptainer does."""

    loads_top_layers: bool  # Whether an archive may leave out the layers that the engine has.

    def config(self, image: str) -> Config | None: ...

    def pull(self, reference: Reference, platform: Platform, access: Access, task: Task) -> process.Result: ...

    def pulled_as(self, reference: Reference) -> str:
        """The digest under which the image came from its registry, if that is known."""

    def load(self, archive: Path) -> None: ...

    def tag(self, image: str, reference: Reference) -> None: ...


@runtime_checkable
class DockerfileEngine(FileEngine, Store, Protocol):
    def export(
        self, config: Config, first: int, *, directory: Path, task: Task
    ) -> AbstractContextManager[dict[str, Opener]]:
        """Export the layers from index `first` upwards into the empty `directory`. Yield them by diff ID."""

    def as_base(self, image: str) -> AbstractContextManager[str]:
        """Give an image ID a name that FROM accepts."""


def platform_option(platform: Platform) -> list[str]:
    return [] if platform == native() else ["--platform", str(platform)]
