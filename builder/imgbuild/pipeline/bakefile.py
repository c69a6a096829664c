"""A file for `docker buildx bake`, in its JSON form."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from imgbuild.errors import bad_input
from imgbuild.pipeline import labels
from imgbuild.pipeline.options import BuildOptions
from imgbuild.pipeline.private import exposures, without_own_files
from imgbuild.pipeline.publish import by_variant
from imgbuild.plan import Plan, unused_name
from imgbuild.progress import Progress
from imgbuild.render.output import write_context
from imgbuild.render.stage import BuildInputs


def bake_file(plans: Sequence[Plan], options: BuildOptions, directory: Path, progress: Progress) -> dict[str, Any]:
    """Return the bake file, and write each target's build context under `directory`."""
    targets: dict[str, Any] = {}
    for per_platform in by_variant(plans).values():
        plan, reference = per_platform[0], options.reference(per_platform[0])
        if len({replace(other, platform=plan.platform, checks=(), own_parts=()) for other in per_platform}) > 1:
            summary = f"{plan.variant} has other steps on each platform, and a bake target has one Dockerfile"
            raise bad_input(summary, advice="Write a file for each --platform, or use `imgbuild build`.")
        for warning in exposures(plan := without_own_files(plan), options.allow_files, generated=True):
            progress.warn(warning)
        write_context(plan, BuildInputs(record=labels.record(plan)), directory / plan.variant)
        image_labels = labels.standard_labels(plan, reference.tag, {labels.INPUTS: labels.inputs(plan, options)})
        target: dict[str, Any] = {
            "context": _literal(str(directory / plan.variant)),
            "tags": [str(reference)],
            "platforms": [str(plan.platform) for plan in per_platform],
            "labels": {name: _literal(text) for name, text in image_labels.items()},
            # enroot cannot import an OCI manifest from every registry, and attestations would need one.
            "output": ["type=image,oci-mediatypes=false"],
            "attest": ["type=provenance,disabled=true"],
        }
        if options.network:
            target["network"] = options.network
        if sources := [options.cache_reference(name, plan) for name in options.cache_from]:
            target["cache-from"] = [f"type=registry,ref={source}" for source in sources]
        if options.cache_to:
            target["cache-to"] = [f"type=registry,mode=max,ref={options.cache_reference(options.cache_to, plan)}"]
        targets[unused_name(re.sub(r"[^\w-]", "_", plan.variant), {*targets, "default"})] = target
    return {"group": {"default": {"targets": list(targets)}}, "target": targets}


def _literal(text: str) -> str:
    """Escape text for bake, which reads every string as an HCL template."""
    return re.sub(r"([$%])\{", r"\1\1{", text)
