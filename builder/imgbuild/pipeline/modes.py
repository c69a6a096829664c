"""Making an image's software readable, and its volumes writable, for users who own none of its files."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from imgbuild.convert.merged import open_files
from imgbuild.doctor.finding import listed
from imgbuild.doctor.homes import exposed_by, unreadable, used_paths
from imgbuild.doctor.image import ExaminedImage, of_image, open_examined
from imgbuild.doctor.startup import Startup, read_startup
from imgbuild.doctor.volumes import unwritable
from imgbuild.engines.protocol import Store
from imgbuild.oci.files import Files
from imgbuild.oci.image import Config, Image
from imgbuild.oci.merge import Node
from imgbuild.oci.reference import Reference
from imgbuild.pipeline.layer import Written, new_layer, with_layer
from imgbuild.plan import Plan
from imgbuild.progress import Progress
from imgbuild.registry.credentials import Access

MAX_CHMOD_BYTES = 64 << 20  # To change a file's mode, a layer must hold the whole file again.

Nodes = Mapping[str, Node[Any]]


def with_open_modes(
    image: ExaminedImage,
    startup: Startup,
    written: Mapping[str, Written],
    *,
    may_change: Callable[[str], bool] = lambda path: True,
) -> tuple[dict[str, Written], list[str]]:
    """Return `written` with the new modes, and the directories in which something becomes world-readable."""
    result, places = dict(written), []

    def repair(place: str, closed: Nodes, bits: int) -> bool:
        opened = _with_bits(image.files, {path: closed[path] for path in filter(may_change, closed)}, result, bits)
        result.update(opened | _made_private(image.files, exposed_by(image, place, opened)) if opened else {})
        return bool(opened)

    for place, paths in used_paths(image, startup).items():
        if repair(place, unreadable(image, place, paths), 0o444):
            places.append(place)
    for volume in image.volumes:
        repair(volume, unwritable(image, volume), 0o666)
        if not image.files.find(volume):
            result[image.files.realpath(volume)] = Written(0o777, None)
    return result, places


def repair_modes(engine: Store, config: Config, plan: Plan, *, base: Config, progress: Progress) -> str:
    """Add a layer with new modes for what the base has closed, and return the image's ID. The steps' own modes stay."""
    with engine.open(config, progress) as image, open_files(image, progress) as files:
        examined, written = of_image(image, files), dict[str, Written]()
        startup = read_startup(examined)
        if plan.bake.enabled:
            with open_files(Image(base, image.layers[: len(base.diff_ids)]), progress) as before:
                written, places = with_open_modes(
                    examined, startup, {}, may_change=lambda path: _mode(before, path) == _mode(files, path)
                )
        _warn_of_the_rest(examined, startup, written, progress)
        if not written:
            return config.digest
        if places:
            progress.note(f"Made the base's software readable for every user, in {listed(places)}")
        if volumes := [volume for volume in examined.volumes if files.realpath(volume) in written]:
            progress.note(f"Made the base's volumes writable for every user: {listed(volumes)}")
        # With the base's time, the layer stays the same after an edit.
        repaired = with_layer(image, new_layer(files, written, base.created), "imgbuild: modes for other users")
        name = Reference("localhost", f"imgbuild-unchecked/{plan.name}", f"{plan.variant}-{plan.platform.architecture}")
        return engine.add(repaired, name, parent=config, progress=progress)


def warn_of_modes(sif: Path, plan: Plan, progress: Progress) -> None:
    """Apptainer's own build leaves no image to which a layer could be added."""
    with open_examined(str(sif), None, Access(), progress) as read:
        # A definition file has no field for the working directory.
        image = replace(read, runtime=replace(read.runtime, workdir=plan.workdir or read.runtime.workdir))
        _warn_of_the_rest(image, read_startup(image), {}, progress)


def _warn_of_the_rest(
    image: ExaminedImage, startup: Startup, written: Mapping[str, Written], progress: Progress
) -> None:
    found = (unreadable(image, place, paths) for place, paths in used_paths(image, startup).items())
    if closed := [path for nodes in found for path in nodes if path not in written]:
        progress.warn(
            f"on a cluster you own none of the image's files, and cannot read or run {listed(closed)}\n"
            "If jobs need that, add a step with `chmod a+rX`, or run `imgbuild adapt` on the image."
        )


def _mode(files: Files, path: str) -> int | None:
    return node.entry.mode if (node := files.at(path)) else None


def _with_bits(files: Files, nodes: Nodes, written: Mapping[str, Written], bits: int) -> dict[str, Written]:
    """Return these paths with the bits, and as after `chmod a+X`. Beyond MAX_CHMOD_BYTES, only the directories."""
    fits = sum(node.entry.size for node in nodes.values()) <= MAX_CHMOD_BYTES
    found = {}
    for path, node in nodes.items():
        mode = node.entry.mode | bits | (0o111 if node.entry.mode & 0o111 or node.children is not None else 0)
        if node.children is not None:
            found[path] = Written(mode, None)
        elif fits and files.is_file(path):
            found[path] = Written(mode, written[path].content if path in written else b"".join(files.chunks(node)))
    return found


def _made_private(files: Files, nodes: Nodes) -> dict[str, Written]:
    """Return these paths as after `chmod go=`."""
    return {
        path: Written(node.entry.mode & 0o700, None if node.children is not None else b"".join(files.chunks(node)))
        for path, node in nodes.items()
    }
