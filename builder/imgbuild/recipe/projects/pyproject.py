"""A Python project's directory: its pyproject.toml or setup.py, and which lock it has."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from imgbuild.errors import Place, bad_input, shown, suggest
from imgbuild.recipe.document import read_text
from imgbuild.recipe.projects import locks
from imgbuild.recipe.projects.locks import Lock
from imgbuild.recipe.projects.toml import Toml
from imgbuild.recipe.projects.versions import parse_range, poetry_range

DEFAULT_BUILD = ["setuptools>=40.8.0"]
NO_LOCK = "none"


@dataclass(frozen=True)
class Asked:
    """What a block asks of a project."""

    extras: Sequence[str] = ()
    groups: Sequence[str] = ()
    lock: str = ""  # A file in its directory, or NO_LOCK. Empty for the first that it has.
    may_use_pixi: bool = False
    is_only_source: bool = False  # No list of requirements comes with it, so no lock may be passed over.
    more_groups: Sequence[str] = ()  # From `run --group`. They change nothing that is installed without them.


@dataclass(frozen=True)
class Project:
    directory: Path
    name: str  # Empty if only its build can tell.
    is_package: bool  # False for a directory of scripts, which only has dependencies.
    is_static: bool  # Its dependencies can be read without building it.
    requirements: Sequence[Requirement]
    extras: Sequence[str]
    python: SpecifierSet
    build_requires: Sequence[str]
    manifests: Mapping[Path, str]  # The texts of its pyproject.toml, and of its workspace's.
    lock: Lock | None
    local: Sequence[Path]  # Other directories and files that it depends on.
    indexes: Sequence[Mapping[str, Any]]  # The tables of uv's indexes, or of Poetry's sources.
    settings: Mapping[str, Any]  # [tool.uv] of its workspace.
    declaration: object  # All that its dependencies follow from.


def is_project(directory: Path) -> bool:
    """Whether it says what to install. A pyproject.toml may hold nothing but the settings of tools."""
    toml = Toml(directory / "pyproject.toml")
    tables = {"project", "build-system", "dependency-groups"} & set(toml.data)
    has_table = tables or any(toml.get(f"tool/{name}", {}) for name in ("poetry", "pixi", "uv/workspace"))
    return bool(has_table) or any((directory / name).is_file() for name in ("setup.py", "pixi.toml", "pylock.toml"))


def name_of(toml: Toml) -> str:
    name = canonicalize_name(toml.get("project/name", "") or toml.get("tool/poetry/name", ""))
    if "project" in toml.data and not name and toml.get("tool/poetry/package-mode", True):
        raise bad_input('[project] needs "name"', toml.place("[project"))
    if not re.fullmatch(r"([a-z0-9]([a-z0-9-]*[a-z0-9])?)?", name):
        raise bad_input('a project\'s name has only ASCII letters, digits, "-", "_" and "."', toml.place("name"))
    return name


def build_requirements(toml: Toml) -> list[str]:
    return list(map(str, toml.requirements("build-system/requires"))) or DEFAULT_BUILD


def read_project(directory: Path, asked: Asked, at: Place) -> Project:
    directory = directory.resolve()
    toml = Toml(directory / "pyproject.toml")
    if not is_project(directory) and not locks.PYLOCK.fullmatch(asked.lock):
        if toml.path.exists():
            summary = "this file has no [project] and no [build-system], so it describes no project"
            raise bad_input(summary, toml.place("["))
        raise bad_input(f"{shown(directory)} has no pyproject.toml and no setup.py", at)
    name, root = name_of(toml), Toml(locks.workspace_root(directory) / "pyproject.toml")
    dynamic = {"dependencies", "optional-dependencies"} & set(map(str, toml.get("project/dynamic", [])))
    is_package = _is_package(directory, toml, name)
    is_static = not dynamic and ("project" in toml.data or not (is_package or name))
    extras = {
        canonicalize_name(extra): toml.requirements(f"project/optional-dependencies/{extra}")
        for extra in toml.get("project/optional-dependencies", {})
    }
    required = toml.requirements("project/dependencies")
    required += (one for extra in asked.extras for one in extras.get(canonicalize_name(extra), ()))
    lock = _lock(toml, root, name, asked, at)
    if lock and lock.kind == "pylock":
        locks.check_pylock(lock, toml, required)
    _check_names("extra", asked.extras if is_static else (), [*extras, *(lock.extras if lock else ())], at)
    if not (lock and lock.kind == "pixi"):
        groups = lock.groups if lock and lock.kind == "pylock" else _groups(toml)
        _check_names("group", [*asked.groups, *asked.more_groups], groups, at)
    declared = [toml.get("project/dependencies", []), toml.get("project/optional-dependencies", {})]
    declaration = (
        [declared, toml.get("tool/uv", {}), lock.text if lock else ""] if is_static else _setup_texts(directory)
    )
    declaration += [lock.text] if lock and not is_static else []
    declaration += [toml.get("dependency-groups", {})] if asked.groups else []
    indexes = [one for keys in ("tool/uv/index", "tool/poetry/source") for one in _tables_of_both(toml, root, keys)]
    return Project(
        directory,
        name,
        is_package=is_package and not (lock and lock.kind == "pixi"),  # pixi's manifest says whether it is installed.
        is_static=is_static,
        requirements=required,
        extras=list(map(str, asked.extras)),
        python=_python(toml, lock),
        build_requires=build_requirements(toml),
        manifests={one.path: one.text for one in (toml, root, Toml(directory / "pixi.toml")) if one.text},
        lock=lock,
        local=lock.archives
        if lock
        else [path for one in (toml, root) for path in _local_sources(one) if path != directory],
        indexes=[index for index in indexes if "url" in index],
        settings=root.get("tool/uv", {}),
        declaration=declaration,
    )


def _tables_of_both(toml: Toml, root: Toml, keys: str) -> list[dict[str, Any]]:
    return toml.tables(keys) + (root.tables(keys) if root.path != toml.path else [])


def _lock(toml: Toml, root: Toml, name: str, asked: Asked, at: Place) -> Lock | None:
    directory = toml.path.parent
    if asked.lock == NO_LOCK:
        return None
    if asked.lock:
        if not (file := (root.path.parent if asked.lock == "uv.lock" else directory) / asked.lock).is_file():
            raise bad_input(f"there is no {shown(file)}", at)
        if (kind := locks.kind_of(file, at)) == "pixi" and not asked.may_use_pixi:
            raise bad_input("pixi.lock is for the conda block, without `packages` and `file`", at)
        return locks.read_lock(kind, file, toml, name)
    if asked.may_use_pixi and locks.pixi_manifest(directory):
        return locks.read_lock("pixi", directory / "pixi.lock", toml, name)
    for file in (root.path.parent / "uv.lock", directory / "pylock.toml", directory / "poetry.lock"):
        if file.is_file() and (asked.is_only_source or file.name == "uv.lock"):
            return locks.read_lock(locks.kind_of(file, at), file, toml, name)
    # A wheel's metadata has neither Poetry's sources nor its groups, and without a package there is no wheel.
    poetry = toml.get("tool/poetry", {})
    has_no_wheel = poetry.get("package-mode") is False and (poetry.get("dependencies") or "project" not in toml.data)
    if (
        has_no_wheel
        or poetry.get("source")
        or ((asked.groups or asked.more_groups) and ("group" in poetry or "dev-dependencies" in poetry))
    ):
        return locks.read_lock("poetry", directory / "poetry.lock", toml, name)
    if asked.is_only_source:
        locks.refuse_unfollowed(directory, at)
    return None


def _groups(toml: Toml) -> list[str]:
    has_dev = toml.get("tool/uv/dev-dependencies", []) or toml.get("tool/poetry/dev-dependencies", {})
    return [*toml.get("dependency-groups", {}), *toml.get("tool/poetry/group", {}), *["dev"] * bool(has_dev)]


def _check_names(noun: str, asked: Sequence[str], known: Sequence[str], at: Place) -> None:
    for name in asked:
        if canonicalize_name(name) not in map(canonicalize_name, known):
            advice = suggest(name, known, f"{noun.capitalize()}s")
            raise bad_input(f'the project has no {noun} "{name}"', getattr(name, "at", at), advice)


def _is_package(directory: Path, toml: Toml, name: str) -> bool:
    """Without [build-system], uv builds nothing and pip uses setuptools. That works if there is a package to find."""
    module = name.replace("-", "_")
    findable = any(
        (directory / path).exists() for path in ("setup.py", *(("src", module, f"{module}.py") if name else ()))
    )
    usual = "build-system" in toml.data or findable or bool(toml.get("project/scripts", {}))
    return bool(toml.get("tool/uv/package", usual) and toml.get("tool/poetry/package-mode", True))


def _python(toml: Toml, lock: Lock | None) -> SpecifierSet:
    own = parse_range(toml.get("project/requires-python", ""), toml.place("requires-python"))
    own &= poetry_range(toml.get("tool/poetry/dependencies/python", "*"), toml.place("python ="))
    # uv writes the same range into its lock in other words.
    if not lock or (own and lock.kind == "uv" and lock.file.parent == toml.path.parent):
        return own
    return own & lock.python


def _setup_texts(directory: Path) -> list[Any]:
    patterns = ("pyproject.toml", "setup.py", "setup.cfg", "requirements*.txt", "requirements/*.txt")
    return [read_text(path, any_bytes=True) for pattern in patterns for path in sorted(directory.glob(pattern))]


def _local_sources(toml: Toml) -> Iterator[Path]:
    sources = (found if isinstance(found, list) else [found] for found in toml.get("tool/uv/sources", {}).values())
    paths = [source.get("path") for found in sources for source in found if isinstance(source, dict)]
    paths += (index.get("url") for index in toml.tables("tool/uv/index"))
    yield from (toml.path.parent / path for path in paths if isinstance(path, str) and not re.match(r"/|\w+://", path))
    yield from locks.workspace_members(toml)
