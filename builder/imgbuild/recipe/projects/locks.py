"""A project's own lock. Its tool reads the packages in the build; here we find the file, and what else that needs."""

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from imgbuild.errors import Error, Place, bad_input, shown
from imgbuild.recipe.document import read_text
from imgbuild.recipe.projects.toml import Toml
from imgbuild.recipe.projects.versions import parse_range, poetry_range

MAX_LOCK_BYTES = 32 << 20
PYLOCK = re.compile(r"pylock(\.[^.]+)?\.toml")
KINDS = {"uv.lock": "uv", "pylock.toml": "pylock", "poetry.lock": "poetry", "pixi.lock": "pixi"}
NOT_FOLLOWED = {
    "pdm.lock": "`pdm export --format pylock --output pylock.toml` writes a lock that is.",
    "Pipfile.lock": "`pipenv requirements --hash` writes a file for `requirements`.",
    "Pipfile": "`pipenv lock` and `pipenv requirements --hash` write a file for `requirements`.",
    "conda-lock.yml": "`conda-lock render --kind explicit` writes one for the conda block's `file`.",
}


@dataclass
class Lock:
    kind: str
    file: Path  # Poetry's and pixi's may not exist yet. Then the tool makes it in the build.
    text: str = ""
    python: SpecifierSet = field(default_factory=SpecifierSet)
    members: dict[Path, bool] = field(default_factory=dict)  # Directories of code, each with whether it is editable.
    archives: list[Path] = field(default_factory=list)  # Local wheels and indexes.
    extras: list[str] = field(default_factory=list)  # Those that a pylock.toml can select.
    groups: list[str] = field(default_factory=list)


def workspace_root(directory: Path) -> Path:
    """Return the root of the uv workspace that a project belongs to, or else its own directory."""
    for root in (directory, *directory.parents):
        if root != directory and (root / "pyproject.toml").is_file():
            is_member = directory in workspace_members(Toml(root / "pyproject.toml"))
            return root if is_member else directory
    return directory


def workspace_members(toml: Toml) -> list[Path]:
    root, found = toml.path.parent, list[Path]()
    for pattern in map(str, toml.get("tool/uv/workspace/members", [])):
        try:
            found += (Path(os.path.normpath(path.parent)) for path in sorted(root.glob(f"./{pattern}/pyproject.toml")))
        except (ValueError, NotImplementedError) as error:
            raise bad_input(f'"{pattern}" is no pattern for members: {error}', toml.place(pattern)) from None
    left_out = [os.path.normpath(str(pattern)) for pattern in toml.get("tool/uv/workspace/exclude", [])]
    return [path for path in found if not any(fnmatch.fnmatch(os.path.relpath(path, root), one) for one in left_out)]


def pixi_manifest(directory: Path) -> tuple[Toml, dict[str, Any]] | None:
    """Return pixi's manifest, and its table."""
    _refuse_empty(directory / "pixi.toml")
    if (own := Toml(directory / "pixi.toml")).text:
        return own, own.data
    table = (pyproject := Toml(directory / "pyproject.toml")).get("tool/pixi", {})
    return (pyproject, table) if table else None


def _refuse_empty(file: Path) -> None:
    """An empty file would count as missing, and so pin nothing."""
    if file.is_file() and not file.stat().st_size:
        raise bad_input(f"{shown(file)} is empty", advice="Write it again, or remove it.")


def kind_of(file: Path, at: Place) -> str:
    if kind := "pylock" if PYLOCK.fullmatch(file.name) else KINDS.get(file.name):
        return kind
    raise bad_input(f'"{file.name}" is no lock that can be followed', at, f"Those are {', '.join(KINDS)}.")


def refuse_unfollowed(directory: Path, at: Place) -> None:
    """Fail if a project that is installed from its metadata alone has a lock or pixi dependencies to lose."""
    ignoring = "To install only what its metadata asks for, set `lock: none`."
    if (pixi := pixi_manifest(directory)) and any("dependencies" in key for key, _ in _every_table(pixi[1])):
        summary = f"{shown(pixi[0].path)} has pixi's dependencies, which this would leave out"
        raise bad_input(summary, at, f"Use the conda block, with `project` and without `packages`. {ignoring}")
    for name, advice in NOT_FOLLOWED.items():
        if (directory / name).is_file():
            raise bad_input(f"{shown(directory / name)} would not be followed", at, f"{advice} {ignoring}")


def read_lock(kind: str, file: Path, project: Toml, name: str) -> Lock:
    _refuse_empty(file)
    if kind == "pixi":
        return _pixi(file)
    toml = Toml(file, MAX_LOCK_BYTES)
    lock = Lock(kind, file, toml.text)
    if kind == "uv":
        _uv(lock, toml, name)
    elif kind == "pylock":
        _pylock(lock, toml)
    else:
        _poetry(lock, toml, project)
    lock.members = {Path(os.path.normpath(file.parent / path)): editable for path, editable in lock.members.items()}
    lock.members.pop(project.path.parent, None)
    lock.archives = [file.parent / path for path in lock.archives]
    return lock


def _uv(lock: Lock, toml: Toml, name: str) -> None:
    lock.python = parse_range(toml.get("requires-python", ""), toml.place("requires-python"))
    packages: dict[str, list[dict[str, Any]]] = {}
    for package in toml.tables("package"):
        packages.setdefault(toml.get("name", "", package), []).append(package)
    if name not in packages and (name or not packages):
        raise bad_input(f"this is not uv's lock file for {name or 'the workspace'}", toml.place("["), "Run `uv lock`.")
    reached = [name] if name else list(packages)
    for package in (one for other in reached for one in packages.get(other, ())):
        lists = [package.get("dependencies")]
        for key in ("optional-dependencies", "dev-dependencies"):
            lists += toml.get(key, {}, package).values()
        needs = (str(need.get("name")) for one in lists for need in toml.tables("list", {"list": one}))
        reached += (need for need in dict.fromkeys(needs) if need not in reached)
        for how, place in toml.get("source", {}, package).items():
            if how in ("editable", "directory", "virtual"):
                _check_uv(toml, package, Toml(lock.file.parent / str(place) / "pyproject.toml"))
                lock.members |= {} if how == "virtual" else {Path(str(place)): how == "editable"}
            elif how in ("path", "registry") and "://" not in str(place):
                lock.archives.append(Path(str(place)))


def _check_uv(lock: Toml, package: dict[str, Any], project: Toml) -> None:
    """uv would export a stale lock file without a word. Its own check needs the index that the file was made with."""
    if "project" not in project.data or any("dependencies" in str(key) for key in project.get("project/dynamic", [])):
        return
    lists = ["project/dependencies", "tool/uv/dev-dependencies"]
    lists += (
        f"{key}/{name}"
        for key in ("project/optional-dependencies", "dependency-groups")
        for name in project.get(key, {})
    )
    wanted = {(canonicalize_name(one.name), one.specifier) for key in lists for one in project.requirements(key)}
    keys = [
        "metadata/requires-dist",
        *(f"metadata/requires-dev/{name}" for name in lock.get("metadata/requires-dev", {}, package)),
    ]
    entries = [entry for key in keys for entry in lock.tables(key, package)]
    try:
        locked = {(lock.get("name", "", one), SpecifierSet(lock.get("specifier", "", one))) for one in entries}
    except InvalidSpecifier:
        raise bad_input("this is not uv's lock file", lock.place("specifier"), "Run `uv lock`.") from None
    elsewhere = {
        one.get("name") for one in entries if {"git", "url", "path", "directory", "editable", "virtual"} & set(one)
    }
    if differing := sorted({name for name, _ in locked ^ wanted} - elsewhere - {package["name"]}):
        raise _stale(lock, project, differing, "Run `uv lock`.")


def _stale(lock: Toml, project: Toml, names: Sequence[str], advice: str) -> Error:
    summary = f"{shown(lock.path)} is stale: {shown(project.path)} differs in {', '.join(names)}"
    return bad_input(summary, advice=advice)


def _pylock(lock: Lock, toml: Toml) -> None:
    if not toml.get("lock-version", ""):
        raise bad_input('this is no pylock.toml: it has no "lock-version"', toml.place("["))
    lock.python = parse_range(toml.get("requires-python", ""), toml.place("requires-python"))
    lock.extras, lock.groups = (list(map(str, toml.get(key, []))) for key in ("extras", "dependency-groups"))
    for package in toml.tables("packages"):
        if directory := toml.get("directory/path", "", package):
            lock.members[Path(directory)] = toml.get("directory/editable", False, package)
        files = [*toml.tables("wheels", package), toml.get("sdist", {}, package), toml.get("archive", {}, package)]
        lock.archives += (Path(path) for file in files if (path := toml.get("path", "", file)))


def check_pylock(lock: Lock, project: Toml, required: Sequence[Requirement]) -> None:
    """A pylock.toml does not say what it was made from, so check that it meets each requirement."""
    toml, versions = Toml(lock.file, MAX_LOCK_BYTES), dict[str, list[str]]()
    for package in toml.tables("packages"):
        name = canonicalize_name(toml.get("name", "", package))
        versions.setdefault(name, []).append(toml.get("version", "", package))

    def is_met(one: Requirement) -> bool:
        found = versions.get(canonicalize_name(one.name), [])
        return any(not version or one.specifier.contains(version, prereleases=True) for version in found)

    if lacking := [one.name for one in required if not one.marker and not is_met(one)]:
        raise _stale(toml, project, lacking, "Write it again, with the extras that you need.")


def _poetry(lock: Lock, toml: Toml, project: Toml) -> None:
    if lock.text and not toml.get("metadata/content-hash", ""):
        raise bad_input("this is not Poetry's lock file", toml.place("["), "Run `poetry lock`.")
    lock.python = poetry_range(toml.get("metadata/python-versions", "*"), toml.place("python-versions"))
    for package in toml.tables("package"):
        source = toml.get("source", {}, package)
        if source.get("type") == "directory":
            lock.members[Path(toml.get("url", "", source))] = bool(package.get("develop"))
        elif source.get("type") == "file":
            lock.archives.append(Path(toml.get("url", "", source)))
    if not lock.text:
        lock.archives += (path for path, _ in _paths(project.get("tool/poetry", {})))


def _pixi(file: Path) -> Lock:
    lock = Lock("pixi", file, read_text(file, MAX_LOCK_BYTES) if file.exists() else "")
    if (manifest := pixi_manifest(file.parent)) is None:
        raise bad_input(f"{shown(file)} has no pixi.toml beside it, and no pyproject.toml with [tool.pixi]")
    for path, editable in _paths(manifest[1]):
        if (place := Path(os.path.normpath(file.parent / path))).is_dir():
            lock.members[place] = editable
        else:
            lock.archives.append(place)
    return lock


def _paths(table: dict[str, Any]) -> Iterator[tuple[Path, bool]]:
    """Yield the dependencies that are paths, each with whether it is editable."""
    for key, dependencies in _every_table(table):
        for one in dependencies.values() if key.endswith("dependencies") else ():
            if isinstance(one, dict) and isinstance(one.get("path"), str):
                yield Path(one["path"]), bool(one.get("editable") or one.get("develop"))


def _every_table(table: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield key, value
            yield from _every_table(value)
