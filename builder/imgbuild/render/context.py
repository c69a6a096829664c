"""A build context: both generated files and all that they copy, and how those are written to disk."""

import contextlib
import io
import os
import shutil
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from imgbuild.plan import Plan
from imgbuild.render.definition import Definition, render_definition
from imgbuild.render.dockerfile import Dockerfile, render_dockerfile
from imgbuild.render.instructions import ContextFile, Source
from imgbuild.render.layout import Layout
from imgbuild.render.lower import lower
from imgbuild.render.stage import BuildInputs
from imgbuild.system import atomic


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
        else:
            with atomic.replace(path) if durable else path.open("wb") as out:
                content = file.content
                with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as source:
                    shutil.copyfileobj(source, out)
                os.fchmod(out.fileno(), mode)
            if isinstance(content, Path) and not durable:  # As `size_and_time` has it. BuildKit compares nanoseconds.
                os.utime(path, ns=(changed := content.stat().st_ctime_ns, changed))
    # Builders copy the modes of directories into the image, and other users must be able to enter them.
    for parent in {parent for name in files for parent in Path(name).parents[:-1]}:
        (directory / parent).chmod(0o755)
    for name, file in files.items():
        if status := file.status:
            os.utime(directory / name, (status.mtime, status.mtime), follow_symlinks=False)
            if not stat.S_ISLNK(status.mode):
                (directory / name).chmod(stat.S_IMODE(status.mode))
