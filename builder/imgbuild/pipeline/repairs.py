"""Making a built image usable in a job, by the rules of `adapt`. The modes that its own steps have set stay."""

from dataclasses import replace
from pathlib import Path

from imgbuild.convert.merged import open_files
from imgbuild.doctor.finding import listed
from imgbuild.doctor.hazards import HAZARDS
from imgbuild.doctor.hazards.closed import closed_paths
from imgbuild.doctor.hazards.hazard import Repairs
from imgbuild.doctor.image import ExaminedImage, of_image, open_examined
from imgbuild.doctor.startup import Startup, read_startup
from imgbuild.engines.protocol import Store
from imgbuild.oci.files import Files
from imgbuild.oci.image import Config, Image
from imgbuild.oci.patch import new_layer, with_layer
from imgbuild.oci.reference import Reference
from imgbuild.plan import Plan
from imgbuild.progress import Progress
from imgbuild.registry.credentials import Access


def repair(engine: Store, config: Config, plan: Plan, *, base: Config, progress: Progress) -> str:
    """Add a layer with the repairs, if there are any, and return the image's ID."""
    with engine.open(config, progress) as image, open_files(image, progress) as files:
        examined = of_image(image, files)
        # With the base's time, the layer stays the same after an edit.
        repairs = Repairs(examined, read_startup(examined), base.created)
        if plan.bake.enabled:
            with open_files(Image(base, image.layers[: len(base.diff_ids)]), progress) as before:
                repairs.may_open = lambda path: _mode(before, path) == _mode(files, path)
                for hazard in HAZARDS:
                    hazard.repair(repairs)
        _warn_of_closed(repairs.image, repairs.startup, progress)
        if not repairs.changed and repairs.image.runtime == examined.runtime:
            return config.digest
        if repairs.opened:
            progress.note(f"Made the base's software readable for every user, in {listed(repairs.opened)}")
        for note in repairs.notes:
            progress.note(note)
        layer, settings = new_layer(files, repairs.changed), repairs.image.runtime.document()
        repaired = with_layer(image, layer, "imgbuild: repairs for jobs", settings)
        name = Reference("localhost", f"imgbuild-unchecked/{plan.name}", f"{plan.variant}-{plan.platform.architecture}")
        return engine.add(repaired, name, parent=config, progress=progress)


def warn_of_modes(sif: Path, plan: Plan, progress: Progress) -> None:
    """Apptainer's own build leaves no image to which a layer could be added."""
    with open_examined(str(sif), None, Access(), progress) as read:
        # A definition file has no field for the working directory.
        image = replace(read, runtime=replace(read.runtime, workdir=plan.workdir or read.runtime.workdir))
        _warn_of_closed(image, read_startup(image), progress)


def _warn_of_closed(image: ExaminedImage, startup: Startup, progress: Progress) -> None:
    if closed := closed_paths(image, startup):
        progress.warn(
            f"on a cluster you own none of the image's files, and cannot read or run {listed(closed)}\n"
            "If jobs need that, add a step with `chmod a+rX`, or run `imgbuild adapt` on the image."
        )


def _mode(files: Files, path: str) -> int | None:
    return node.entry.mode if (node := files.at(path)) else None
