"""Files from a build context, as `copy` steps."""

import os
import posixpath
import stat
from dataclasses import dataclass
from pathlib import Path

from imgbuild.init.draft import Translation


@dataclass(frozen=True)
class Context:
    directory: Path
    recipe_directory: Path

    def from_recipe(self, source: str) -> str:
        """Make a source relative to the recipe. As in `docker build`, "/" and ".." stay inside the context."""
        inside = posixpath.normpath(f"/{source}").lstrip("/")
        return posixpath.normpath(posixpath.join(os.path.relpath(self.directory, self.recipe_directory), inside))

    def matches(self, pattern: str) -> list[Path]:
        """Expand a glob. It and its matches are relative to the recipe."""
        root = self.recipe_directory
        if os.path.lexists(root / pattern) or not _is_glob(pattern):
            return [Path(pattern)]
        return [Path(os.path.relpath(path, root)) for path in sorted(root.glob(pattern))]

    def steps(self, written: str, actual: str, target: dict[str, str]) -> Translation:
        """Copy `written`, which is `actual` once its vars are filled in. `target` has the step's other keys."""
        found = self.matches(actual)
        paths = [self.recipe_directory / path for path in found]
        plain_files = all(path.is_file() and _usual_mode(path) for path in paths)
        keeps_pattern = plain_files and target["to"].endswith(("/", ".")) and not _is_glob(str(Path(actual).parent))
        if not found:
            yield f"{actual} matches nothing in the context, so it is left out"
        elif found == [Path(actual)] or keeps_pattern:
            yield from self._step(written, paths[0], target)
        else:
            # A recipe's pattern would keep the names of the directories that it matches.
            for name, path in zip(found, paths, strict=True):
                yield from self._step(str(name), path, target)

    def _step(self, written: str, path: Path, target: dict[str, str]) -> Translation:
        if not path.exists():
            yield f"there is no {os.path.relpath(path)}; --context names the directory that the file is built in"
        elif "mode" not in target and path.is_file() and not _usual_mode(path):
            target = target | {"mode": f"{stat.S_IMODE(path.stat().st_mode):04o}"}
        elif "mode" not in target and (odd := next((p for p in path.rglob("*") if not _usual_mode(p)), None)):
            yield f"a copied directory's files get mode 0644 or 0755, and {os.path.relpath(odd)} has another"
        if (path / ".git").exists():
            yield "a directory is copied without .git"
        yield {"copy": {"from": written, **target}}


def _is_glob(text: str) -> bool:
    return any(mark in text for mark in "*?[")


def _usual_mode(path: Path) -> bool:
    return path.is_symlink() or ".git" in path.parts or stat.S_IMODE(path.stat().st_mode) in (0o644, 0o755)
