"""Which files a `copy` step takes from beside its recipe or block."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from imgbuild.errors import Place, bad_input, shown, suggest
from imgbuild.plan.generated import generated_text, is_shared_context
from imgbuild.recipe.values import one_line


@dataclass(frozen=True)
class SourceDirectory:
    """The directory that `copy` sources are relative to, and the build context that they must stay in."""

    path: Path
    context: Path
    recipe_name: str

    def select(self, text: str, at: Place) -> tuple[Path, tuple[str, ...] | None]:
        """Return (file, None) or (directory, members). A glob gives its parent, with the matches as members."""
        source, pattern = self.path / text, "*"
        if not source.exists() and any(mark in source.name for mark in "*?["):
            source, pattern = source.parent, source.name
        source = Path(os.path.realpath(source))
        if not source.is_relative_to(self.context):
            advice = "Move it there, or widen the context with --context DIR."
            raise bad_input(f'"{text}" is outside the build context {self.context}', at, advice)
        try:
            if not source.exists() or (pattern != "*" and not any(source.glob(pattern))):
                nearby = [path.name for path in source.parent.glob("*")]
                summary = f'there is no "{text}" in {shown(self.path)}'
                raise bad_input(summary, at, suggest(source.name, nearby, "That directory has"))
            if not source.is_dir():
                return _readable(source, at), None
            found = self._walk(sorted(source.glob(pattern)), not_ignored(self.path), at)
            return source, tuple(one_line(str(path.relative_to(source)), at, "a file name") for path in found)
        except OSError as error:
            raise bad_input(f"cannot read {error.filename}: {error.strerror}", at) from error

    def _walk(self, paths: list[Path], wanted: set[Path] | None, at: Place) -> Iterator[Path]:
        for path in paths:
            if self._is_not_source(path):
                continue
            if path.is_dir() and not path.is_symlink() and (children := sorted(path.iterdir())):
                yield from self._walk(children, wanted, at)
            elif wanted is None or path in wanted or not path.is_relative_to(self.path):
                yield path if path.is_symlink() or path.is_dir() else _readable(path, at)

    def _is_not_source(self, path: Path) -> bool:
        # Otherwise `copy: {from: .}` would put each build's results into the next.
        output = path.name.startswith(f"{self.recipe_name}-") and path.suffix in (".sqsh", ".sif")
        generated = path.is_dir() and (is_shared_context(path) or bool(generated_text(path)))
        return output or generated or path.name in (".git", "imgbuild.lock", "imgbuild.schema.json")


def not_ignored(directory: Path) -> set[Path] | None:
    """The paths that .dockerignore lets through, or None if there is no such file."""
    rules = directory / ".dockerignore"
    if not rules.is_file():
        return None
    from docker.utils.build import PatternMatcher

    lines = (line.strip() for line in rules.read_text("utf-8-sig", "replace").splitlines())
    matcher = PatternMatcher([line for line in lines if line and not line.startswith("#")])
    return {directory / name for name in matcher.walk(str(directory))}


def _readable(path: Path, at: Place) -> Path:
    if not path.is_file():
        raise bad_input(f"cannot copy {shown(path)}: it is not a file, directory or link", at)
    if not os.access(path, os.R_OK):
        raise bad_input(f"cannot copy {shown(path)}: you may not read it", at)
    return path
