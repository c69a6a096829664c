"""The directory that `generate` keeps up to date: a whole context for each variant, or one that they all share.

    images/VARIANT/{Dockerfile,Singularity.def}
    images/VARIANT/{blocks,files,inline,imgbuild}/     in a whole context; in a shared one, only what is not shared
    images/{blocks,files,inline,imgbuild}/             in a shared context, which images/.dockerignore marks

Anything else in there is somebody's own, and is left alone.
"""

import filecmp
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from imgbuild.errors import bad_input
from imgbuild.plan import Plan
from imgbuild.plan.generated import HEADER, MARKER, generated_text, is_shared_context
from imgbuild.render.context import render, write_files
from imgbuild.render.instructions import ContextFile
from imgbuild.render.layout import SHARED_NOTICE, Layout
from imgbuild.render.stage import BuildInputs
from imgbuild.system import atomic

OURS = r"(?:blocks|files|inline|imgbuild)(?:-\d+)?"
MARKER_TEXT = f"{HEADER}s. This directory is the build context of every variant in it.\n"
LEFT_OVER = "left over"

Drift = dict[str, str]  # Files by their relative paths, each "missing", "changed" or "left over".


def generate(plan: Plan, folder: Path) -> dict[str, str]:
    """Write a plan's Dockerfile, Singularity.def and all that they copy. Return what had to change."""
    return write_context(plan, BuildInputs(), folder)


def write_context(plan: Plan, inputs: BuildInputs, directory: Path) -> Drift:
    files, ours = render(plan, inputs).files, _ours_in_variant(directory)
    _check_replaceable(directory, files, ours)
    _apply(drift := _drift(directory, files, ours), directory, files)
    return drift


def update(plans: Sequence[Plan], output: Path, *, shared: bool, complete: bool, check: bool) -> dict[Path, Drift]:
    """Bring `output` up to date, or with `check` only compare it. Return the drift of each variant's directory.

    `complete` says that the plans are all the variants of their recipes. A check takes each for the kind that it is.
    """
    names, headers = {plan.variant for plan in plans}, tuple(f"{HEADER} {plan.name}," for plan in plans)
    others = [path for path in sorted(output.glob("*")) if path.name not in names and generated_text(path)]
    removed = [path for path in others if complete and generated_text(path).startswith(headers)]
    partial = any(_is_shared_variant(path) for path in others if path not in removed)
    sharing = [plan for plan in plans if shared or (check and _is_shared_variant(output / plan.variant))]
    wanted = _shared_files(sharing, output, partial=partial)
    for plan in plans:
        if plan.variant not in wanted:
            wanted[plan.variant] = {f"{plan.variant}/{name}": file for name, file in render(plan).files.items()}

    files = {name: file for own in wanted.values() for name, file in own.items()}
    ours = {f"{name}/{entry}" for name in names for entry in _ours_in_variant(output / name)}
    common = {MARKER, *(path.name for path in output.glob("*") if re.fullmatch(OURS, path.name))} - names
    common = common if is_shared_context(output) else set()
    drift = _drift(output, files, ours if partial else ours | common)
    if not check:
        _check_replaceable(output, files, ours | common, variants=names)
        _apply(drift, output, files)

    changes: dict[Path, Drift] = {output / plan.variant: {} for plan in plans}
    for name, state in drift.items():
        users = [variant for variant, own in wanted.items() if name in own or name.startswith(f"{variant}/")]
        for variant in users or [plans[0].variant]:
            changes[output / variant][os.path.relpath(name, variant)] = state
    gone = {"": "the recipe has no such variant any more; remove the directory"}
    return changes | dict.fromkeys(removed if check else (), gone)


def _is_shared_variant(directory: Path) -> bool:
    text = generated_text(directory)
    return SHARED_NOTICE in text.split("\n")[:2] if text else is_shared_context(directory.parent)


def _shared_files(plans: Sequence[Plan], output: Path, *, partial: bool) -> dict[str, dict[str, ContextFile]]:
    """Return each variant's files in a shared context. With `partial`, other variants need what is there unchanged."""
    sources = {plan.variant: render(plan).sources for plan in plans}
    distinct = {source for own in sources.values() for source in own}
    clashing = {source for source in distinct if any(map(source.conflicts_with, distinct))}
    wanted = {}
    for plan in plans:
        if re.fullmatch(OURS, plan.variant) or output.resolve() == plan.recipe.parent.resolve():
            summary = f"{output} cannot be a shared context: {output / plan.variant} or the recipe would be in the way"
            raise bad_input(summary, advice="Choose another directory with --output, or rename the variant.")
        unshared = set(clashing)
        if partial:
            own = sources[plan.variant]
            unshared.update(source for source in own if (output / plan.variant / source.name).exists())
            unshared.update(source for source in own if _drift(output, source.under(source.name), [source.name]))
        files = render(plan, layout=Layout(f"{plan.variant}/", unshared)).files
        wanted[plan.variant] = {**files, MARKER: ContextFile(MARKER_TEXT.encode())}
    return wanted


def _ours_in_variant(directory: Path) -> set[str]:
    """Return the entries that imgbuild wrote: the two files, and the directories that those copy from."""
    if not (text := generated_text(directory)):
        return set()
    return {"Dockerfile", "Singularity.def", *re.findall(rf'[ "](?:{re.escape(directory.name)}/)?({OURS})/', text)}


def _check_replaceable(directory: Path, names: Iterable[str], ours: set[str], variants: Iterable[str] = ()) -> None:
    """Refuse to overwrite what a person wrote."""
    parts = (name.split("/") for name in names)
    for entry in dict.fromkeys("/".join(part[: 2 if part[0] in variants else 1]) for part in parts):
        if entry not in ours and (directory / entry).exists():
            raise bad_input(
                f"{directory / entry} was not generated by imgbuild, and would be overwritten",
                advice="Move it away, or choose another directory with --output.",
            )
        if entry.endswith("Dockerfile"):
            atomic.check_writable(directory / entry)


def _drift(directory: Path, files: Mapping[str, ContextFile], ours: Iterable[str]) -> Drift:
    found = {}
    for name, file in files.items():
        path = directory / name
        if not path.is_file():
            found[name] = "missing"
        elif bool(path.stat().st_mode & 0o100) != file.executable or not _same(path, file.content):
            found[name] = "changed"
    return found | {name: LEFT_OVER for name in _files_in(directory, ours) if name not in files}


def _apply(drift: Drift, directory: Path, files: Mapping[str, ContextFile]) -> None:
    for name in (name for name, state in drift.items() if state == LEFT_OVER):
        (directory / name).unlink()
        for parent in Path(name).parents[:-1]:
            if not any((directory / parent).iterdir()):
                (directory / parent).rmdir()
    write_files({name: files[name] for name, state in drift.items() if state != LEFT_OVER}, directory)


def _same(path: Path, content: bytes | Path) -> bool:
    return path.read_bytes() == content if isinstance(content, bytes) else filecmp.cmp(path, content, shallow=False)


def _files_in(directory: Path, entries: Iterable[str]) -> Iterator[str]:
    for entry in sorted(entries):
        for path in [directory / entry, *sorted((directory / entry).rglob("*"))]:
            if path.is_symlink() or path.is_file():
                yield str(path.relative_to(directory))
