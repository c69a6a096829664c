"""A Python project's directory: its pyproject.toml or setup.py, and its uv.lock."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from imgbuild.errors import Place, bad_input, shown, suggest
from imgbuild.recipe.document import INVISIBLE, Text, read_text
from imgbuild.recipe.projects.requirements import parse_requirement

DEFAULT_BUILD = ["setuptools>=40.8.0"]
MAX_LOCK_BYTES = 32 << 20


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
    manifest: str  # The text of pyproject.toml, if there is one.
    lock: str  # That of uv.lock.
    local: Sequence[Path]  # Other directories and files that it depends on.
    indexes: Sequence[str]
    declaration: object  # All that its dependencies follow from.


class _Toml:
    def __init__(self, path: Path, limit: int = 1 << 20) -> None:
        self.path, self.text = path, read_text(path, limit) if path.exists() else ""
        try:
            self.data = tomllib.loads(self.text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            line = re.search(r"\(at line (\d+), column (\d+)\)", str(error))
            number, column = (int(line[1]), int(line[2])) if line else (self.text.rstrip().count("\n") + 1, 1)
            at = Place(shown(path), number, column, source=self.text.split("\n")[number - 1])
            advice = "It has curly quotes. Use straight ones." if re.search("[\u2018-\u201d]", at.source) else ""
            if INVISIBLE.search(at.source):
                advice = "It has an invisible character, as text from web pages does. Type the line again."
            raise bad_input(f"this is not valid TOML: {str(error).partition(' (at ')[0]}", at, advice) from None

    def place(self, text: str) -> Place:
        """TOML's parser keeps no positions, so find the text again."""
        for number, line in enumerate(self.text.split("\n"), 1):
            if text in line and not line.lstrip().startswith("#"):
                return Place(shown(self.path), number, line.index(text) + 1, len(text), line)
        return Place(shown(self.path), source=self.text.partition("\n")[0])

    def get(self, keys: str, default: Any) -> Any:
        """Return a value of the default's type."""
        value: Any = self.data
        for key in keys.split("/"):
            if not isinstance(value, dict):
                raise bad_input(f'"{keys.partition(f"/{key}")[0]}" must be a table', self.place(keys.split("/")[0]))
            if (value := value.get(key)) is None:
                return default
        if not isinstance(value, type(default)):
            kind = {list: "a list", dict: "a table", str: "text", bool: "true or false"}[type(default)]
            raise bad_input(f'"{key}" must be {kind}', self.place(key))
        return value

    def requirements(self, keys: str) -> list[Requirement]:
        return [parse_requirement(Text(str(text), self.place(str(text)))) for text in self.get(keys, [])]


def is_project(directory: Path) -> bool:
    """Whether pip could install it. A pyproject.toml may hold nothing but the settings of tools."""
    toml = _Toml(directory / "pyproject.toml")
    return bool({"project", "build-system"} & set(toml.data) or toml.get("tool/poetry", {})) or _has_setup(directory)


def _has_setup(directory: Path) -> bool:
    return (directory / "setup.py").is_file()


def read_project(directory: Path, extras: Sequence[str], at: Place) -> Project:
    toml = _Toml(directory / "pyproject.toml")
    if not is_project(directory):
        if toml.path.exists():
            raise bad_input(
                "this file has no [project] and no [build-system], so it describes no project", toml.place("[")
            )
        raise bad_input(f"{shown(directory)} has no pyproject.toml and no setup.py", at)
    name = canonicalize_name(toml.get("project/name", "") or toml.get("tool/poetry/name", ""))
    if "project" in toml.data and not name:
        raise bad_input('[project] needs "name"', toml.place("[project"))
    if not re.fullmatch(r"([a-z0-9]([a-z0-9-]*[a-z0-9])?)?", name):
        raise bad_input('a project\'s name has only ASCII letters, digits, "-", "_" and "."', toml.place("name"))
    dynamic = {"dependencies", "optional-dependencies"} & set(map(str, toml.get("project/dynamic", [])))
    is_static = "project" in toml.data and not dynamic
    groups = {
        canonicalize_name(extra): toml.requirements(f"project/optional-dependencies/{extra}")
        for extra in toml.get("project/optional-dependencies", {})
    }
    for extra in extras if is_static else ():
        if canonicalize_name(extra) not in groups:
            raise bad_input(
                f'{name} has no extra "{extra}"', getattr(extra, "at", at), suggest(extra, groups, "Extras")
            )
    required = toml.requirements("project/dependencies")
    if (lock := _Toml(directory / "uv.lock", MAX_LOCK_BYTES)).text and is_static:
        _check_lock(lock, name, [*required, *(found for group in groups.values() for found in group)])
    indexes = [index for index in toml.get("tool/uv/index", []) if isinstance(index, dict) and "url" in index]
    declared = [toml.get("project/dependencies", []), toml.get("project/optional-dependencies", {})]
    return Project(
        directory,
        name,
        is_package=_is_package(directory, toml, name),
        is_static=is_static,
        requirements=[*required, *(found for extra in extras for found in groups.get(canonicalize_name(extra), ()))],
        extras=list(map(str, extras)),
        python=_python(toml),
        build_requires=list(map(str, toml.requirements("build-system/requires"))) or DEFAULT_BUILD,
        manifest=toml.text,
        lock=lock.text if is_static else "",
        local=list(_local_sources(directory, toml)),
        indexes=[str(index["url"]) for index in indexes],
        declaration=[declared, toml.get("tool/uv", {}), lock.text] if is_static else _setup_texts(directory),
    )


def _is_package(directory: Path, toml: _Toml, name: str) -> bool:
    """Without [build-system], uv builds nothing and pip uses setuptools. That works if there is a package to find."""
    module = name.replace("-", "_")
    findable = any((directory / path).exists() for path in ("src", module, f"{module}.py", "setup.py"))
    usual = "build-system" in toml.data or findable or bool(toml.get("project/scripts", {}))
    return bool(toml.get("tool/uv/package", usual) and toml.get("tool/poetry/package-mode", True))


def _python(toml: _Toml) -> SpecifierSet:
    try:
        return SpecifierSet(text := toml.get("project/requires-python", ""))
    except InvalidSpecifier:
        raise bad_input(
            f'"{text}" is not a range of versions', toml.place("requires-python"), 'Write one like ">=3.10".'
        ) from None


def _setup_texts(directory: Path) -> list[str]:
    patterns = ("pyproject.toml", "setup.py", "setup.cfg", "requirements*.txt", "requirements/*.txt")
    return [path.read_text(errors="replace") for pattern in patterns for path in sorted(directory.glob(pattern))]


def _local_sources(directory: Path, toml: _Toml) -> Iterator[Path]:
    for sources in toml.get("tool/uv/sources", {}).values():
        for source in sources if isinstance(sources, list) else [sources]:
            if isinstance(source, dict) and isinstance(path := source.get("path"), str) and not path.startswith("/"):
                yield directory / path
    for pattern in toml.get("tool/uv/workspace/members", []):
        yield from (found.parent for found in sorted(directory.glob(f"./{pattern}/pyproject.toml")))


def _check_lock(lock: _Toml, name: str, declared: Sequence[Requirement]) -> None:
    """uv would export a stale lock file without a word. Its own check needs the index that the file was made with."""
    advice = "Run `uv lock`."
    try:
        [own] = [package for package in lock.data["package"] if package["name"] == name]
        entries = own.get("metadata", {}).get("requires-dist", [])
        locked = {(entry["name"], SpecifierSet(entry.get("specifier", ""))) for entry in entries}
        elsewhere = {entry["name"] for entry in entries if {"git", "url", "path", "directory", "editable"} & set(entry)}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise bad_input(f"this is not uv's lock file for {name}", lock.place("["), advice) from None
    wanted = {(canonicalize_name(found.name), found.specifier) for found in declared}
    if differing := sorted({package for package, _ in locked ^ wanted} - elsewhere - {name}):
        raise bad_input(f"{shown(lock.path)} is stale: pyproject.toml differs in {', '.join(differing)}", advice=advice)
