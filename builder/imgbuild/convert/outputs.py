"""One image to a .sqsh, a SIF or both."""

import contextlib
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from imgbuild.convert import metadata
from imgbuild.convert.blocks import Content
from imgbuild.convert.codec import CODECS
from imgbuild.convert.extents import Target
from imgbuild.convert.merged import merged
from imgbuild.convert.sif import Sif
from imgbuild.convert.squashfs import NONE_32, Settings, write_squashfs
from imgbuild.errors import Error, bad_input, suggest
from imgbuild.oci.image import Image
from imgbuild.oci.merge import Tree
from imgbuild.progress import SILENT, Progress
from imgbuild.system import atomic, cache

REVISION = 2
"""Raise this when the same image would convert to other bytes, so that older outputs are written again."""
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@dataclass(frozen=True)
class Outputs:
    """What to write, and how."""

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
        """Refuse what cannot work, before any work starts."""
        if self.compression not in CODECS:
            raise bad_input(f'unknown compression "{self.compression}"', advice=suggest(self.compression, CODECS))
        if len({path.resolve() for path in self.paths}) < len(self.paths):
            raise bad_input(f"the .sqsh and the SIF cannot both be {self.sif}")
        for path in self.paths:
            atomic.check_writable(path)
        _source_date()
        cache.limit()


@dataclass(frozen=True)
class Converted:
    """What a conversion has done."""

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
    settings = Settings(CODECS[outputs.compression], time, NONE_32 if epoch is None else epoch, outputs.keep_owners)
    identity = f"{REVISION} {image.config.digest} {settings.codec.name} {epoch} {outputs.keep_owners}"
    targets = {path: f"{identity} {path == outputs.sif}" for path in outputs.paths}
    gpu = image.config.runtime.gpu
    if all(_is_current(*target) for target in targets.items()):
        progress.note(f"Up to date: {', '.join(map(str, targets))}")
        return Converted(image.config.digest, len(image.layers), 0, written=False, gpu=gpu)

    metadata.warn_of_uncarried(image.config.runtime, progress)
    with contextlib.ExitStack() as stack:
        tree, compressed = merged(image, settings.codec, outputs.paths[0].parent, stack, progress)
        metadata.add_metadata(tree, image.config, time)
        _write(tree, outputs, settings, Sif(image.config, time, identity), progress)
        for path, made_from in targets.items():
            # A cache with no room for the stamp only costs the next run its shortcut.
            with contextlib.suppress(Error), atomic.replace(_stamp_path(path), 0o600) as stamp:
                stamp.write(b"\n".join([_stamp(path, made_from), *_boot()]))
    return Converted(image.config.digest, len(image.layers), compressed, written=True, gpu=gpu)


def _write(tree: Tree[Content], outputs: Outputs, settings: Settings, sif: Sif, progress: Progress) -> None:
    # Neither file replaces its predecessor until both are whole.
    with (
        progress.task(f"Writing {' and '.join(map(str, outputs.paths))}") as task,
        contextlib.ExitStack() as stack,
    ):
        targets, unfinished = [], []
        for path, mode, start in ((outputs.sqsh, 0o666, 0), (outputs.sif, 0o777, sif.partition_at)):
            if path:
                unfinished.append(stack.enter_context(contextlib.ExitStack()))
                targets.append(Target(unfinished[-1].enter_context(atomic.replace(path, mode, lazily=True)), start))
        try:
            size = write_squashfs(tree.root, targets, settings, task.advance)
            if outputs.sif:
                targets[-1].file.seek(0)
                targets[-1].file.write(sif.head(size))
                targets[-1].file.flush()
        except OSError as error:
            raise Error(f"cannot write {' and '.join(map(str, outputs.paths))}: {error.strerror}") from error
        # Freeing a large old file takes the kernel as long as writing the new one.
        with ThreadPoolExecutor(len(targets)) as pool:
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
        this_host, this_boot = _boot()
        # If the machine that wrote it has restarted since, part of the file may never have reached the disk.
        return stamp == _stamp(output, made_from) and (host != this_host or boot == this_boot)
    except (OSError, Error, ValueError):
        return False


def _boot() -> tuple[bytes, bytes]:
    return os.fsencode(os.uname().nodename), BOOT_ID.read_bytes().strip() if BOOT_ID.exists() else b""
