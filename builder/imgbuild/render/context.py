"""A build context: both generated files and all that they copy, and how those are written to disk."""

import contextlib
import io
import os
import shutil
import stat
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from imgbuild.plan import Plan
from imgbuild.plan.describe import fingerprint
from imgbuild.render.copies import LARGE_FILE
from imgbuild.render.definition import Definition, render_definition
from imgbuild.render.dockerfile import Dockerfile, render_dockerfile
from imgbuild.render.instructions import ContextFile, Source
from imgbuild.render.layout import Layout
from imgbuild.render.lower import lower
from imgbuild.render.stage import BuildInputs
from imgbuild.system import atomic, cache
from imgbuild.system.digests import SETTLED_SECONDS, version_of


@dataclass(frozen=True)
class Context:
    dockerfile: Dockerfile
    definition: Definition
    sources: frozenset[Source]
    files: Mapping[str, ContextFile]  # Everything, by its path in the context.


def render(plan: Plan, inputs: BuildInputs | None = None, layout: Layout | None = None) -> Context:
    """Render a plan. By default that gives the plain form, in a context of its own."""
    inputs, layout = inputs or BuildInputs(), layout or Layout()
    program = lower(plan, inputs)
    dockerfile = render_dockerfile(plan, program, layout, inputs.base)
    definition = render_definition(plan, program, layout, inputs.archives)
    sources = frozenset(program.sources()) | definition.helpers
    generated = {"Dockerfile": dockerfile.text, "Singularity.def": definition.text}
    copied = (pair for source in sources for pair in source.under(layout.name_of(source)).items())
    files = {layout.directory + name: ContextFile(text.encode()) for name, text in generated.items()}
    return Context(dockerfile, definition, sources, files | dict(sorted(copied, key=lambda pair: pair[0])))


def write_files(files: Mapping[str, ContextFile], directory: Path, *, durable: bool = True) -> None:
    """Without `durable`, the directory is scratch space, and has none of the files yet."""
    first_names: dict[object, Path] = {}
    for name, file in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        mode, status = 0o755 if file.executable else 0o644, file.status
        if name.startswith("downloads/") and isinstance(file.content, Path):
            with contextlib.suppress(OSError):  # These are large, and the cache never changes them.
                os.link(file.content, path)
                path.chmod(mode)
                continue
        if status and not stat.S_ISREG(status.mode):
            path.symlink_to(status.target) if stat.S_ISLNK(status.mode) else path.mkdir(exist_ok=True)
        elif status and (first := first_names.setdefault(file.content, path)) != path:
            path.hardlink_to(first)
        elif not durable and isinstance(file.content, Path):
            _copy_to_scratch(file, name, path, mode)
        else:
            with atomic.replace(path) if durable else path.open("wb") as out:
                _write(file.content, out, mode)
    # Builders copy the modes of directories into the image, and other users must be able to enter them.
    for parent in {parent for name in files for parent in Path(name).parents[:-1]}:
        (directory / parent).chmod(0o755)
    for name, file in files.items():
        if status := file.status:
            os.utime(directory / name, (status.mtime, status.mtime), follow_symlinks=False)
            if not stat.S_ISLNK(status.mode):
                (directory / name).chmod(stat.S_IMODE(status.mode))


def _write(content: bytes | Path, out: IO[bytes], mode: int) -> None:
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as source:
        shutil.copyfileobj(source, out)
    os.fchmod(out.fileno(), mode)


def _copy_to_scratch(file: ContextFile, name: str, path: Path, mode: int) -> None:
    """The cache keeps the copy of a large file for later builds. A link to the user's own would change its ctime."""
    source = cast(Path, file.content)
    before, kept = source.stat(), None
    if LARGE_FILE <= before.st_size <= cache.limit() // 4 and before.st_ctime < time.time() - SETTLED_SECONDS:
        prefix = fingerprint([os.uname().nodename, str(source), name])[7:23]
        kept = cache.directory("copies") / f"{prefix}-{fingerprint([mode, file.status, version_of(before)])[7:]}"
        with contextlib.suppress(OSError), kept.open("rb") as copy:
            if cache.is_ours(copy):
                path.hardlink_to(kept)
                return
    with path.open("wb") as out:
        _write(source, out, mode)
        if kept:
            out.flush()
            os.fsync(out.fileno())
    # As `size_and_time` has it. BuildKit compares nanoseconds.
    os.utime(path, ns=((after := source.stat()).st_ctime_ns, after.st_ctime_ns))
    if kept and version_of(after) == version_of(before):
        with contextlib.suppress(OSError):
            for old in kept.parent.glob(f"{prefix}-*"):
                old.unlink()
            kept.hardlink_to(path)
