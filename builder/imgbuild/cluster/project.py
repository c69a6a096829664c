"""The project that `submit` sends: which files it has, and a copy of them as they are now."""

import hashlib
import os
import stat
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from imgbuild.cluster.transfer import Parcel
from imgbuild.errors import Error, bad_input, shown
from imgbuild.launch import Launch
from imgbuild.launch.given import absolute, inside
from imgbuild.launch.image import file_name
from imgbuild.recipe.choose import own_recipes
from imgbuild.recipe.files import git_rules, is_environment, is_from_a_job, is_git, our_own_files, walk
from imgbuild.recipe.lock import project_directory

MAX_BYTES = 200_000_000
MAX_FILES = 10_000
MAX_COUNTED = 3 * MAX_FILES  # Enough to tell where the bulk is.
CHUNK = 1 << 20
WITHOUT_PROJECT = "With --workdir DIR, no project is sent."


@dataclass(frozen=True)
class Project:
    root: Path
    sizes: Mapping[Path, int]  # Of each file, link and empty directory, by its relative path.
    left_out: Sequence[Path]

    def has(self, path: Path) -> bool:
        """Whether the job finds this path, and whatever a link on the way there leads to."""
        places = {absolute(path), path.resolve()}
        return all(place.is_relative_to(self.root) and not self._leaves_out(place) for place in places)

    def _leaves_out(self, path: Path) -> bool:
        return any(path.is_relative_to(self.root / other) for other in self.left_out)


def project_root(recipe: Path | None) -> Path | None:
    """Return the directory of the user's own recipe, if there is one."""
    return project_directory(own[0]).resolve() if (own := own_recipes(recipe)) else None


def select(root: Path, named: Iterable[Path]) -> Project:
    """List a project's files. Leave out `named`, the paths that options such as --stage name."""
    apart = {place for path in named for place in (absolute(path).parent.resolve() / path.name, path.resolve())}
    try:
        rules = [
            lambda path, _: path in apart,
            our_own_files(""),
            is_git,
            is_from_a_job,
            is_environment,
            *git_rules(root, root),
        ]
    except Error as error:
        if error.at:
            raise
        raise bad_input(f"cannot tell what git ignores in {root}: {error.summary}", advice=WITHOUT_PROJECT) from None
    sizes, left_out = dict[Path, int](), list[Path]()

    def is_left_out(path: Path, has_children: bool) -> bool:
        if not any(rule(path, has_children) for rule in rules):
            return False
        left_out.append(path.relative_to(root))
        return True

    try:
        for path in map(Path, walk(root, [is_left_out])):
            if stat.S_IFMT((status := path.lstat()).st_mode) in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
                sizes[path.relative_to(root)] = status.st_size if stat.S_ISREG(status.st_mode) else 0
            if len(sizes) > MAX_COUNTED:
                break
    except OSError as error:
        raise _unreadable(error) from error
    if len(sizes) > MAX_FILES:
        raise _too_large(root, dict.fromkeys(sizes, 1), f"{MAX_FILES:,} files", "{:,} files or more", 1)
    if sum(sizes.values()) > MAX_BYTES:
        raise _too_large(root, sizes, f"{MAX_BYTES // 10**6} MB", "{:,} MB", 10**6)
    return Project(root, sizes, left_out)


def _too_large(root: Path, weights: Mapping[Path, int], limit: str, amount: str, unit: int) -> Error:
    """Name the three heaviest parts, each by the longest path that holds nearly all of it."""
    totals = Counter[Path]()
    for path, weight in weights.items():
        totals.update(dict.fromkeys((path, *path.parents[:-1]), weight))
    lines: list[str] = []
    for top in [path for path, _ in totals.most_common() if len(path.parts) == 1][:3]:
        heavy = (path for path, weight in totals.items() if weight >= 0.9 * totals[top] and path.is_relative_to(top))
        if totals[part := max(heavy, key=lambda path: len(path.parts))] * 20 >= sum(weights.values()) or not lines:
            lines.append(f"  {shown(root / part)}: {amount.format(totals[part] // unit)}")
    advice = "Add what the job does not need to .gitignore. Send data with --stage PATH, or mount the cluster's copy\n"
    advice += f"with --bind DIR:PATH. {WITHOUT_PROJECT}"
    error = bad_input(f"the project in {root} has over {limit}, which is the most that submit sends", advice=advice)
    error.details = "\n".join(lines)
    return error


def _unreadable(error: OSError) -> Error:
    summary = f"cannot read {shown(Path(os.fsdecode(error.filename)))}, which is in the project: {error.strerror}"
    return bad_input(summary, advice="If the job does not need it, add it to .gitignore.")


def in_own_directory(launch: Launch, project: Project | None) -> Launch:
    """Make a job start in its own directory, at the place that the current directory has in the project."""
    root = project.root if project else Path.cwd()
    subdirectory = str(Path.cwd().relative_to(root)) if root in Path.cwd().parents else ""
    stage_inside = inside(launch.stage, root) if launch.stage else ""
    return replace(launch, workdir=None, subdirectory=subdirectory, stage_inside=stage_inside)


def parcel(project: Project, copy: Path | None) -> Parcel:
    """Read the files, into `copy` if that is given. Later edits then change nothing, however long the build takes."""
    digest = hashlib.sha256()
    if copy:
        copy.mkdir(0o700)
    for name in project.sizes:
        source, target = project.root / name, copy and copy / name
        if target:
            target.parent.mkdir(parents=True, exist_ok=True)
        try:
            version = _read_entry(source, target, project.root)
        except PermissionError as error:
            raise _unreadable(error) from error
        except FileNotFoundError:
            continue  # Such as an editor's temporary file.
        digest.update(ascii((str(name), version)).encode())
    return Parcel(copy or project.root, f"projects/{file_name(project.root.name)}-{digest.hexdigest()}", "the project")


def _read_entry(source: Path, target: Path | None, root: Path) -> str:
    """Copy one entry if there is a `target`, and return a text that changes whenever it does."""
    status = source.lstat()
    if stat.S_ISLNK(status.st_mode):
        text = source.readlink()
        if text.is_absolute() and text.is_relative_to(root):  # The job's copy is somewhere else.
            text = Path(os.path.relpath(text, source.parent))
        if target:
            target.symlink_to(text)
        return f"link {text}"
    if stat.S_ISDIR(status.st_mode):
        if target:
            target.mkdir()
        return "directory"
    digest = hashlib.sha256()
    with source.open("rb") as file, (target or Path(os.devnull)).open("wb") as out:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
            out.write(chunk)
    if target:
        target.chmod(status.st_mode & 0o777)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    return f"{status.st_mode & 0o777:o} {digest.hexdigest()}"
