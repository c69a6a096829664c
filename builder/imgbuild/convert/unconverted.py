"""A .sqsh or SIF as an `Image` with one layer, whichever tool wrote it."""

import contextlib
import stat
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from imgbuild.convert import recorded
from imgbuild.convert.codec import CODECS
from imgbuild.convert.layers import open_packed, pack_new_layer
from imgbuild.convert.metadata import APPTAINER_ENV, CONVERTED, SOURCE_LABEL
from imgbuild.convert.readback import Squashfs, open_converted
from imgbuild.oci.image import DEFAULT_PATH, Image, Layer, RuntimeConfig, config_from_document, timestamp
from imgbuild.oci.members import Member, TarStream, members_of
from imgbuild.oci.merge import Node
from imgbuild.oci.platform import native
from imgbuild.oci.tar import Entry
from imgbuild.progress import Progress
from imgbuild.shell.environment import split_environment
from imgbuild.shell.expansion import INHERITED
from imgbuild.system import cache

REVISION = 1  # Increment this when the same file would give another layer.
OWN_RUNSCRIPT = "/.singularity.d/own-runscript"
AT_EVERY_START = "/.singularity.d/env/90-environment.sh"
# The config takes the place of these. Left in the image, they would override what a recipe changes.
REPLACED = (
    *(APPTAINER_ENV, "/.singularity.d/env/91-environment.sh", AT_EVERY_START),
    *("/.singularity.d/runscript", "/.singularity.d/labels.json"),
)


@contextlib.contextmanager
def open_unconverted(path: Path, progress: Progress) -> Iterator[Image]:
    """The first time, this reads the whole file, since a layer is known by the digest of its content."""
    with contextlib.ExitStack() as stack:
        files, status = stack.enter_context(open_converted(path)), path.stat()
        runtime, added = _config(files, progress)

        def members() -> Iterator[Member]:
            is_enroots = recorded.is_for_enroot(files) or files.text("/etc/rc").startswith(CONVERTED)
            dropped = {*REPLACED, *added, *(("/etc/rc", "/etc/environment") if is_enroots else ())}
            nodes = (pair for pair in files.walk() if pair[0] not in dropped and pair[1].entry.kind != stat.S_IFSOCK)
            yield from members_of(nodes, files.chunks)
            yield from members_of(_new_nodes(files, added), lambda node: [node.content or b""])

        key = f"{REVISION} {status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        diff_id, codec = cache.read_record("outputs", key), CODECS["gzip"]
        if isinstance(diff_id, str) and (load := open_packed(diff_id, codec, stack)):
            read = load
        else:
            with progress.task(f"Reading {path}"):
                packed = pack_new_layer(members(), codec)
            stack.enter_context(packed.file)
            diff_id, read = packed.diff_id, lambda: packed
            cache.write_record("outputs", key, diff_id)
        document = {
            **(recorded.platform_of(files) or native()).document(),
            "created": timestamp(files.created),
            "config": runtime.document(),
            "rootfs": {"type": "layers", "diff_ids": [diff_id]},
            "history": [{"created": timestamp(files.created), "created_by": "the files of a .sqsh or SIF"}],
        }
        layer = Layer(diff_id, lambda: contextlib.nullcontext(TarStream(read().members())))
        yield Image(config_from_document(document), (layer,))


def _config(files: Squashfs, progress: Progress) -> tuple[RuntimeConfig, dict[str, bytes]]:
    """Return the config, and the scripts that do what a config cannot."""
    runtime, added = recorded.runtime_of(files, with_definition=False)[0], {}
    scripts = [files.text(path) for path in (AT_EVERY_START, "/.singularity.d/env/91-environment.sh")]
    env = dict(runtime.env)
    parts = split_environment("\n".join(scripts), runtime.env.get)
    for name, value in (pair for values in parts.assignments for pair in values.items()):
        before = env.get(name, DEFAULT_PATH if name == "PATH" else "")
        env[name] = ":".join(filter(None, value.replace(INHERITED, before).split(":"))) if INHERITED in value else value
    if script := "\n".join(filter(None, [parts.activation, parts.dynamic])):
        added["/etc/imgbuild/env.d/50-definition.sh"] = parts.at_every_start(script).encode()
        if not files.is_file("/.singularity.d/env/91-imgbuild.sh"):
            added["/etc/profile.d/definition.sh"] = added[AT_EVERY_START] = added[
                "/etc/imgbuild/env.d/50-definition.sh"
            ]
        progress.note("Part of the SIF's %environment runs at every start. Under Docker, only a login shell runs it.")
    if recorded.has_own_runscript(files):
        added[OWN_RUNSCRIPT] = files.read(recorded.RUNSCRIPT)
        runtime = replace(runtime, entrypoint=(OWN_RUNSCRIPT,), cmd=(), workdir="")
    labels = {name: text for name, text in runtime.labels.items() if name != SOURCE_LABEL}
    return replace(runtime, env=env, labels=labels), added


def _new_nodes(files: Squashfs, added: dict[str, bytes]) -> Iterator[tuple[str, Node[Any]]]:
    made: set[str] = set()
    for path, data in added.items():
        for parent in map(str, reversed(Path(path).parents[:-1])):
            if not files.at(parent) and parent not in made:
                made.add(parent)
                yield parent, Node(Entry(b"", stat.S_IFDIR, mtime=files.created))
        yield path, Node(Entry(b"", stat.S_IFREG, 0o755, mtime=files.created, size=len(data)), data)
