"""`size`'s tables."""

from collections import Counter
from collections.abc import Iterator, Sequence

from imgbuild.cli.display import size, table
from imgbuild.size.difference import Difference
from imgbuild.size.report import Report

MAX_TEXT = 90


def report_lines(source: str, report: Report, top: int) -> Iterator[str]:
    yield f"{source}: {size(report.size)} in {report.files:,} files, {size(report.compressed)} compressed"
    largest = sorted(range(len(report.steps)), key=lambda number: -report.steps[number].size)[:top]
    steps = [report.steps[number] for number in sorted(largest)]
    rows = [[size(step.size), size(step.compressed), _short(step.step) or "(not recorded)"] for step in steps]
    yield from _section(["size", "compressed", "step"], rows, len(report.steps))
    if not steps:
        yield from ("", "A .sqsh or SIF has no layers. For the steps, name the image that it came from.")
    rows = [
        [size(found.size), f"{found.name} ({found.manager})", _short(" > ".join(found.pulled_in_by))]
        for found in report.packages[:top]
    ]
    yield from _section(["size", "package", "pulled in by"], rows, len(report.packages))
    yield from [f"  {size(report.unpackaged)} belong to no package"] if rows else []
    paths = [found.path for found in report.directories[:top]]
    rows = [
        [size(found.size), found.path + (", the rest" if any(_is_below(path, found.path) for path in paths) else "")]
        for found in report.directories[:top]
    ]
    yield from _section(["size", "directory or file"], rows, len(report.directories))
    rows = [[size(found.size), found.path, _short(found.step)] for found in report.deleted[:top]]
    yield from _section(["size", "deleted or replaced later", "written by"], rows, len(report.deleted))
    if rows:
        total = size(sum(found.size for found in report.deleted))
        yield f"  The layers still hold these {total}. A .sqsh or SIF does not."


def difference_lines(source: str, other: str, changes: Difference, top: int) -> Iterator[str]:
    yield f"{source}: {size(changes.size)}, against {size(changes.other_size)} in {other}"
    rows = [
        [_signed(found.growth), f"{found.name} ({found.manager})", found.version or "-", found.other_version or "-"]
        for found in changes.packages[:top]
    ]
    yield from _section(["size", "package", "here", "there"], rows, len(changes.packages))
    rows = [[_signed(found.growth), found.change, found.path] for found in changes.files[:top]]
    yield from _section(["size", "here", "file"], rows, len(changes.files))
    counts = Counter(found.change.replace("mode", "with another mode") for found in changes.files)
    yield ""
    yield (
        f"Files: {', '.join(f'{count:,} {how}' for how, count in sorted(counts.items()))}."
        if counts
        else "No file differs."
    )


def _section(head: list[str], rows: Sequence[list[str]], count: int) -> Iterator[str]:
    if rows:
        yield ""
        yield from (f"  {line}" for line in table([[f"{row[0]:>9}", *row[1:]] for row in (head, *rows)]))
        yield from [f"  and {count - len(rows):,} smaller ones"] if count > len(rows) else []


def _is_below(path: str, directory: str) -> bool:
    return path != directory and path.startswith(directory.rstrip("/") + "/")


def _signed(growth: int) -> str:
    return f"{'-' if growth < 0 else '+'}{size(abs(growth))}"


def _short(text: str) -> str:
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT - 3]}..."
