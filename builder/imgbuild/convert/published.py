"""Downloads a .sqsh or SIF that a registry holds as an artifact, and so needs no conversion."""

from typing import TYPE_CHECKING

from imgbuild.convert.metadata import APPTAINER_ENV
from imgbuild.convert.outputs import Converted, Outputs
from imgbuild.oci.manifest import artifact_in
from imgbuild.progress import Progress

if TYPE_CHECKING:
    from imgbuild.registry.repository import Repository


def fetch_published(repository: "Repository", outputs: Outputs, progress: Progress) -> Converted | None:
    """Return None unless the repository's reference names an artifact, and only that kind of file is wanted."""
    if (artifact := artifact_in(repository.document())) is None or list(outputs.kinds) != [artifact.kind]:
        return None

    from imgbuild.convert.readback import Unreadable, open_converted
    from imgbuild.registry.artifact import fetch_artifact

    written = fetch_artifact(repository, artifact, outputs.paths[0], progress)
    try:
        with open_converted(outputs.paths[0]) as files:
            gpu = b"NVIDIA_VISIBLE_DEVICES=" in files.read(APPTAINER_ENV)
    except Unreadable:
        gpu = False
    return Converted(artifact.blob.digest, layers=0, compressed=0, written=written, gpu=gpu)
