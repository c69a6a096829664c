"""What `verify` reads from an image's files, to know what to try."""

import json
from dataclasses import dataclass, replace

from imgbuild.doctor import gpu
from imgbuild.doctor.hazards import HAZARDS
from imgbuild.doctor.hazards.hazard import Try
from imgbuild.doctor.image import ExaminedImage
from imgbuild.doctor.startup import read_startup
from imgbuild.environment import ENTRYPOINT_LABEL
from imgbuild.oci.image import RuntimeConfig


@dataclass(frozen=True)
class Needs:
    original: RuntimeConfig  # How its author started it: for an adapted image, with the entrypoint that was removed.
    tries: list[Try]
    has_glvnd: bool
    gpu: bool
    gpu_faults: dict[str, str]  # By doctor's rule. No GPU is needed to find these.


def needs_of(image: ExaminedImage) -> Needs:
    startup = read_startup(image)
    faults = [found for found in (*gpu.gpu_vars(image), *gpu.driver_files(image)) if found.severity != "note"]
    original = image.runtime if image.oci else RuntimeConfig()
    return Needs(
        replace(original, entrypoint=original.entrypoint or _adapted_entrypoint(image)),
        tries=[one for hazard in HAZARDS for one in hazard.checks(image, startup)],
        has_glvnd="libGLdispatch" in image.libraries,
        gpu=image.runtime.gpu or bool(faults),
        gpu_faults={found.id: found.message for found in faults},
    )


def _adapted_entrypoint(image: ExaminedImage) -> tuple[str, ...]:
    try:
        words = json.loads(image.runtime.labels.get(ENTRYPOINT_LABEL, "[]"))
    except (ValueError, RecursionError):
        return ()
    return (
        tuple(word for word in words if isinstance(word, str) and "\0" not in word) if isinstance(words, list) else ()
    )
