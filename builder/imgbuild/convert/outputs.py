"""Converts one image to a .sqsh, a SIF or both."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from imgbuild.convert import metadata
from imgbuild.convert.blocks import Inode
from imgbuild.convert.codec import CODECS
from imgbuild.convert.extents import Target
from imgbuild.convert.merged import merged
from imgbuild.convert.sif import sif_head
from imgbuild.convert.squashfs import NONE_32, Settings, write_squashfs
from imgbuild.errors import Error, bad_input, check_choice
from imgbuild.oci.image import Image
from imgbuild.progress import SILENT, Progress
from imgbuild.system import atomic, cache, threads

# Increment this when the same image would convert to different bytes, so that older outputs are rewritten.
REVISION = 2
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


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


def convert_image(image: Image, outputs: Outputs, progress: Progress = SILENT) -> Converted:
    """Write the image as a .sqsh, a SIF or both. Files that are up to date are left alone."""
    outputs.check()
    epoch = _source_date()
    time = image.config.created if epoch is None else epoch
    codec, max_mtime = CODECS[outputs.compression], NONE_32 if epoch is None else epoch
    identity = f"{REVISION} {image.config.digest} {codec.name} {epoch} {outputs.keep_owners}"
    inputs = {path: f"{identity} {path == outputs.sif}" for path in outputs.paths}
    unchanged = Converted(image.config.digest, len(image.layers), 0, written=False, gpu=image.config.runtime.gpu)
    if all(_is_current(path, made_from) for path, made_from in inputs.items()):
        progress.note(f"Up to date: {', '.join(map(str, inputs))}")
        return unchanged

    metadata.warn_of_unsupported_variables(image.config.runtime, progress)
    with contextlib.ExitStack() as stack:
        tree, compressed = merged(image, codec, outputs.paths[0].parent, stack, progress)
        metadata.add_metadata(tree, image.config, time)
        settings = Settings(codec, time, max_mtime, keep_owners=outputs.keep_owners)
        _write(tree.root, outputs, settings, functools.partial(sif_head, image.config, time, identity), progress)
        for path, made_from in inputs.items():
            # Without a stamp, the next run merely converts again.
            with contextlib.suppress(Error), atomic.replace(_stamp_path(path), 0o600) as stamp:
                stamp.write(b"\n".join([_stamp(path, made_from), *_host_and_boot_id()]))
    return replace(unchanged, compressed=compressed, written=True)


def _write(root: Inode, outputs: Outputs, settings: Settings, head: Callable[[int], bytes], progress: Progress) -> None:
    """Neither file replaces an existing one until both are complete."""
    names = " and ".join(map(str, outputs.paths))
    with progress.task(f"Writing {names}") as task, contextlib.ExitStack() as stack:
        targets, unfinished = [], []
        for path, mode, start in ((outputs.sqsh, 0o666, 0), (outputs.sif, 0o777, len(head(0)))):
            if path:
                unfinished.append(stack.enter_context(contextlib.ExitStack()))
                targets.append(Target(unfinished[-1].enter_context(atomic.replace(path, mode, skip_sync=True)), start))
        try:
            size = write_squashfs(root, targets, settings, task.advance)
            if outputs.sif:
                targets[-1].file.seek(0)
                targets[-1].file.write(head(size))
                targets[-1].file.flush()
        except OSError as error:
            raise Error(f"cannot write {names}: {error.strerror}") from error
        # Freeing a large old file takes the kernel as long as writing the new one.
        with threads.pool(len(targets)) as pool:
            list(pool.map(contextlib.ExitStack.close, unfinished))


def _source_date() -> int | None:
    text = os.environ.get("SOURCE_DATE_EPOCH")
    if text and not (text.isascii() and text.isdigit() and int(text) <= NONE_32):
        raise bad_input(f'SOURCE_DATE_EPOCH is "{text}", not a number of seconds since 1970')
    return int(text) if text else None


def _stamp_path(output: Path) -> Path:
    return cache.directory("outputs") / hashlib.sha256(os.fsencode(output.resolve())).hexdigest()


def _stamp(output: Path, made_from: str) -> bytes:
    status = output.stat()
    return f"{made_from} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()


def _is_current(output: Path, made_from: str) -> bool:
    """Whether we wrote this file from the same image, and nothing has touched it since."""
    try:
        stamp, host, boot = _stamp_path(output).read_bytes().split(b"\n")
        this_host, this_boot = _host_and_boot_id()
        # If the machine that wrote it has restarted since, part of the file may never have reached the disk.
        return stamp == _stamp(output, made_from) and (host != this_host or boot == this_boot)
    except (OSError, Error, ValueError):
        return False


def _host_and_boot_id() -> tuple[bytes, bytes]:
    return os.fsencode(os.uname().nodename), BOOT_ID.read_bytes().strip() if BOOT_ID.exists() else b""
