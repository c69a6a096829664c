"""The closing summary: what was made, how large it is, and the commands that run it."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

from imgbuild.building.result import Built
from imgbuild.cli.display import duration, size
from imgbuild.cli.options import print_json
from imgbuild.shell import quote


def report(results: Iterable[Built], as_json: bool) -> None:
    if as_json:
        print_json([asdict(built) | {"seconds": round(built.seconds, 1)} for built in results])
        return
    for built in results:
        print("\n".join(_preview(built) if built.engine is None else _summary(built)), flush=True)


def _preview(built: Built) -> Iterator[str]:
    yield f"Would build {built.variant}"
    yield from (f"  {made}" for made in (built.image, built.sqsh, built.sif) if made)


def _summary(built: Built) -> Iterator[str]:
    yield (f"\nBuilt {built.variant} in {duration(built.seconds)}" if built.seconds else f"\nPushed {built.variant}")
    if built.image:
        yield f"  {built.image}"
        yield f"    {'pushed as' if built.pushed else 'image ID'} {built.digest}"
    yield from file_lines(built.sqsh, built.sif)
    yield "Run it:"
    if built.engine == "buildah":
        yield f"  buildah run --tty $(buildah from {built.image}) bash"
    elif built.image:
        yield f"  {built.engine} run --rm -it {built.image}"
    yield from run_lines(built.sqsh, built.sif, built.gpu)


def file_lines(sqsh: Path | None, sif: Path | None) -> Iterator[str]:
    yield from (f"  {path}  {size(path.stat().st_size)}" for path in (sqsh, sif) if path)


def run_lines(sqsh: Path | None, sif: Path | None, gpu: bool) -> Iterator[str]:
    if sqsh:
        # pyxis takes a name without a leading "./" for an image in a registry.
        path = quote(str(sqsh) if sqsh.is_absolute() else f"./{sqsh}")
        if gpu and not shutil.which("nvidia-container-cli"):
            # enroot's hook refuses such an image on a machine without NVIDIA's tools.
            yield f"  enroot start --env NVIDIA_VISIBLE_DEVICES=void {path}    # no --env on a GPU node"
        else:
            yield f"  enroot start {path}"
        yield f"  srun --container-image {path} --pty bash"
    if sif:
        yield f"  apptainer shell {quote(str(sif))}"
