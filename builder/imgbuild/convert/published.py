"""Downloads a .sqsh or SIF that a registry holds as an artifact, and so needs no conversion."""

from typing import TYPE_CHECKING

from imgbuild.convert.metadata import APPTAINER_ENV
from imgbuild.convert.outputs import Converted, Outputs
from imgbuild.errors import bad_input
from imgbuild.oci.manifest import artifact_in
from imgbuild.progress import Progress

if TYPE_CHECKING:
    from imgbuild.registry.repository import Repository


def fetch_published(repository: "Repository", outputs: Outputs, progress: Progress) -> Converted | None:
    """Return None if the repository's reference names an image and not an artifact."""
    name = repository.reference
    if (artifact := artifact_in(repository.document())) is None:
        return None
    if list(outputs.kinds) != [artifact.kind]:
        advice = f"Pass --{artifact.kind} alone, or name the image's own tag."
        raise bad_input(f"{name} is a .{artifact.kind} file, which is fetched as it is", advice=advice)

    from imgbuild.convert.readback import Unreadable, open_converted
    from imgbuild.registry.artifact import fetch_artifact

    written = fetch_artifact(repository, artifact, outputs.paths[0], progress)
    try:
        with open_converted(outputs.paths[0]) as files:
            gpu = b"NVIDIA_VISIBLE_DEVICES=" in files.read(APPTAINER_ENV)
    except Unreadable:
        gpu = False
    return Converted(artifact.blob.digest, layers=0, compressed=0, written=written, gpu=gpu)
