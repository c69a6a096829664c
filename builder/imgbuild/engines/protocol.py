"""What a build needs from an engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from imgbuild import process
from imgbuild.oci.image import Config, Opener, config_from
from imgbuild.oci.platform import Platform, native
from imgbuild.oci.reference import Reference
from imgbuild.progress import Task


class Unusable(Exception):
    """Why an engine does not work on this machine."""


@dataclass(frozen=True)
class Job:
    """One run of a builder."""

    folder: Path
    """The build context."""
    result: Path
    """Where the builder leaves the image's ID, or for Apptainer the SIF itself."""
    platform: Platform
    log: Path | None = None
    secrets: Path | None = None
    """A folder with a file for each secret."""
    arguments: Mapping[str, str] = field(default_factory=dict)
    no_cache: bool = False

    def options(self) -> list[str]:
        """The options that `docker build` and `buildah build` spell alike."""
        options = [
            "--iidfile",
            str(self.result),
            *platform_option(self.platform),
            *["--no-cache"] * self.no_cache,
        ]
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
        """Find out how steps can run on this machine. Says so if that is not in the usual way."""

    def build(self, job: Job, on_line: Callable[[str], None]) -> process.Result: ...

    def run(self, image: str, argv: Sequence[str]) -> process.Result:
        """Run a command in a throwaway container, without the image's entrypoint."""


@runtime_checkable
class Store(Engine, Protocol):
    """An engine that builds Dockerfiles and keeps images by name."""

    def config(self, image: str) -> Config | None: ...

    def pull(self, reference: Reference, platform: Platform, task: Task) -> process.Result: ...

    def load(self, archive: Path) -> None: ...

    def export(self, config: Config, first: int, folder: Path, task: Task) -> AbstractContextManager[dict[str, Opener]]:
        """The layers from number `first` upwards, by diff ID. `folder` is empty, and outlasts them."""

    def tag(self, image: str, reference: Reference) -> None: ...

    def as_base(self, image: str) -> AbstractContextManager[str]:
        """A name for an image ID that FROM takes."""

    def push(self, reference: Reference, task: Task) -> str:
        """Push, and return the digest of the manifest that was sent."""


def platform_option(platform: Platform) -> list[str]:
    return [] if platform == native() else ["--platform", str(platform)]


def inspected_config(found: Mapping[str, Any]) -> Config:
    """Read what `docker inspect` or `podman inspect` says of an image."""
    document = {
        "architecture": found.get("Architecture"),
        "variant": found.get("Variant"),
        "created": found.get("Created"),
        "config": found.get("Config"),
        "rootfs": {"diff_ids": found["RootFS"].get("Layers")},
    }
    return config_from(document, "sha256:" + found["Id"].removeprefix("sha256:"))
