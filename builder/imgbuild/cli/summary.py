"""The closing summary: what was made, how large it is, and the commands that run it."""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from imgbuild.cli.display import duration, size, table
from imgbuild.cli.options import print_json
from imgbuild.errors import Error
from imgbuild.pipeline.result import Built
from imgbuild.runtimes import enroot
from imgbuild.shell import quote
from imgbuild.sources import engine_source

LARGE = 100e6


@contextlib.contextmanager
def summarised(summary: Path | None, variants: list[str]) -> Iterator[list[Built]]:
    """Yield a list for the results, and append their table to `summary`.

    If an error ends the command, it stands there for each of `variants` that has no result.
    """
    done: list[Built] = []
    try:
        yield done
    except (Error, OSError) as error:
        left = [name for name in dict.fromkeys(variants) if all(built.variant != name for built in done)]
        done += [Built(name, error=str(error)) for name in left or ([] if done else ["-"])]
        raise
    finally:
        if summary and done:
            _append_table(done, summary)


def _append_table(done: Sequence[Built], summary: Path) -> None:
    head, *rows = _rows(done)
    with summary.open("a", encoding="utf-8") as file:
        for cells in (head, ["---"] * len(head), *rows):
            print("|", " | ".join(re.sub(r"[|<`\\\[]", r"\\\g<0>", cell) for cell in cells), "|", file=file)
        print(file=file)


def report(results: Iterable[Built], as_json: bool, done: list[Built]) -> None:
    """Print each result as it arrives and add it to `done`, then print a table of several. Raise if any failed."""
    for built in results:
        done.append(built)
        if built.error:
            print(f"\nerror in {built.variant}: {built.error}\n", file=sys.stderr, flush=True)
        elif not as_json:
            print("\n".join(_preview(built) if built.engine is None else _summary(built)), flush=True)
    if as_json:
        print_json([asdict(built) | {"seconds": round(built.seconds, 1)} for built in done])
    elif len(done) > 1 and done[0].engine:
        print("", *table(_rows(done)), sep="\n")
    if failed := list(dict.fromkeys(built.variant for built in done if built.error)):
        raise Error(f"{len(failed)} of {len({built.variant for built in done})} variants failed: {', '.join(failed)}")


def _rows(done: Sequence[Built]) -> list[list[str]]:
    rows = [["variant", "platform", "result", "time", "image"]]
    for built in done:
        result = "FAILED" if built.error else "pushed" if built.pushed else "built"
        name = f"{built.image}@{built.digest}" if built.pushed else str(built.image or built.sif)
        last = built.error.splitlines()[0] if built.error else name
        time = duration(built.seconds) if built.seconds else "-"
        rows.append([built.variant, built.platform or "", result, time, last])
    return rows


def _preview(built: Built) -> Iterator[str]:
    yield f"Would build {built.variant}"
    yield from (f"  {made}" for made in (built.image, built.sqsh, built.sif, built.sbom) if made)


def _summary(built: Built) -> Iterator[str]:
    yield f"\nBuilt {built.variant} in {duration(built.seconds)}" if built.seconds else f"\nPushed {built.variant}"
    yield from image_lines(built.image, built.digest, built.pushed)
    yield from (f"  {name}" for name in built.artifacts)
    yield from file_lines(built.sqsh, built.sif, built.sbom)
    if (file := built.sqsh or built.sif) and file.stat().st_size > LARGE:
        source = engine_source(built.engine, built.image) if built.engine and built.image else str(file)
        yield f"    for where the bytes are: imgbuild size {quote(source)}"
    yield "Run it:"
    yield from run_lines(built.sqsh, built.sif, gpu=built.gpu, engine=built.engine, image=built.image)
    for name in built.artifacts:
        if name in built.generic_artifacts:
            kind = name.rpartition("-")[2]
            yield f"  imgbuild convert docker://{name} --{kind} image.{kind}"
        elif name.endswith("-sif"):
            yield f"  apptainer pull oras://{name}"


def image_lines(image: str | None, digest: str | None, pushed: bool) -> Iterator[str]:
    if image:
        yield f"  {image}"
        yield f"    {'pushed as' if pushed else 'image ID'} {digest}"


def file_lines(*paths: Path | None) -> Iterator[str]:
    yield from (f"  {path}  {size(path.stat().st_size)}" for path in paths if path)


def run_lines(
    sqsh: Path | None, sif: Path | None, *, gpu: bool, engine: str | None = None, image: str | None = None
) -> Iterator[str]:
    """Yield the commands that run the image and its files."""
    if name := engine_source(engine, image) if engine and image else sif or sqsh:
        yield f"  imgbuild run {quote(str(name))}"
    if engine == "buildah":
        yield f"  buildah run --tty $(buildah from {image}) bash"
    elif engine and image and engine != "builtin":
        yield f"  {engine} run --rm -it {image}"
    if sqsh:
        # pyxis takes a name without a leading "./" for an image in a registry.
        path = quote(str(sqsh) if sqsh.is_absolute() else f"./{sqsh}")
        if gpu and enroot.gpu_hook_variables():
            yield f"  enroot start --env NVIDIA_VISIBLE_DEVICES=void {path}    # no --env on a GPU node"
        else:
            yield f"  enroot start {path}"
        yield f"  srun --container-image {path} --pty bash"
    if sif:
        yield f"  apptainer shell {quote(str(sif))}"
