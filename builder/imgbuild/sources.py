"""SOURCE: an image in a registry, an engine, a folder or a file, spelled as skopeo or enroot spell it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from imgbuild.errors import Error, bad_input
from imgbuild.oci.image import Image
from imgbuild.oci.platform import Platform, parse_platform
from imgbuild.oci.reference import parse_reference, standard_name
from imgbuild.progress import SILENT, Progress

ENGINE_PREFIXES = {
    "docker-daemon:": ("docker",),
    "dockerd://": ("docker",),
    "containers-storage:": ("buildah", "podman"),
    "podman://": ("podman", "buildah"),
}
FILE_PREFIXES = ("docker-archive:", "oci-archive:", "oci:")


@contextlib.contextmanager
def open_source(source: str, platform: str | None = None, progress: Progress = SILENT) -> Iterator[Image]:
    wanted = parse_platform(platform)
    with _open(source, wanted, progress) as image:
        if platform and not wanted.accepts(image.config.platform):
            raise Error(f"{source} has no {wanted} version; it is for {image.config.platform}")
        yield image


def _open(source: str, platform: Platform, progress: Progress) -> contextlib.AbstractContextManager[Image]:
    if source.startswith("docker://"):
        from imgbuild.oci.registry import Repository

        reference = parse_reference(standard_name(source.removeprefix("docker://")))
        return contextlib.nullcontext(Repository(reference).image(platform))
    for prefix, engines in ENGINE_PREFIXES.items():
        if source.startswith(prefix):
            return _stored(source.removeprefix(prefix), engines, progress)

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
        raise bad_input(f'there is no file or folder "{source}"', advice=advice)
    return open_archive(Path(source), "", platform)


def _stored(name: str, engines: Sequence[str], progress: Progress) -> contextlib.AbstractContextManager[Image]:
    from imgbuild.engines.choose import working
    from imgbuild.engines.protocol import Store
    from imgbuild.engines.stored import open_stored

    parse_reference(name)
    engine = next(working(engines, building=False))
    assert isinstance(engine, Store)
    if (config := engine.config(name)) is None:
        raise Error(f"{engine.name} has no image {name}")
    return open_stored(engine, config, progress)
