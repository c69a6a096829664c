"""SOURCE: an image in a registry, an engine, a directory or a file, spelled as skopeo or enroot spell it."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from imgbuild.errors import Error, bad_input
from imgbuild.oci.image import Image
from imgbuild.oci.platform import Platform, parse_platform
from imgbuild.oci.reference import Reference, parse_reference, standard_name
from imgbuild.progress import SILENT, Progress
from imgbuild.registry.credentials import Access

if TYPE_CHECKING:
    from imgbuild.convert.parts import Parts
    from imgbuild.engines.protocol import Store
    from imgbuild.registry.repository import Repository

ENGINE_PREFIXES = {
    "docker-daemon:": ("docker",),
    "dockerd://": ("docker",),
    "containers-storage:": ("buildah", "podman"),
    "podman://": ("podman", "buildah"),
    "builtin:": ("builtin",),
}
FILE_PREFIXES = ("docker-archive:", "oci-archive:", "oci:")


@dataclass(frozen=True)
class Source:
    """A SOURCE that `run` or `submit` uses. For a variant, its tag may soon name another project's build."""

    name: str
    id: str = ""  # In its engine.
    owner: str = ""  # Tells apart the files that are kept for two projects of one name.

    @property
    def key(self) -> str:
        """A name for those files, which stays the same from one build to the next."""
        return f"{self.name} {self.owner}".strip()

    @property
    def in_engine(self) -> str:
        """What to ask its engine for."""
        return self.id or self.name.partition(":")[2].removeprefix("//")


@contextmanager
def open_source(
    source: str, platform: str | None = None, progress: Progress = SILENT, access: Access | None = None
) -> Iterator[Image]:
    """Open the image that a SOURCE names. Its layers can be read until the block ends."""
    with _open(source, parse_platform(platform), progress, access or Access()) as image:
        yield for_platform(image, source, platform)


def for_platform(image: Image, source: str, platform: str | None) -> Image:
    """Return the image, unless another platform was asked for."""
    if platform and not (wanted := parse_platform(platform)).accepts(image.config.platform):
        raise Error(f"{source} has no {wanted} version; it is for {image.config.platform}")
    return image


def registry_name(source: str) -> Reference | None:
    """Return the reference of a SOURCE that is in a registry, or else None."""
    scheme, _, name = source.partition("://")
    return parse_reference(standard_name(name)) if scheme in ("docker", "oras") else None


def engine_name(source: str) -> tuple[Sequence[str], Reference] | None:
    """For a SOURCE that is in an engine, return the engines that may have it and its reference."""
    for prefix, engines in ENGINE_PREFIXES.items():
        if source.startswith(prefix):
            return engines, parse_reference(source.removeprefix(prefix))
    return None


def engine_source(engine: str, name: str) -> str:
    """Return the SOURCE of an image in an engine."""
    return next(prefix for prefix, engines in ENGINE_PREFIXES.items() if engine in engines) + name


@dataclass(frozen=True)
class Loading:
    """Where `convert --tag` puts an image."""

    engine: "Store"
    name: Reference

    @classmethod
    def of(cls, source: str, tag: str, engine: str) -> "Loading":
        from imgbuild.engines.choose import STORES, candidates, stores

        if (name := parse_reference(tag)).digest:
            raise bad_input("--tag takes a name without a digest")
        own = stored[0] if engine == "auto" and (stored := engine_name(source)) else ()
        others = [candidate for candidate in STORES if candidate not in own]
        return cls(next(stores(candidates(engine, others))), replace(name, tag=name.version))

    def load(self, image: Image, progress: Progress) -> str:
        return self.engine.add(image, self.name, parent=None, progress=progress)


def file_kind(source: str) -> str | None:
    """Return "sqsh" or "sif" if the source is such a file."""
    from imgbuild.oci.archive import converted_kind

    return converted_kind(Path(source)) if os.path.isfile(source) else None  # noqa: PTH113  A long name is no error.


def source_named(name: str, engine: str = "auto") -> str:
    """Return the SOURCE of an image that a user names. A name without a registry is first sought in the engines."""
    from imgbuild.engines.choose import STORES, candidates, stores

    if "://" in name or name.startswith((*ENGINE_PREFIXES, *FILE_PREFIXES)) or os.path.exists(name):  # noqa: PTH110
        return name
    if re.search(r"^[./~]|\.(sqsh|sif|squashfs|tar)$|^$", name):
        raise bad_input(f'there is no file "{name}"')
    reference = parse_reference(standard_name(name))
    if reference.local or not name.lower().startswith(reference.host):
        with contextlib.suppress(Error):
            configs = [(store.name, store.config(name)) for store in stores(candidates(engine, STORES))]
            if found := [(config.created, holder) for holder, config in configs if config]:
                return engine_source(max(found)[1], name)
    if reference.local:
        raise Error(f"no engine has the image {name}, and localhost is no registry")
    if not re.search("[/:@#]", name):  # Likelier a variant or a program than an image on Docker Hub.
        advice = f"A variant is named with --variant, and a command goes after --. On Docker Hub: docker://{name}"
        raise bad_input(f'there is no file or image "{name}"', advice=advice)
    return f"docker://{name}"


@dataclass(frozen=True)
class Conversion:
    """How a SOURCE becomes a file in the cache."""

    compression: str = "gzip"
    platform: str | None = None
    access: Access = field(default_factory=Access)

    def open(self, source: Source, progress: Progress) -> AbstractContextManager[Image]:
        if source.id and (stored := engine_name(source.name)):
            return _open_in_engine(source.id, stored[0], progress)
        return open_source(source.name, self.platform, progress, self.access)

    @contextmanager
    def parts(self, source: Source, kind: str, progress: Progress, *, whole: bool = False) -> Iterator["Parts"]:
        """Like `file`, but if an earlier version's file is kept, only a top is written. Both are held from pruning."""
        from imgbuild.convert.kept import held, last_kept
        from imgbuild.convert.parts import Parts, top_for
        from imgbuild.system import cache

        with contextlib.ExitStack() as stack:

            def hold(path: Path) -> Path:
                return stack.enter_context(held(lambda: path, progress))

            with cache.pruned_afterwards(progress):
                parts, is_a_file = None, file_kind(source.name) or registry_name(source.name)
                if not whole and not is_a_file and (lower := last_kept(source.key, kind)):
                    with self.open(source, progress) as image:
                        parts = top_for(lower, image, source.key, self.compression, progress)
                parts = parts or Parts(self.file(source, kind, progress))
                parts = Parts(hold(parts.lower), parts.top and hold(parts.top))
            yield parts

    def file(self, source: Source, kind: str, progress: Progress) -> Path:
        """Return a "sqsh" or a "sif" of what the source is now. A source of that kind is returned as it is."""
        from imgbuild.convert.kept import kept_file
        from imgbuild.convert.outputs import Outputs, convert_image
        from imgbuild.convert.parts import remember_lower

        if file_kind(source.name) == kind:
            return Path(source.name).absolute()
        keep = functools.partial(kept_file, source.key, kind=kind, compression=self.compression)
        if not (name := registry_name(source.name)):
            with self.open(source, progress) as image:
                file = keep(image.config.digest, write=lambda outputs: convert_image(image, outputs, progress))
                remember_lower(file, image.config, self.compression)
                return file

        from imgbuild.convert.published import fetch_published
        from imgbuild.registry.repository import Repository

        access, platform = self.access.with_default_host(name), parse_platform(self.platform)
        repository = Repository(name, access, progress)
        # Asked also for a name with a digest: the registry must still let this user have it.
        digest = repository.stated_digest(name.version) or repository.digest()
        repository.reference = replace(name, digest=digest)

        def write(outputs: Outputs) -> None:
            if not fetch_published(repository, outputs, progress):
                with open_in_registry(repository, platform, progress) as image:
                    convert_image(image, outputs, progress)

        return keep(f"{digest} {platform}", write=write)


def refuse_overwriting(source: str, outputs: Sequence[Path]) -> None:
    file = source.rpartition("archive:")[2]
    if {Path(name).resolve() for name in (file, file.partition(":")[0])} & {path.resolve() for path in outputs}:
        raise bad_input(f"{source} is the source, and would be overwritten")


def _open(source: str, platform: Platform, progress: Progress, access: Access) -> AbstractContextManager[Image]:
    if reference := registry_name(source):
        from imgbuild.registry.repository import Repository

        return open_in_registry(
            Repository(reference, access.with_default_host(reference), progress), platform, progress
        )
    if file_kind(source):
        from imgbuild.convert.unconverted import open_unconverted

        return open_unconverted(Path(source), progress)
    if stored := engine_name(source):
        return _open_in_engine(source.partition(":")[2].removeprefix("//"), stored[0], progress)

    from imgbuild.oci.archive import open_archive

    for prefix in FILE_PREFIXES:
        if source.startswith(prefix):
            whole = source.removeprefix(prefix)
            path, _, name = (whole, "", "") if Path(whole).exists() else whole.partition(":")
            return open_archive(Path(path), name, platform)
    if not source or not Path(source).exists():
        advice = f"For an image in a registry write docker://{source}, and for one in Docker docker-daemon:{source}."
        if "://" in source:
            advice = f"A source starts with one of: {' '.join(['docker://', *ENGINE_PREFIXES, *FILE_PREFIXES])}"
        raise bad_input(f'there is no file or directory "{source}"', advice=advice)
    return open_archive(Path(source), "", platform)


def open_in_registry(repository: "Repository", platform: Platform, progress: Progress) -> AbstractContextManager[Image]:
    """Open an image, or a .sqsh or SIF that the registry holds as an artifact."""
    from imgbuild.convert.kept import kept_file
    from imgbuild.convert.published import fetch_published
    from imgbuild.convert.unconverted import open_unconverted
    from imgbuild.oci.manifest import artifact_in

    if (artifact := artifact_in(repository.document())) is None:
        return nullcontext(repository.image(platform))
    fetch = functools.partial(fetch_published, repository, progress=progress)
    path = kept_file(
        str(repository.reference), artifact.blob.digest, kind=artifact.kind, compression="gzip", write=fetch
    )
    return open_unconverted(path, progress)


def _open_in_engine(name: str, engines: Sequence[str], progress: Progress) -> AbstractContextManager[Image]:
    from imgbuild.engines.choose import stores

    engine = next(stores(engines))
    if (config := engine.config(name)) is None:
        raise Error(f"{engine.name} has no image {name}")
    return engine.open(config, progress)
