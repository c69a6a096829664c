"""Publishing a finished image: converting it, writing its SBOM, and pushing the image and its files.

The registry client is imported where it is needed: its HTTP library is slow to load, and most builds push nothing.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from imgbuild.convert.metadata import warn_of_unsupported_variables
from imgbuild.convert.outputs import Outputs, convert_image
from imgbuild.engines.protocol import Store
from imgbuild.errors import Error
from imgbuild.oci.image import Image, parse_config
from imgbuild.oci.manifest import Descriptor, index
from imgbuild.oci.reference import Reference, parse_reference
from imgbuild.oci.writer import write_archive
from imgbuild.pipeline import labels
from imgbuild.pipeline.options import BuildOptions
from imgbuild.pipeline.result import Built
from imgbuild.plan import Plan
from imgbuild.progress import Progress
from imgbuild.registry.credentials import Access
from imgbuild.system import atomic, cache, process


@dataclass(frozen=True)
class Destination:
    """Where an image goes: into files, into a registry, or both."""

    outputs: Outputs
    push_to: Reference | None = None
    access: Access = field(default_factory=Access)
    # Where to push the "sif" and the "sqsh", if they are to be pushed too.
    file_tags: Mapping[str, Reference] = field(default_factory=dict)
    tagged: bool = True  # False for one platform of several, where only the index gets the tag.


def by_variant(plans: Sequence[Plan]) -> dict[str, list[Plan]]:
    """Each variant's plans, one for each platform."""
    found: dict[str, list[Plan]] = {}
    several_recipes = len({plan.name for plan in plans}) > 1
    for plan in plans:
        found.setdefault(f"{plan.name}:{plan.variant}" if several_recipes else plan.variant, []).append(plan)
    return found


def planned(plan: Plan, options: BuildOptions) -> Built:
    """Return the names that a plan's image and files will have. Raise an Error if one is not valid or not writable."""
    destination = _destination(plan, options)
    destination.outputs.check()
    return Built(
        variant=plan.variant,
        image=str(destination.push_to or options.platform_reference(plan)),
        sqsh=destination.outputs.sqsh,
        sif=destination.outputs.sif,
        platform=str(plan.platform),
        sbom=options.sbom_path(plan),
        artifacts=tuple(map(str, destination.file_tags.values())),
    )


def check_publishing(plans: Sequence[Plan], options: BuildOptions, progress: Progress) -> None:
    """Check now what would otherwise fail only after the build: syft, and the right to push."""
    if options.sbom:
        process.require("syft", "--sbom", "conda-forge has it, and so does its makers' site.")
    targets = [options.reference(plans[0])] if options.push and plans else []
    targets += [options.cache_reference(options.cache_to, plans[0])] if options.cache_to and plans else []
    for target in targets:
        from imgbuild.registry.upload import Uploader

        Uploader(target, options.access, progress).check_rights()


@dataclass(frozen=True)
class Pushed:
    manifest: Descriptor
    generic_files: tuple[str, ...]  # The files' tags that have generic media types.


def publish(
    image: Image, destination: Destination, progress: Progress, wait_for_checks: Callable[[], object] | None = None
) -> Pushed | None:
    """Convert an image, push the files, and push the image. Return None if it is not to be pushed.

    The image tag is pushed last, so whoever sees the new tag finds its SIF and .sqsh already there.
    `wait_for_checks` raises if one of those that are still running fails.
    """
    if destination.outputs.paths:
        convert_image(image, destination.outputs, progress, before_replacing=wait_for_checks)
    else:
        warn_of_unsupported_variables(image.config.runtime, progress)
    if wait_for_checks:
        wait_for_checks()
    if destination.push_to is None:
        return None
    from imgbuild.registry.artifact import File, push_artifacts
    from imgbuild.registry.push import push_image
    from imgbuild.registry.upload import Uploader

    access, paths = destination.access, destination.outputs.kinds
    files = [File(paths[kind], kind, Uploader(name, access, progress)) for kind, name in destination.file_tags.items()]
    generic = tuple(str(file.uploader.reference) for file in push_artifacts(files, progress))
    uploader = Uploader(destination.push_to, access, progress)
    return Pushed(push_image(image, uploader, progress, _base(image, access), destination.tagged), generic)


def publish_variant(
    images: Sequence[tuple[Plan, Store, str]],
    options: BuildOptions,
    progress: Progress,
    wait_for_checks: Callable[[], object] | None = None,
) -> list[Built]:
    """Publish one variant. `images` has a plan, an engine and an image ID for each platform."""
    results, manifests, reference = [], [], options.reference(images[0][0])
    for plan, engine, image_id in images:
        if (config := engine.config(image_id)) is None:
            raise Error(f"{reference} was removed from {engine.name} meanwhile")
        if options.push and (lost := config.runtime.labels.get(labels.LOST_OWNERS)):
            advice = (
                f"Build it where owners are kept. If none matter, add the step labels: {{{labels.LOST_OWNERS}: ''}}"
            )
            raise Error(f"{plan.variant} is not pushed: it was built without owners, and {lost}", advice=advice)
        destination = _destination(plan, options, tagged=len(images) == 1)
        with engine.open(config, progress) as image:
            if options.push:  # The SIF and .sqsh record the ID that the image will have when it is pulled.
                image = replace(image, config=parse_config(config.data))
            write_sbom(image, plan, options, progress)
            if pushed := publish(image, destination, progress, wait_for_checks):
                manifests.append((pushed.manifest, plan.platform))
        gpu = bool(destination.outputs.paths) and config.runtime.gpu
        built = replace(planned(plan, options), generic_artifacts=pushed.generic_files if pushed else ())
        results.append(replace(built, digest=image_id, engine=engine.name, pushed=options.push, gpu=gpu))
    if not manifests:
        return results
    from imgbuild.registry.upload import Uploader

    uploader = Uploader(reference, options.access, progress)
    top = uploader.send_manifest(index(manifests)) if len(images) > 1 else manifests[0][0]
    return [replace(built, digest=top.digest) for built in results]


def write_sbom(source: Image | Path, plan: Plan, options: BuildOptions, progress: Progress) -> None:
    """Write the SBOM of an image or a SIF, if the options ask for one."""
    if (path := options.sbom_path(plan)) is None:
        return
    reference = options.reference(plan)
    with progress.task(f"Writing {path}") as task, cache.scratch() as scratch:
        given = f"singularity:{source}" if isinstance(source, Path) else f"docker-archive:{scratch / 'image.tar'}"
        if isinstance(source, Image):
            write_archive(source, scratch / "image.tar", task.advance)
        names = ["--source-name", reference.repository, "--source-version", reference.tag]
        variables = {"SYFT_CHECK_FOR_APP_UPDATE": "false", "TMPDIR": str(scratch)}
        found = process.run(["syft", "scan", given, "--output", f"{options.sbom}-json", *names], env=variables)
        replace(found, stdout=b"").checked("syft cannot read the image")  # Only stderr says why.
        with atomic.replace(path) as file:
            file.write(found.stdout)


def _destination(plan: Plan, options: BuildOptions, *, tagged: bool = True) -> Destination:
    outputs = options.outputs(plan)
    if not options.push:
        return Destination(outputs)
    file_tags = {kind: options.artifact_reference(plan, kind) for kind in outputs.kinds}
    return Destination(outputs, options.reference(plan), options.access, file_tags=file_tags, tagged=tagged)


def _base(image: Image, access: Access) -> Reference | None:
    """Return the image's base if it is in the same registry, where its layers need no upload."""
    found = image.config.runtime.labels
    with contextlib.suppress(Error):
        if (name := parse_reference(found.get(f"{labels.OCI}base.name", ""))).host == access.host:
            return replace(name, digest=found.get(f"{labels.OCI}base.digest", ""))
    return None
