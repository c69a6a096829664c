"""Which files a `copy` step takes from beside its recipe or block."""

import contextlib
import fnmatch
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from imgbuild.errors import Error, Place, bad_input, shown, suggest
from imgbuild.oci.files import resolve
from imgbuild.plan.generated import generated_text, is_shared_context
from imgbuild.recipe.document import Text
from imgbuild.recipe.ignored import GitIgnore, Rule, docker_rules, exclude_rule, ignore_rule
from imgbuild.recipe.values import one_line
from imgbuild.system import places

MAX_DEPTH = 200
OUTPUT_ENDINGS = (".sqsh", ".sif", ".cdx.json", ".spdx.json")
JOB_FILE = re.compile(r"slurm-[\d_]+\.out|job-[\d.]+\.(out|err|log)|job-(?P<results>[\d_.]+)")
JOB_MARK = ".imgbuild-job"  # job.sh puts this into each directory that it makes.
STORE_SIGNS = ("needs", "incoming", "images", "data")  # login.sh makes these in a remote directory.
STORE_DIRECTORIES = (*STORE_SIGNS, "variables", "projects", "records", "cache")

_Found = TypeVar("_Found", Path, os.DirEntry[str])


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
        self,
        text: str,
        at: Place,
        *,
        exclude: Sequence[str] = (),
        ignore: Sequence[Text] = (),
        gitignore: bool = False,
        preserve: bool = False,
    ) -> tuple[Path, tuple[str, ...] | None]:
        """Return (file, None) or (directory, members). A glob gives its parent, with the matches as members.

        With `preserve`, every directory is a member, .git is one too, and a link's "/" is the context.
        """
        is_pattern = not os.path.lexists(self.path / text) and any(mark in Path(text).name for mark in "*?[")
        named = Path(text).parent if is_pattern else Path(text)
        source = self.locate(followed_within(self.context, self.path / named) if preserve else named, at)
        pattern = Path(text).name if is_pattern else "*"
        try:
            if not source.exists() or (pattern != "*" and not any(source.glob(pattern))):
                nearby = [path.name for path in source.parent.glob("*")]
                summary = f'there is no "{text}" in {shown(self.path)}'
                raise bad_input(summary, at, suggest(source.name, nearby, "That directory has"))
            if not source.is_dir():
                _name(source.name, at)
                return _readable(source, at), None
            rules = self._rules(source, at, exclude=exclude, gitignore=gitignore) + ([] if preserve else [is_git])
            rules += [ignore_rule(source, ignore)] if ignore else []
            start = len(str(source).rstrip("/")) + 1
            entries = walk(source, rules, pattern=pattern, every_directory=preserve)
            found = (_readable(one, at) if not (one.is_symlink() or one.is_dir()) else one for one in entries)
            return source, tuple(_name(entry.path[start:], at) for entry in found)
        except OSError as error:
            raise bad_input(f"cannot read {error.filename}: {error.strerror}", at) from error

    def _rules(self, source: Path, at: Place, *, exclude: Sequence[str], gitignore: bool) -> list[Rule]:
        # A block brings its own files, whatever the project's .dockerignore says.
        own = self.is_blocks and source.is_relative_to(self.path)
        rules = [our_own_files(f"{self.recipe_name}-"), *docker_rules(self.path, *([] if own else [self.context]))]
        rules += [exclude_rule(source, exclude, at)] if exclude else []
        rules += [is_product] if self.skips_products else []
        rules += [self._is_from_a_job] if self.skips_products or gitignore else []
        try:
            return [*rules, *git_rules(source, self.context)] if gitignore else rules
        except Error as error:
            if error.at:
                raise
            raise bad_input(f"`gitignore: true` needs git, but {error.summary}", at, "`exclude` does not.") from None

    def _is_from_a_job(self, path: Path, has_children: bool) -> bool:
        return is_from_a_job(path, has_children) and path.parent == self.context


def followed_within(root: Path, path: Path) -> Path:
    """Follow links as if `root` were "/". A path outside it stays as it is."""

    def link_at(inside: str) -> str | None:
        return str(link.readlink()) if (link := Path(f"{root}{inside}")).is_symlink() else None

    path = Path(os.path.normpath(path))
    inside = resolve(str(path.relative_to(root)), link_at) if path.is_relative_to(root) else None
    return Path(f"{root}{inside}") if inside else path


def is_git(path: Path, _has_children: bool) -> bool:
    return path.name == ".git"


def is_from_a_job(path: Path, _has_children: bool) -> bool:
    """Whether this is the log of a job that was submitted here, or results that have such a log beside them."""
    if not (found := JOB_FILE.fullmatch(path.name)):
        return False
    number = found["results"]
    return not number or any(path.with_name(log).exists() for log in (f"slurm-{number}.out", f"job-{number}.out"))


def our_own_files(outputs: str) -> Rule:
    """Without this rule, `copy: {from: .}` would put each build's results into the next.

    `outputs` is how the names of the image's files start.
    """
    caches = []
    with contextlib.suppress(Error):
        caches.append(places.cache_root().resolve())

    def rule(path: Path, has_children: bool) -> bool:
        name = path.name
        if name in ("imgbuild.lock", "imgbuild.schema.json") or name.startswith(".imgbuild-"):
            return True
        if name.startswith(outputs) and name.endswith(OUTPUT_ENDINGS):
            return True
        if not has_children:
            return False
        if path in caches or _has(path, JOB_MARK) or name.startswith(places.SCRATCH_PREFIX):
            return True
        if _is_remote_directory(path) or (name in STORE_DIRECTORIES and _is_remote_directory(path.parent)):
            return True
        return is_shared_context(path) or bool(generated_text(path))

    return rule


def _has(directory: Path, name: str) -> bool:
    """A directory that we may not enter has nothing. A later rule may leave it out."""
    return os.access(directory / name, os.F_OK)


def _is_remote_directory(path: Path) -> bool:
    return all(_has(path, name) for name in STORE_SIGNS)


def is_environment(path: Path, has_children: bool) -> bool:
    """Whether this is a virtual or conda environment, or Python's bytecode. They are the host's."""
    return has_children and (
        path.name == "__pycache__" or any(_has(path, sign) for sign in ("pyvenv.cfg", "conda-meta"))
    )


def is_product(path: Path, has_children: bool) -> bool:
    """Whether a tool has made this directory for the host: an environment, or a build tree."""
    is_build = has_children and (path.name.endswith(".egg-info") or _has(path, "CMakeCache.txt"))
    return is_build or is_environment(path, has_children)


def git_rules(directory: Path, context: Path) -> list[Rule]:
    """Raises Error if there is something to ignore, and git cannot say what."""
    has_rules = any((parent / ".gitignore").exists() for parent in (directory, *directory.parents))
    return [GitIgnore(directory, context)] if has_rules or shutil.which("git") else []


def walk(
    directory: Path, rules: Sequence[Rule], *, pattern: str = "*", every_directory: bool = False
) -> Iterator[os.DirEntry[str]]:
    """Yield the files, the links and the empty directories that no rule leaves out."""
    entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    for entry in entries if pattern == "*" else (one for one in entries if fnmatch.fnmatchcase(one.name, pattern)):
        path, is_directory = directory / entry.name, entry.is_dir(follow_symlinks=False)
        if _leaves_out(rules, path, is_directory):
            continue
        if not is_directory:
            yield entry
            continue
        if len(path.parts) >= MAX_DEPTH:
            raise bad_input(f"cannot copy {shown(Path(*path.parts[:8]))}/...: it is over {MAX_DEPTH} directories deep")
        below = walk(path, rules, every_directory=every_directory)
        first = next(below, None)
        if first:
            if every_directory:
                yield entry
            yield first
            yield from below
        # Ask again: a rule may have let the directory pass only for the sake of what it holds.
        elif (every_directory or not any(path.iterdir())) and not _leaves_out(rules, path, False):
            yield entry


def _leaves_out(rules: Sequence[Rule], path: Path, has_children: bool) -> bool:
    for rule in rules:  # noqa: SIM110  For each file, `any` would take twice as long.
        if rule(path, has_children):
            return True
    return False


def _name(text: str, at: Place) -> str:
    if "/.wh." in f"/{text}":
        raise bad_input(f'cannot copy "{text}": in an image, a name that starts with .wh. marks a deletion', at)
    return one_line(text, at, "a file name")


def _readable(path: _Found, at: Place) -> _Found:
    if not path.is_file():
        raise bad_input(f"cannot copy {shown(Path(path))}: it is not a file, directory or link", at)
    if not os.access(path, os.R_OK):
        raise bad_input(f"cannot copy {shown(Path(path))}: you may not read it", at)
    return path
