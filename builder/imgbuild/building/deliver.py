"""What becomes of a finished image: its files, its bill of materials, and the push of all of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from imgbuild.building import labels, sbom
from imgbuild.building.find import engines_for, find_built
from imgbuild.building.options import BuildOptions
from imgbuild.building.result import Built
from imgbuild.convert.metadata import warn_of_uncarried
from imgbuild.convert.outputs import convert_image
from imgbuild.engines.protocol import Store
from imgbuild.engines.stored import open_stored
from imgbuild.errors import Error
from imgbuild.oci.artifact import push_artifact
from imgbuild.oci.image import Image, parse_config
from imgbuild.oci.push import push_image, push_index
from imgbuild.oci.reference import parse_reference
from imgbuild.oci.registry import Repository
from imgbuild.oci.upload import Uploader
from imgbuild.plan import Plan
from imgbuild.progress import SILENT, Progress


def by_variant(plans: Sequence[Plan]) -> dict[str, list[Plan]]:
    """Each variant's plans, one for each platform."""
    found: dict[str, list[Plan]] = {}
    several_recipes = len({plan.name for plan in plans}) > 1
    for plan in plans:
        found.setdefault(f"{plan.name}:" * several_recipes + plan.variant, []).append(plan)
    return found


def planned(plans: Sequence[Plan], options: BuildOptions) -> list[Built]:
    """The names of all that will be delivered. Refuses those that cannot be."""
    results = []
    for plan in plans:
        outputs = options.outputs(plan)
        outputs.check()
        name = options.reference(plan) if options.push else options.platform_reference(plan)
        artifacts = tuple(str(options.artifact_reference(plan, kind)) for kind in outputs.kinds if options.push)
        built = Built(plan.variant, str(name), None, outputs.sqsh, outputs.sif, artifacts=artifacts)
        results.append(replace(built, platform=str(plan.platform), sbom=options.sbom_path(plan)))
    return results


def check_delivery(plans: Sequence[Plan], options: BuildOptions, progress: Progress) -> None:
    """What would otherwise fail only after the build."""
    if options.sbom:
        sbom.require_syft()
    if options.push and plans:
        Uploader(options.reference(plans[0]), options.access, progress).check_rights()


def deliver(images: Sequence[tuple[Plan, Store, str]], options: BuildOptions, progress: Progress) -> list[Built]:
    """One variant, with an image's ID for each platform. Its tag moves last, so it vouches for all the rest."""
    results, manifests, reference = [], [], options.reference(images[0][0])
    for plan, engine, image_id in images:
        if (config := engine.config(image_id)) is None:
            raise Error(f"{reference} was removed from {engine.name} meanwhile")
        [built], outputs = planned([plan], options), options.outputs(plan)
        with open_stored(engine, config, progress) as image:
            # The files name their image by the ID that it has for those who pull it.
            image = replace(image, config=parse_config(config.data)) if options.push else image
            if outputs.paths:
                convert_image(image, outputs, progress)
            else:
                warn_of_uncarried(config.runtime, progress)
            sbom.write_sbom(image, plan, options, progress)
            for kind, path in outputs.kinds.items() if options.push else ():
                name = options.artifact_reference(plan, kind)
                push_artifact(path, kind, Uploader(name, options.access, progress), progress)
            if options.push:
                uploader, alone = Uploader(reference, options.access, progress), len(images) == 1
                manifests.append((push_image(image, uploader, progress, _base(image, options), alone), plan.platform))
        gpu = bool(outputs.paths) and config.runtime.gpu
        results.append(replace(built, digest=image_id, engine=engine.name, pushed=options.push, gpu=gpu))
    if not manifests:
        return results
    top = push_index(manifests, Uploader(reference, options.access, progress)) if manifests[1:] else manifests[0][0]
    return [replace(built, digest=top.digest) for built in results]


def _base(image: Image, options: BuildOptions) -> Iterator[Image]:
    """If it is in the same registry, its layers need no upload."""
    found = image.config.runtime.labels
    with contextlib.suppress(Error):
        name = parse_reference(found.get(f"{labels.OCI}base.name", ""))
        if name.host == options.access.host:
            name = replace(name, digest=found.get(f"{labels.OCI}base.digest", ""))
            yield Repository(name, options.access).image(image.config.platform)


def push(plans: Sequence[Plan], options: BuildOptions, progress: Progress = SILENT) -> Iterator[Built]:
    """Push variants that are built already, under the name asked for or under their default one."""
    options = replace(options.for_plans(plans), push=True)
    planned(plans, options)
    engines = engines_for(options)
    built = {plan: find_built(plan, options, engines, progress) for plan in plans}
    for plan, found in built.items():
        if meant := found.config.runtime.labels.get(labels.SUBSTITUTE):
            raise Error(
                f"{plan.variant} was built on a bootstrapped base, because {meant} could not be pulled",
                advice="Build it again, with --bootstrap if that base is what you want to publish.",
            )
    check_delivery(plans, options, progress)
    for plan, found in built.items():
        found.engine.tag(found.config.digest, options.platform_reference(plan))
    for own in by_variant(plans).values():
        yield from deliver([(plan, built[plan].engine, built[plan].config.digest) for plan in own], options, progress)
