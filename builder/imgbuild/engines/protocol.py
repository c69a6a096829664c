"""What a build needs from an engine."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from imgbuild.oci.image import Config, Image
from imgbuild.oci.platform import Platform, native
from imgbuild.oci.reference import Reference
from imgbuild.plan import Plan
from imgbuild.progress import Progress, Task
from imgbuild.registry.credentials import Access
from imgbuild.render.instructions import Program
from imgbuild.render.stage import BuildInputs, Copying
from imgbuild.system import process

if TYPE_CHECKING:
    from imgbuild.engines.steplog import StepLog


@dataclass(frozen=True)
class Traits:
    """How engines differ, where that matters to a build."""

    copying: Copying
    sees_changed_mounts: bool = True  # Its cache notices a change in a step's mounted files.
    shares_files: bool = True  # Containers that run side by side need no copy of the image each.
    # It is a part of imgbuild: its images are files in our cache, and its steps have the host's network.
    is_in_process: bool = False


@dataclass(frozen=True)
class Job:
    """What to build, and where to report progress."""

    plan: Plan
    inputs: BuildInputs
    program: Program
    _: KW_ONLY
    steps: "StepLog"
    task: Task
    progress: Progress
    log: Path
    secrets: Mapping[str, bytes]
    agents: Mapping[str, Path]  # The sockets of ssh agents.
    no_cache: bool
    is_clean: bool  # No step may go on from what an earlier build has left.
    cache_from: Sequence[Reference]
    cache_to: Reference | None  # Docker uses the tag, and buildah the whole repository.
    access: Access
    sif: Path | None  # Where an engine without a store leaves the image.

    def write_secrets(self, scratch: Path) -> Path:
        """Return a directory with a file for each. `scratch` is private; in a build, any user must read them."""
        (directory := scratch / "secrets").mkdir()
        directory.chmod(0o755)
        for name, content in self.secrets.items():
            (directory / name).write_bytes(content)
            (directory / name).chmod(0o444)
        return directory


class Made(NamedTuple):
    image: str  # Its ID, or the path of the SIF.
    lost_owners: str = ""  # The first step that has, or may have, set an owner which the image lacks.


class Finish(NamedTuple):
    """What goes into an image's config after baking."""

    variables: Mapping[str, str]
    labels: Mapping[str, str]
    cmd: tuple[str, ...] = ()  # Replaces the image's CMD, where that cannot run.


class Engine(Protocol):
    name: str
    description: str
    traits: Traits

    @property
    def store(self) -> "Store | None":
        """The engine itself, if it keeps images by name. Apptainer does not."""

    def adjust_to(self, base: str) -> str:
        """Find out how steps can run on this machine. Return a note for the user if that is unusual."""

    def build(self, job: Job) -> Made:
        """Build on bases that are here already. Raises StepFailed."""

    def run(self, image: str, argv: Sequence[str]) -> process.Result:
        """Run a command in a throwaway container, without the image's entrypoint."""

    def read(self, image: str, path: str) -> bytes: ...


class Store(Engine, Protocol):
    def config(self, image: str) -> Config | None: ...

    def open(self, config: Config, progress: Progress) -> AbstractContextManager[Image]:
        """Reading a layer may export it and those above it, but no others."""

    def add(self, image: Image, name: Reference, *, parent: Config | None, progress: Progress) -> str:
        """Load an image, and return its ID here. If the engine has `parent`, its layers need not be sent."""

    def finish(self, image: str, platform: Platform, finish: Finish) -> str:
        """Change the config without rebuilding a layer, and return the new ID."""

    def pull(self, reference: Reference, platform: Platform, access: Access, task: Task) -> process.Result: ...

    def pulled_as(self, reference: Reference) -> str:
        """The digest under which the image came from its registry, if that is known."""

    def load(self, archive: Path) -> None: ...

    def tag(self, image: str, reference: Reference) -> None: ...


def platform_option(platform: Platform) -> list[str]:
    return [] if platform == native() else ["--platform", str(platform)]
