"""Converts one image to a .sqsh, a SIF or both."""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from imgbuild.convert import metadata
from imgbuild.convert.blocks import Inode
from imgbuild.convert.codec import CODECS
from imgbuild.convert.extents import Extent, Target, same_bytes
from imgbuild.convert.merged import merged
from imgbuild.convert.sif import sif_head
from imgbuild.convert.squashfs import NONE_32, Settings, write_squashfs
from imgbuild.errors import Error, bad_input, check_choice
from imgbuild.oci.image import Config, Image
from imgbuild.progress import SILENT, Progress
from imgbuild.system import atomic, cache, places, threads

# Increment this when the same image would convert to different bytes, so that older outputs are rewritten.
REVISION = 3


@dataclass(frozen=True)
class Outputs:
    """The files to write, and their options."""

    sqsh: Path | None = None
    sif: Path | None = None
    compression: str = "gzip"
    keep_owners: bool = False

    @property
    def kinds(self) -> dict[str, Path]:
        return {kind: path for kind, path in (("sqsh", self.sqsh), ("sif", self.sif)) if path}

    @property
    def paths(self) -> list[Path]:
        return list(self.kinds.values())

    def check(self) -> None:
        """Reject invalid options and unwritable paths before any work starts."""
        check_choice("compression", self.compression, CODECS)
        if len({path.resolve() for path in self.paths}) < len(self.paths):
            raise bad_input(f"the .sqsh and the SIF cannot both be {self.sif}")
        for path in self.paths:
            atomic.check_writable(path)
        _source_date()
        cache.limit()


@dataclass(frozen=True)
class Converted:
    """The result of a conversion."""

    digest: str
    """The ID of the image, which both files record."""
    layers: int
    compressed: int
    """How many layers were not in the cache."""
    written: bool
    """False if the files were up to date."""
    gpu: bool
    """The image asks runtimes for NVIDIA's driver."""


def convert_image(
    image: Image, outputs: Outputs, progress: Progress = SILENT, *, before_replacing: Callable[[], object] | None = None
) -> Converted:
    """Write the image as a .sqsh, a SIF or both. Files that are up to date are left alone.

    `before_replacing` is called once the new files are complete. If it raises, the old ones stay.
    """
    outputs.check()
    settings = settings_for(image.config, outputs)
    time, codec = settings.time, settings.codec
    identity = f"{REVISION} {image.config.digest} {codec.name} {_source_date()} {outputs.keep_owners}"
    inputs = {path: f"{identity} {path == outputs.sif}" for path in outputs.paths}
    unchanged = Converted(image.config.digest, len(image.layers), 0, written=False, gpu=image.config.runtime.gpu)
    if all(_is_current(path, made_from) for path, made_from in inputs.items()):
        progress.note(f"Up to date: {', '.join(map(str, inputs))}")
        return unchanged

    metadata.warn_of_unsupported_variables(image.config.runtime, progress)
    with contextlib.ExitStack() as stack:
        tree, compressed = merged(image, codec, outputs.paths[0].parent, stack, progress)
        metadata.add_metadata(tree, image.config, time)
        head = functools.partial(sif_head, image.config, time, identity)
        for path, status in _write(tree.root, outputs, settings, head, progress, before_replacing).items():
            with contextlib.suppress(Error):  # Without a stamp, the next run merely converts again.
                cache.write_record("outputs", _stamp_key(path), _stamp(status, inputs[path]))
    return replace(unchanged, compressed=compressed, written=True)


def settings_for(config: Config, outputs: Outputs) -> Settings:
    epoch = _source_date()
    time, max_mtime = (config.created, NONE_32) if epoch is None else (epoch, epoch)
    return Settings(CODECS[outputs.compression], time, max_mtime, keep_owners=outputs.keep_owners)


def _write(
    root: Inode,
    outputs: Outputs,
    settings: Settings,
    head: Callable[[int], bytes],
    progress: Progress,
    before_replacing: Callable[[], object] | None,
) -> dict[Path, os.stat_result]:
    """Neither file replaces an existing one until both are complete and on the disk."""
    with progress.task(f"Writing {' and '.join(map(str, outputs.paths))}") as task, contextlib.ExitStack() as stack:
        targets, unfinished, ours = [], [], {}
        for path, mode, start in ((outputs.sqsh, 0o666, 0), (outputs.sif, 0o777, len(head(0)))):
            if path:
                unfinished.append(stack.enter_context(contextlib.ExitStack()))
                targets.append(Target(file := unfinished[-1].enter_context(atomic.replace(path, mode)), start))
        try:
            size = write_squashfs(root, targets, settings, task.advance)
            if outputs.sif:
                os.pwrite(file.fileno(), head(size), 0)
            for path, target in zip(outputs.paths, targets, strict=True):
                os.fsync(target.file.fileno())
                ours[path] = stack.enter_context(os.fdopen(os.dup(target.file.fileno()), "rb"))
        except OSError as error:
            raise places.cannot_write(min(outputs.paths, key=_free_space), error) from error
        if before_replacing:
            before_replacing()
        # Freeing a large old file takes the kernel as long as writing the new one.
        with threads.pool(len(targets)) as pool:
            list(pool.map(contextlib.ExitStack.close, unfinished))
        return _still_ours(ours)


def _free_space(output: Path) -> int:
    return shutil.disk_usage(output.resolve().parent).free


def _still_ours(written: Mapping[Path, BinaryIO]) -> dict[Path, os.stat_result]:
    """Return the status of each file that no other process has replaced. Fail if the two may now disagree.

    No lock is needed: the process that renames a file last sees whether the other file is its own.
    """
    found = {}
    for path, file in written.items():
        with contextlib.suppress(OSError), path.open("rb") as present:  # On NFS, a replaced file cannot be read.
            status, own = os.fstat(present.fileno()), os.fstat(file.fileno())
            if os.path.samestat(status, own) or (
                status.st_size == own.st_size and same_bytes(*(Extent(one, 0, own.st_size) for one in (file, present)))
            ):
                found[path] = status
    if len(written) > 1 and (lost := [str(path) for path in written if path not in found]):
        summary = f"another process has replaced {' and '.join(lost)} meanwhile, so the two files may not agree"
        raise Error(summary, advice="Run the command again, or give each command its own file names.")
    return found


def _source_date() -> int | None:
    text = os.environ.get("SOURCE_DATE_EPOCH")
    if text and not (text.isascii() and text.isdigit() and int(text) <= NONE_32):
        raise bad_input(f'SOURCE_DATE_EPOCH is "{text}", not a number of seconds since 1970')
    return int(text) if text else None


def _stamp_key(output: Path) -> str:
    return ascii(output.resolve())


def _stamp(status: os.stat_result, made_from: str) -> str:
    return f"{made_from} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _is_current(output: Path, made_from: str) -> bool:
    """Whether we wrote this file from the same image, and nothing has touched it since."""
    return output.is_file() and cache.read_record("outputs", _stamp_key(output)) == _stamp(output.stat(), made_from)
