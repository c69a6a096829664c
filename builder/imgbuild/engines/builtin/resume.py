"""A `resumable` step runs on top of the outputs that it wrote last time, and its result counts only if it adds to them.

It gets a file for a note to its next run. The step itself must fail where its result would not be a clean build's.
"""

import posixpath
import stat
from dataclasses import dataclass
from pathlib import Path

from imgbuild.convert.layers import Packed
from imgbuild.engines.builtin.container import Mount
from imgbuild.engines.builtin.images import Images, StoredLayer
from imgbuild.engines.builtin.snapshot import Snapshot
from imgbuild.oci.files import Files
from imgbuild.oci.listing import WHITEOUT
from imgbuild.plan.describe import fingerprint
from imgbuild.system import cache

INSIDE = "/run/imgbuild-resume"
INPUTS = b"src"  # What earlier steps have put below this directory may differ from last time.
MAX_LAYERS = 20


@dataclass(frozen=True)
class Earlier:
    layers: tuple[StoredLayer, ...] = ()
    note: str = ""


class Resumption:
    def __init__(self, step: object, snapshot: Snapshot) -> None:
        start = snapshot.base_count
        below = [packed.diff_id for packed in snapshot.packed(start) if not _has_only_inputs(packed)]
        self._key = fingerprint(["resume", step, snapshot.key(start), below])

    def earlier(self, images: Images) -> Earlier | None:
        match cache.read_record("steps", self._key):
            case [list(diff_ids), str(note)] if note and 0 < len(diff_ids) < MAX_LAYERS:
                layers = tuple(map(StoredLayer, diff_ids))
                return Earlier(layers, note) if all(map(images.has, layers)) else None
        return None

    def mount(self, earlier: Earlier, scratch: Path) -> Mount:
        (scratch / "resume").mkdir()
        (scratch / "resume/note").write_text(earlier.note)
        return str(scratch / "resume"), INSIDE, True

    def save(self, layers: list[StoredLayer], scratch: Path) -> None:
        note = (scratch / "resume/note").read_text()
        cache.write_record("steps", self._key, [[layer.diff_id for layer in layers], note])


def _has_only_inputs(layer: Packed) -> bool:
    return all(entry.path.partition(b"/")[0] == INPUTS for entry in layer.listing)


def only_adds(layer: Packed, before: Files) -> bool:
    names = (entry.path for entry in layer.listing if entry.kind != stat.S_IFDIR)
    return not any(
        posixpath.basename(name).startswith(WHITEOUT) or before.at(name.decode(errors="surrogateescape"))
        for name in names
    )
