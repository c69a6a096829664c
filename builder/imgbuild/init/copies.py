"""Files from a build context, as `copy` steps."""

import os
import posixpath
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Context:
    directory: Path
    recipe_directory: Path

    def written(self, source: str) -> str:
        """A source as the recipe names it. To a builder, "/" and ".." stay inside the context."""
        inside = posixpath.normpath(f"/{source}").lstrip("/")
        return posixpath.normpath(posixpath.join(os.path.relpath(self.directory, self.recipe_directory), inside))

    def matches(self, written: str) -> list[Path]:
        """Relative to the recipe."""
        if os.path.lexists(self.recipe_directory / written) or not set(written) & set("*?["):
            return [Path(written)]
        return [
            Path(os.path.relpath(path, self.recipe_directory)) for path in sorted(self.recipe_directory.glob(written))
        ]

    def steps(self, written: str, actual: str, target: dict[str, str]) -> Iterator[dict[str, Any] | str]:
        """Steps, and remarks as text. `actual` is `written` with its vars filled in."""
        found = self.matches(actual)
        paths = [self.recipe_directory / path for path in found]
        plain_files = all(path.is_file() and _usual_mode(path) for path in paths)
        keeps_pattern = (
            plain_files and target["to"].endswith(("/", ".")) and not set(str(Path(actual).parent)) & set("*?[")
        )
        if not found:
            yield f"{actual} matches nothing in the context, so it is left out"
        elif found == [Path(actual)] or keeps_pattern:
            yield from self._step(written, paths[0], target)
        else:
            # A recipe's pattern would keep the names of the directories that it matches.
            yield from (
                step for name, path in zip(found, paths, strict=True) for step in self._step(str(name), path, target)
            )

    def _step(self, written: str, path: Path, target: dict[str, str]) -> Iterator[dict[str, Any] | str]:
        if not path.exists():
            yield f"there is no {os.path.relpath(path)}; --context names the directory that the file is built in"
        elif "mode" not in target and path.is_file() and not _usual_mode(path):
            target = target | {"mode": f"{stat.S_IMODE(path.stat().st_mode):04o}"}
        elif "mode" not in target and (odd := next((p for p in path.rglob("*") if not _usual_mode(p)), None)):
            yield f"a copied directory's files get mode 0644 or 0755, and {os.path.relpath(odd)} has another"
        if (path / ".git").exists():
            yield "a directory is copied without .git"
        yield {"copy": {"from": written, **target}}


def _usual_mode(path: Path) -> bool:
    return path.is_symlink() or ".git" in path.parts or stat.S_IMODE(path.stat().st_mode) in (0o644, 0o755)
