"""`imgbuild adapt` from its SOURCE to its results: an engine, a registry, a .sqsh and a SIF."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from imgbuild.adapt.image import AdaptOptions, Changes, adapt_image
from imgbuild.convert.merged import open_files
from imgbuild.convert.outputs import Outputs
from imgbuild.doctor.examine import examine
from imgbuild.doctor.finding import Finding
from imgbuild.doctor.image import of_image
from imgbuild.engines.choose import STORES, candidates, stores
from imgbuild.errors import bad_input
from imgbuild.oci.image import Image, Layer
from imgbuild.oci.reference import Reference, parse_reference
from imgbuild.pipeline.publish import Destination, publish
from imgbuild.progress import Progress
from imgbuild.registry.credentials import Access
from imgbuild.registry.push import find_in_registry
from imgbuild.registry.repository import RemoteBlob
from imgbuild.registry.upload import Uploader
from imgbuild.sources import engine_name, open_source, refuse_overwriting, registry_name
from imgbuild.system import cache


@dataclass(frozen=True)
class Target:
    outputs: Outputs
    tag: str | None = None
    push: bool = False
    engine: str = "auto"
    insecure: bool = False


@dataclass(frozen=True)
class Adapted:
    image: str | None
    digest: str  # The manifest's digest after a push, or else the image's ID.
    engine: str | None
    gpu: bool
    changes: Changes
    findings: list[Finding]  # What doctor still finds.


def adapt(source: str, platform: str | None, options: AdaptOptions, target: Target, progress: Progress) -> Adapted:
    options.check()
    name = _checked_name(source, target)
    push_to = name if target.push else None
    access = Access(push_to.host if push_to else "", target.insecure)
    engine = None
    if push_to:
        Uploader(push_to, access, progress).check_rights()
    elif name:
        preferred = stored[0] if (stored := engine_name(source)) and target.engine == "auto" else STORES
        engine = next(stores(candidates(target.engine, preferred)))
    with (
        cache.pruned_afterwards(progress),
        cache.scratch() as scratch,
        open_source(source, platform, progress, access) as original,
        contextlib.ExitStack() as stack,
    ):
        if push_to or engine:
            original = _read_once(original, scratch, Uploader(push_to, access, progress) if push_to else None)
        its_files = stack.enter_context(open_files(original, progress, options.compression))
        image, changes = adapt_image(original, its_files, options, progress)
        digest = image.config.digest
        with open_files(image, progress, options.compression) as files:
            findings = examine(of_image(image, files))
        if pushed := publish(image, Destination(target.outputs, push_to, access), progress):
            digest = pushed.manifest.digest
        elif engine and name:
            digest = engine.add(image, name, parent=original.config, progress=progress)
    tag, stored_in = str(name) if name else None, engine.name if engine else None
    return Adapted(tag, digest, engine=stored_in, gpu=image.config.runtime.gpu, changes=changes, findings=findings)


def _read_once(image: Image, directory: Path, uploader: Uploader | None) -> Image:
    """Keep the blobs that will be sent on after they have been examined, so that each is downloaded once."""

    def kept(layer: Layer) -> Layer:
        if not isinstance(layer.open, RemoteBlob) or (uploader and find_in_registry(uploader, layer)):
            return layer
        return replace(layer, open=replace(layer.open, keep_in=directory))

    return replace(image, layers=tuple(map(kept, image.layers)))


def _checked_name(source: str, target: Target) -> Reference | None:
    target.outputs.check()
    refuse_overwriting(source, target.outputs.paths)
    if target.tag is None:
        if target.push or not target.outputs.paths:
            raise bad_input("--push needs --tag" if target.push else "say what to write: --tag, --sqsh or --sif")
        return None
    name = parse_reference(target.tag)
    if name.digest:
        raise bad_input("--tag takes a name without a digest")
    if target.push and name.local:
        raise bad_input(f"{name} is not in a registry, so it cannot be pushed")
    name = replace(name, tag=name.version)
    original = registry_name(source) if target.push else (engine_name(source) or (None, None))[1]
    if original and (original.repository, original.tag or original.version) == (name.repository, name.tag):
        raise bad_input(f"{name} is the source, which adapt never changes", advice=f"Try --tag {name}-cluster")
    return name
