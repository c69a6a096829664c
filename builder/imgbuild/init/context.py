"""The build context of a file that is being translated, and which of its files a source means."""

import functools
import glob
import os
import posixpath
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imgbuild.init.draft import Harmless, Translation
from imgbuild.plan.patterns import WILDCARD, compile_pattern
from imgbuild.recipe.files import followed_within, walk
from imgbuild.recipe.ignored import Rule, docker_rules


@dataclass(frozen=True)
class Context:
    directory: Path
    recipe_directory: Path
    # For `build --file`. A recipe that people keep should not depend on the umask of each checkout.
    preserve: bool = False

    def from_recipe(self, source: str) -> str:
        """Make a source relative to the recipe. As in `docker build`, "/" and ".." stay inside the context."""
        inside = posixpath.normpath(f"/{source}").lstrip("/")
        return posixpath.normpath(posixpath.join(os.path.relpath(self.directory, self.recipe_directory), inside))

    def matches(self, pattern: str) -> list[str]:
        """Expand a glob as a shell or a recipe would. It and its matches are relative to the recipe."""
        root = self.recipe_directory
        if os.path.lexists(root / pattern) or not _is_glob(pattern):
            return [str(Path(pattern))]
        return [os.path.relpath(path, root) for path in sorted(root.glob(pattern))]

    def docker_matches(self, pattern: str) -> list[str]:
        """Expand a glob as COPY would. Raises ValueError for a pattern that Docker rejects."""
        if not _is_glob(pattern):
            return [str(Path(pattern))]
        parts = Path(pattern).parts
        if any("**" in part and part != "**" for part in parts[1:]):
            raise ValueError(f'Docker finds no file for "{pattern}"; write * in place of **')
        fixed = next(number for number, part in enumerate(parts) if WILDCARD.search(part))
        start = os.path.join(".", *parts[:fixed])  # noqa: PTH118
        if not self._is_sent(top := self._real(start)):
            return [start]
        paths = [top]
        for compiled in map(compile_pattern, parts[fixed:]):
            inside = (path.iterdir() for path in paths if path.is_dir() and not path.is_symlink())
            paths = [path for listing in inside for path in sorted(listing) if compiled.fullmatch(path.name)]
        return [os.path.normpath(Path(start, path.relative_to(top))) for path in paths if self._is_sent(path)]

    def steps(self, written: str, actual: str, found: list[str], target: dict[str, Any]) -> Translation:
        """Copy `written`, which is `actual` once its vars are filled in, and has matched `found`."""
        if not found:
            yield Harmless(f"{actual} matches nothing in the context, so it is left out")
        elif found == [str(Path(actual))] or self._means_the_same(actual, found, target["to"]):
            yield from self._step(written, found[0], target)
        else:
            for name in found:
                yield from self._step(name, name, target)

    def file(self, name: str) -> Path | None:
        return path if (path := self._real(name)).is_file() and self._is_sent(path) else None

    def _means_the_same(self, pattern: str, found: list[str], to: str) -> bool:
        """Whether a recipe can use Docker's pattern as it is.

        A recipe's pattern has other rules, keeps links, and keeps the names of the directories that it matches.
        """
        paths = [self.recipe_directory / name for name in found]
        are_plain = all(p.is_file() and not p.is_symlink() and (self.preserve or _usual_mode(p)) for p in paths)
        if not are_plain or not to.endswith(("/", ".")) or _is_glob(str(Path(pattern).parent)) or "**" in pattern:
            return False
        if len({path.stat().st_ino for path in paths}) < len(paths):
            return False
        return found == [name for name in self.matches(pattern) if self._is_sent(self.recipe_directory / name)]

    def _step(self, written: str, name: str, target: dict[str, Any]) -> Translation:
        path, shown = self._real(name), os.path.relpath(self.recipe_directory / name)
        if not path.exists():
            yield f"there is no {shown}; --context names the directory that the file is built in"
        elif not self._is_sent(path) or not self._is_sent(self.recipe_directory / name):
            yield f"there is no {shown} in the context, because .dockerignore lists it"
        elif self.preserve and not target.get("unpack"):
            target = target | {"preserve": True}
        elif path.is_dir():
            sent = list(self._sent(path))
            if "mode" not in target and (odd := next((p for p in sent if not _usual_mode(p)), None)):
                yield f"without `preserve: true`, files get mode 0644 or 0755, and {os.path.relpath(odd)} has another"
            if any(member.name == ".git" for member in sent):
                yield "without `preserve: true`, a directory is copied without .git"
        elif "mode" not in target and not _usual_mode(path) and not target.get("unpack"):
            target = target | {"mode": f"{stat.S_IMODE(path.stat().st_mode):04o}"}
        yield {"copy": {"from": written, **target}}

    def _real(self, name: str) -> Path:
        return followed_within(self.directory, self.recipe_directory / name)

    def _is_sent(self, path: Path) -> bool:
        """Whether Docker would send this path, or something in it, despite .dockerignore."""
        path = Path(os.path.normpath(path))
        return os.path.lexists(path) and any(
            walk(path.parent, self._rules, pattern=glob.escape(path.name), every_directory=True)
        )

    def _sent(self, directory: Path) -> Iterator[Path]:
        return map(Path, walk(directory, self._rules, every_directory=True))

    @property
    def reads_dockerignore(self) -> bool:
        """Whether a build of the recipe finds the context's .dockerignore."""
        return self.recipe_directory.is_relative_to(self.directory)

    @functools.cached_property
    def _rules(self) -> list[Rule]:
        return docker_rules(self.directory) if self.reads_dockerignore else []


def _is_glob(text: str) -> bool:
    return any(mark in text for mark in "*?[")


def _usual_mode(path: Path) -> bool:
    return path.is_symlink() or ".git" in path.parts or stat.S_IMODE(path.stat().st_mode) in (0o644, 0o755)
