"""The ways to keep files out of a `copy` step: .dockerignore and `ignore`, git's rules, and `exclude`."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from imgbuild.errors import Error, Place, bad_input, shown
from imgbuild.plan.patterns import IgnoreLines
from imgbuild.recipe.document import Text, read_text
from imgbuild.system import process

# Says whether a path is left out. For a directory, that is with everything in it.
Rule = Callable[[Path, bool], bool]


def docker_rules(*directories: Path) -> list[Rule]:
    files = (directory / ".dockerignore" for directory in dict.fromkeys(directories))
    return [ignore_rule(file.parent, _lines_of(file)) for file in files if file.is_file()]


def _lines_of(file: Path) -> Iterator[Text]:
    lines = enumerate(read_text(file).split("\n"), 1)
    return (Text(line, Place(shown(file), number)) for number, line in lines if line.strip() and line[0] != "#")


def parse_ignore(lines: Iterable[Text]) -> IgnoreLines:
    parsed = IgnoreLines()
    for line in lines:
        try:
            parsed.add(line)
        except ValueError as error:
            raise bad_input(str(error), line.at) from None
    return parsed


def ignore_rule(directory: Path, lines: Iterable[Text]) -> Rule:
    """The lines mean what they would in a .dockerignore in `directory`."""
    parsed, top = parse_ignore(lines), str(directory).rstrip("/") + "/"
    return lambda path, has_children: (
        str(path).startswith(top) and parsed.ignores(str(path).removeprefix(top), has_children)
    )


def exclude_rule(directory: Path, patterns: Sequence[str], at: Place) -> Rule:
    """The patterns mean what they would in a .gitignore in `directory`."""
    from pathspec import GitIgnoreSpec

    try:
        spec = GitIgnoreSpec.from_lines(
            pattern.removeprefix(".") if pattern.startswith("./") else pattern for pattern in patterns
        )
    except ValueError as error:
        raise bad_input(f'"exclude" cannot be read: {error}', at) from None
    top = str(directory).rstrip("/") + "/"

    def rule(path: Path, has_children: bool) -> bool:
        name = str(path).removeprefix(top)
        if has_children:
            return spec.match_file(f"{name}/")
        as_file, as_directory = spec.match_file(name), spec.match_file(f"{name}/")
        return as_directory if as_file != as_directory and _is_directory(path) else as_file

    return rule


class GitIgnore:
    """What git ignores below `directory`. It must be asked about a directory before what that holds."""

    def __init__(self, directory: Path, context: Path) -> None:
        if not shutil.which("git"):
            raise Error("git is not installed")
        self._ignored: set[str] = set()
        for parent in (directory, *(parent for parent in directory.parents if parent.is_relative_to(context))):
            _check_encoding(parent)
        holder = next((parent for parent in (directory, *directory.parents) if (parent / ".git").exists()), None)
        # A repository that ignores the whole context, as one for a home's dotfiles does, is not the context's.
        if holder and (holder.is_relative_to(context) or _git(context, "check-ignore", "--quiet", ".").status):
            self._ask(directory)
            return
        with tempfile.TemporaryDirectory() as empty:  # Such as an unpacked archive, which still has its .gitignore.
            for name in ("objects", "refs"):
                Path(empty, name).mkdir()
            Path(empty, "HEAD").write_text("ref: refs/heads/main\n")
            self._ask(directory, f"--git-dir={empty}", f"--work-tree={context}")

    def _ask(self, directory: Path, *options: str) -> None:
        listing = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
        found = _git(directory, *options, *listing)
        if found.status:
            raise Error(f"git says: {found.output.strip().splitlines()[0] if found.output.strip() else found.status}")
        self._ignored |= {str(directory / os.fsdecode(name)) for name in found.stdout.split(b"\0") if name}

    def __call__(self, path: Path, has_children: bool) -> bool:
        if has_children:
            _check_encoding(path)  # Even if it is ignored: git reads "*.log" in UTF-16 as "*".
            if str(path) not in self._ignored and os.access(path / ".git", os.F_OK):
                self._ask(path)  # A submodule, or a clone of its own.
        return str(path) in self._ignored


def _check_encoding(directory: Path) -> None:
    """git cannot read UTF-16, which PowerShell writes, also when it adds a line with >>."""
    with contextlib.suppress(OSError):
        if (end := (text := (file := directory / ".gitignore").read_bytes()).find(b"\0")) >= 0:
            at = Place(shown(file), text.count(b"\n", 0, end) + 1)
            raise bad_input(
                "this is not UTF-8 text, so git does not ignore what it lists", at, "Save the file as UTF-8."
            )


def _git(directory: Path, *words: str) -> process.Result:
    return process.run(["git", "-C", str(directory), "-c", "core.fsmonitor=", *words])


def _is_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
