"""What `verify` reads from an image's files, to know what to try."""

import json
from dataclasses import dataclass, replace

from imgbuild.doctor import gpu
from imgbuild.doctor.homes import unreadable, used_paths
from imgbuild.doctor.image import ExaminedImage
from imgbuild.doctor.startup import read_startup
from imgbuild.environment import ENTRYPOINT_LABEL
from imgbuild.environment.writable import writable_in
from imgbuild.oci.image import RuntimeConfig

MAX_CLOSED = 20


@dataclass(frozen=True)
class Needs:
    authors: RuntimeConfig  # How its author started it: for an adapted image, with the original's entrypoint.
    closed: list[str]  # Paths that it uses, and that are not world-readable.
    volumes: tuple[str, ...]
    writable: tuple[str, ...]  # In a job: the volumes, and the directories of our label.
    has_glvnd: bool
    gpu: bool
    gpu_faults: dict[str, str]  # By doctor's rule. No GPU is needed to find these.


def needs_of(image: ExaminedImage) -> Needs:
    used = used_paths(image, read_startup(image))
    closed = [path for place, paths in used.items() for path in unreadable(image, place, paths)]
    faults = [found for found in (*gpu.gpu_vars(image), *gpu.driver_files(image)) if found.severity != "note"]
    authors = image.runtime if image.oci else RuntimeConfig()
    return Needs(
        replace(authors, entrypoint=authors.entrypoint or _adapted_entrypoint(image)),
        closed[:MAX_CLOSED],
        volumes=image.volumes,
        writable=writable_in(image.runtime.labels, image.runtime.volumes),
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
