"""A file for `docker buildx bake`, in its JSON form."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from imgbuild.errors import bad_input
from imgbuild.pipeline import labels
from imgbuild.pipeline.options import BuildOptions
from imgbuild.pipeline.publish import by_variant
from imgbuild.plan import Plan, unused_name
from imgbuild.render.lower import BuildInputs
from imgbuild.render.output import write_context


def bake_file(plans: Sequence[Plan], options: BuildOptions, directory: Path) -> dict[str, Any]:
    """Also writes each target's build context, under `directory`."""
    targets: dict[str, Any] = {}
    for own in by_variant(plans).values():
        plan, reference = own[0], options.reference(own[0])
        if len(own) > 1:
            _check_alike(own)
        recorded = labels.record(plan)
        write_context(plan, BuildInputs(record=recorded), directory / plan.variant)
        caches = {
            "cache-from": [f"type=registry,ref={options.cache_reference(name, plan)}" for name in options.cache_from],
            "cache-to": [
                f"type=registry,mode=max,ref={options.cache_reference(name, plan)}"
                for name in filter(None, [options.cache_to])
            ],
        }
        described = labels.standard_labels(plan, reference.tag, recorded, {})
        targets[unused_name(re.sub(r"[^\w-]", "_", plan.variant), {*targets, "default"})] = {
            "context": _literal(str(directory / plan.variant)),
            "tags": [str(reference)],
            "platforms": [str(plan.platform) for plan in own],
            "labels": {name: _literal(text) for name, text in described.items()},
            # enroot cannot import an OCI manifest from every registry, and attestations would need one.
            "output": ["type=image,oci-mediatypes=false"],
            "attest": ["type=provenance,disabled=true"],
            **({"network": options.network} if options.network else {}),
            **{key: values for key, values in caches.items() if values},
        }
    return {"group": {"default": {"targets": list(targets)}}, "target": targets}


def _check_alike(plans: Sequence[Plan]) -> None:
    if len({replace(plan, platform=plans[0].platform, checks=(), own_parts=()) for plan in plans}) > 1:
        summary = f"{plans[0].variant} has other steps on each platform, and a bake target has one Dockerfile"
        raise bad_input(summary, advice="Write a file for each --platform, or use `imgbuild build`.")


def _literal(text: str) -> str:
    """bake reads every string as an HCL template."""
    return re.sub(r"([$%])\{", r"\1\1{", text)
