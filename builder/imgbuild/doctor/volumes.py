"""The rule volume: directories in which the image expects to write."""

from collections.abc import Iterator
from typing import Any

from imgbuild.doctor.finding import ADAPT, EVERY_RUNTIME, Finding, Severity, listed
from imgbuild.doctor.homes import is_private
from imgbuild.doctor.image import ExaminedImage
from imgbuild.environment.writable import writable_in
from imgbuild.oci.merge import Node


def unwritable(image: ExaminedImage, volume: str) -> dict[str, Node[Any]]:
    """What in a volume is not world-writable, except what may hold a credential."""
    real = image.files.realpath(volume)
    nodes = {real: top, **dict(image.files.walk(real))} if (top := image.files.at(real)) else {}
    closed = {path: node for path, node in nodes.items() if node.entry.mode & 0o006 != 0o006}
    # Whoever may write to a setuid program could replace it.
    kept = (pair for pair in closed.items() if pair[1].children is not None or not pair[1].entry.mode & 0o6000)
    return {path: node for path, node in kept if not is_private(image, path, node)}


def volumes(image: ExaminedImage) -> Iterator[Finding]:
    labelled = writable_in(image.runtime.labels)
    closed = [path for path in image.volumes if image.files.realpath(path) in unwritable(image, path)]
    if closed and image.oci:
        message = f"Only its owner can write to the volume {listed(closed)}, and on a cluster you are another user."
        fix = f"{ADAPT} makes it writable; so does `chmod -R a+rwX` in a build."
        yield Finding("volume", "warning", message, fix=fix, evidence=("config.Volumes",), runtimes=EVERY_RUNTIME)
    elif unnamed := [path for path in image.volumes if not f"{path}/".startswith(tuple(f"{p}/" for p in labelled))]:
        message = f"The image expects to write to the volume {listed(unnamed)}, which Apptainer leaves read-only."
        fix = f"`imgbuild job` and `run` mount a copy of it there. {ADAPT} names it in the label imgbuild.writable."
        severity: Severity = "warning" if image.baked_at is None else "note"
        yield Finding("volume", severity, message, fix=fix, evidence=("config.Volumes",), runtimes=("apptainer",))
