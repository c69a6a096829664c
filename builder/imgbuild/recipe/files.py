"""Which files a `copy` step takes from beside its recipe or block."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from imgbuild.errors import Error, Place, bad_input, shown, suggest
from imgbuild.plan.generated import generated_text, is_shared_context
from imgbuild.recipe.ignored import GitIgnore, Rule, docker_rules, exclude_rule
from imgbuild.recipe.values import one_line
from imgbuild.system import places

OUTPUT_ENDINGS = (".sqsh", ".sif", ".cdx.json", ".spdx.json")
JOB_FILE = re.compile(r"slurm-[\d_]+\.out|job-[\d.]+\.(out|err|log)|job-(?P<results>[\d_.]+)")


@dataclass(frozen=True)
class SourceDirectory:
    """The directory that `copy` sources are relative to, and the build context that they must stay in."""

    path: Path
    context: Path
    recipe_name: str
    is_blocks: bool = False
    skips_products: bool = False  # Leave out environments and build directories, which are the host's.

    def locate(self, text: str | Path, at: Place) -> Path:
        """Return a path's real place, which must be in the context."""
        if not (source := Path(os.path.realpath(self.path / text))).is_relative_to(self.context):
            advice = "Move it there, or widen the context with --context DIR."
            raise bad_input(f'"{text}" is outside the build context {self.context}', at, advice)
        return source

    def select(
        self, text: str, at: Place, *, exclude: Sequence[str] = (), gitignore: bool = False
    ) -> tuple[Path, tuple[str, ...] | None]:
        """Return (file, None) or (directory, members). A glob gives its parent, with the matches as members."""
        is_pattern = not (self.path / text).exists() and any(mark in Path(text).name for mark in "*?[")
        source = self.locate(Path(text).parent if is_pattern else text, at)
        pattern = Path(text).name if is_pattern else "*"
        try:
            if not source.exists() or (pattern != "*" and not any(source.glob(pattern))):
                nearby = [path.name for path in source.parent.glob("*")]
                summary = f'there is no "{text}" in {shown(self.path)}'
                raise bad_input(summary, at, suggest(source.name, nearby, "That directory has"))
            if not source.is_dir():
                return _readable(source, at), None
            rules = self._rules(source, at, exclude=exclude, gitignore=gitignore)
            found = _walk(sorted(source.glob(pattern)), rules, at)
            return source, tuple(one_line(str(path.relative_to(source)), at, "a file name") for path in found)
        except OSError as error:
            raise bad_input(f"cannot read {error.filename}: {error.strerror}", at) from error

    def _rules(self, source: Path, at: Place, *, exclude: Sequence[str], gitignore: bool) -> list[Rule]:
        # A block brings its own files, whatever the project's .dockerignore says.
        own = self.is_blocks and source.is_relative_to(self.path)
        rules = [self._our_own_files(), *docker_rules(self.path, *([] if own else [self.context]))]
        rules += [exclude_rule(source, exclude, at)] if exclude else []
        rules += [is_product] if self.skips_products else []
        rules += [self._is_from_a_job] if self.skips_products or gitignore else []
        if gitignore and not any((parent / ".gitignore").exists() for parent in (source, *source.parents)):
            gitignore = bool(shutil.which("git"))
        try:
            return [*rules, GitIgnore(source, self.context)] if gitignore else rules
        except Error as error:
            raise bad_input(f"`gitignore: true` needs git, but {error.summary}", at, "`exclude` does not.") from None

    def _is_from_a_job(self, path: Path, _has_children: bool) -> bool:
        """Whether this is a log or the results of a job that was submitted here. Each would cause a rebuild."""
        if path.parent != self.context or not (found := JOB_FILE.fullmatch(path.name)):
            return False
        number = found["results"]
        return not number or any((self.context / log).exists() for log in (f"slurm-{number}.out", f"job-{number}.out"))

    def _our_own_files(self) -> Rule:
        """Without this rule, `copy: {from: .}` would put each build's results into the next."""
        caches = []
        with contextlib.suppress(Error):
            caches.append(places.cache_root().resolve())

        def rule(path: Path, has_children: bool) -> bool:
            name = path.name
            if name in (".git", "imgbuild.lock", "imgbuild.schema.json") or path in caches:
                return True
            if name.startswith(f"{self.recipe_name}-") and name.endswith(OUTPUT_ENDINGS):
                return True
            if name.startswith(".imgbuild-") and name.endswith((".partial", ".download")):
                return True
            return has_children and (
                name.startswith(places.SCRATCH_PREFIX) or is_shared_context(path) or bool(generated_text(path))
            )

        return rule


def is_product(path: Path, has_children: bool) -> bool:
    """Whether a tool has made this directory for the host: a virtual or conda environment, or a build tree."""
    if not has_children:
        return False
    by_name = path.name == "__pycache__" or path.name.endswith(".egg-info")
    return by_name or any((path / sign).exists() for sign in ("pyvenv.cfg", "conda-meta", "CMakeCache.txt"))


def _walk(paths: list[Path], rules: Sequence[Rule], at: Place) -> Iterator[Path]:
    for path in paths:
        is_directory = path.is_dir() and not path.is_symlink()
        if any(rule(path, is_directory) for rule in rules):
            continue
        if is_directory and (children := sorted(path.iterdir())):
            yield from _walk(children, rules, at)
        elif not (is_directory and any(rule(path, False) for rule in rules)):
            yield path if path.is_symlink() or is_directory else _readable(path, at)


def _readable(path: Path, at: Place) -> Path:
    if not path.is_file():
        raise bad_input(f"cannot copy {shown(path)}: it is not a file, directory or link", at)
    if not os.access(path, os.R_OK):
        raise bad_input(f"cannot copy {shown(path)}: you may not read it", at)
    return path
