"""The rules volume and written-directory: where the image expects to write, though a job's image is read-only."""

import posixpath
import re
from collections.abc import Iterator
from typing import Any

from imgbuild.doctor.finding import ADAPT, EVERY_RUNTIME, Finding, Severity, listed
from imgbuild.doctor.hazards.closed import add_mode_bits
from imgbuild.doctor.hazards.hazard import Hazard, Repairs, Try, size_of, tree_at
from imgbuild.doctor.homes import is_private
from imgbuild.doctor.image import ExaminedImage
from imgbuild.doctor.startup import Startup
from imgbuild.environment import rules
from imgbuild.environment.writable import LABEL, with_volumes, writable_in
from imgbuild.oci.merge import Node

MAX_COPIED = 256 << 20  # Every job would copy it.
# The system's, the job's own, and those that cluster-defaults gives each user.
NOT_FOR_WRITING = re.compile(
    r"/(s?bin|lib\w*|etc|tmp|var/tmp|var/cache/imgbuild|usr/(?!local/.)|\.imgbuild|\.singularity\.d|nonexistent)(/.*|(?<=/).*)?"
    r"|/(usr|usr/local(/(s?bin|lib\w*|share|include|etc))?|opt|var|home|root|srv|mnt|run)"
)
# If the image lacks such a directory, its author has meant one of the cluster's, which a copy would hide.
CLUSTER_DIRECTORIES = re.compile(r"/(scratch|lustre|gpfs|projects?|work|data(set)?|home|mnt|final_log|tmp_log)(/.*)?")
SOFTWARE = re.compile(r"/(s?bin|lib\w*|include|site-packages)$|\.so(\.\d+)*$")


def _unwritable(image: ExaminedImage, volume: str) -> dict[str, Node[Any]]:
    """What in a volume is not world-writable, except what may hold a credential."""
    nodes = tree_at(image, image.files.realpath(volume))
    closed = {path: node for path, node in nodes.items() if node.entry.mode & 0o006 != 0o006}
    # Whoever may write to a setuid program could replace it.
    kept = (pair for pair in closed.items() if pair[1].children is not None or not pair[1].entry.mode & 0o6000)
    return {path: node for path, node in kept if not is_private(image, path, node)}


def _named_for_writing(image: ExaminedImage) -> dict[str, str]:
    """Return the directories that variables name for writing, each with its variable. In a list that is the first."""
    firsts = {
        name: value.partition(":")[0] for name, value in image.env.items() if not rules.belongs_to_the_shell(name)
    }
    paths = {posixpath.normpath(path): name for name, path in firsts.items() if writable_in({}, [path])}
    return {
        path: name
        for path, name in paths.items()
        if not NOT_FOR_WRITING.fullmatch(path) and _is_for_writing(image, name, path)
    }


def _is_for_writing(image: ExaminedImage, name: str, path: str) -> bool:
    """Judge by the variable's name, or else by whether the directory looks prepared for output and has no software."""
    if (node := image.files.find(path)) is None:
        is_directory = "." not in posixpath.basename(path)[1:] and not CLUSTER_DIRECTORIES.fullmatch(path)
        return is_directory and (rules.is_for_writing(name) or name.endswith("_HOME"))
    if node.children is None or rules.is_for_writing(name):
        return node.children is not None
    is_ready = (
        not node.children or node.entry.mode & 0o002 or (image.account.uid and node.entry.uid == image.account.uid)
    )
    if name.endswith("PATH") and not node.entry.mode & 0o002:
        return False
    return bool(is_ready or name.endswith("_HOME")) and not any(
        SOFTWARE.search(inner) or (one.children is None and one.entry.size and one.entry.mode & 0o100)
        for inner, one in image.files.walk(path)
    )


def _unlabelled(image: ExaminedImage, paths: list[str]) -> list[str]:
    labelled = tuple(f"{path}/" for path in writable_in(image.runtime.labels))
    return [path for path in paths if not f"{path}/".startswith(labelled)]


def _is_small(image: ExaminedImage, path: str) -> bool:
    return size_of(tree_at(image, image.files.realpath(path))) <= MAX_COPIED


def _findings(image: ExaminedImage, startup: Startup) -> Iterator[Finding]:
    closed = [path for path in image.volumes if image.files.realpath(path) in _unwritable(image, path)]
    if closed and image.oci:
        message = f"Only its owner can write to the volume {listed(closed)}, and on a cluster you are another user."
        fix = f"{ADAPT} makes it writable; so does `chmod -R a+rwX` in a build."
        yield Finding("volume", "warning", message, fix=fix, evidence=("config.Volumes",), runtimes=EVERY_RUNTIME)
    elif unnamed := _unlabelled(image, list(image.volumes)):
        message = f"The image expects to write to the volume {listed(unnamed)}, which Apptainer leaves read-only."
        fix = f"`imgbuild job` and `run` mount a copy of it there. {ADAPT} names it in the label {LABEL}."
        severity: Severity = "warning" if image.baked_at is None else "note"
        yield Finding("volume", severity, message, fix=fix, evidence=("config.Volumes",), runtimes=("apptainer",))
    named = _named_for_writing(image)
    for path in (path for path in _unlabelled(image, list(named)) if path not in image.volumes):
        message = f"{named[path]} names {path} for writing, which is read-only in a job."
        severity, fix = "warning", f"{ADAPT} names it in the label {LABEL}, so that each job gets a copy."
        if not _is_small(image, path):
            severity, fix = "note", f"If programs do write there, add it to the label {LABEL}. Each job then copies it."
        yield Finding("written-directory", severity, message, fix=fix, evidence=(image.variable(named[path]),))


def _repair(repairs: Repairs) -> None:
    image = repairs.image
    named = [path for path in _unlabelled(image, list(_named_for_writing(image))) if _is_small(image, path)]
    if volumes := [
        path
        for path in image.volumes
        if add_mode_bits(repairs, path, _unwritable(image, path), 0o666) or not image.files.find(path)
    ]:
        repairs.notes.append(f"Made the volumes writable for every user: {listed(volumes)}")
    for path in (path for path in (*image.volumes, *named) if not image.files.find(path)):
        repairs.make_directory(image.files.realpath(path), 0o777)
    if named:
        repairs.configure(labels=with_volumes(image.runtime.labels, named))
        repairs.notes.append(f"Each job gets a writable copy of {listed(named)}")


def _checks(image: ExaminedImage, startup: Startup) -> Iterator[Try]:
    yield from (Try("write", path, "volumes") for path in image.volumes)
    yield from (Try("write", path, "jobs") for path in writable_in(image.runtime.labels))
    unrepaired = (path for path in _unlabelled(image, list(_named_for_writing(image))) if path not in image.volumes)
    yield from (Try("write", path) for path in unrepaired if _is_small(image, path))


HAZARD = Hazard(_findings, _repair, _checks)
