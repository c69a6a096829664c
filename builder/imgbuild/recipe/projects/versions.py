"""Ranges of Python's versions."""

import re
from collections.abc import Callable, Iterable

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from imgbuild.errors import Place, bad_input

OLDEST = SpecifierSet(">=3.8")  # uv installs for none before it.
PREFERRED = (13, 12, 11, 10, 14, 9, 8, 15)  # Minor versions, by how many packages have wheels for them.
PATCHES = range(40)


def parse_range(text: str, at: Place) -> SpecifierSet:
    try:
        return SpecifierSet(text)
    except InvalidSpecifier:
        raise bad_input(f'"{text}" is not a range of versions', at, 'Write one like ">=3.10".') from None


def poetry_range(text: str, at: Place) -> SpecifierSet:
    """Poetry also has ^3.9, ~3.9, a bare 3.9.*, and "||" between ranges."""

    def standard(term: re.Match[str]) -> str:
        operator, version = term[1] or "", term[2]
        if operator in ("^", "~"):
            return f">={version},=={'.'.join(version.split('.')[: 1 if operator == '^' else 2])}.*"
        if version == "*":
            return ""
        if not operator and version.count(".") < 2 and "*" not in version:
            return f"=={version}.*"
        return f"{operator or '=='}{version}"

    parts = (re.finditer(r"(\^|~=?|[<>!=]=|[<>])? *([^\s,]+)", part) for part in re.split(r"\|+", text))
    ranges = [parse_range(",".join(map(standard, terms)), at) for terms in parts]
    return ranges[0] if len(ranges) == 1 else _covering(lambda version: any(version in one for one in ranges))


def _covering(allows: Callable[[Version], bool]) -> SpecifierSet:
    versions = [Version(f"3.{minor}.{patch}") for minor in sorted(PREFERRED) for patch in PATCHES]
    allowed = list(filter(allows, versions)) or [Version("0")]
    gaps = (f"!=3.{minor}.*" for minor in PREFERRED if all(version.minor != minor for version in allowed))
    return SpecifierSet(",".join([f">={allowed[0]}", *gaps]))


def common_range(ranges: Iterable[SpecifierSet]) -> SpecifierSet:
    return SpecifierSet(",".join(map(str, [OLDEST, *ranges])))


def best_in(allowed: SpecifierSet) -> tuple[str, str] | None:
    """Return the minor version to take, such as "3.11", and conda's spec for its releases in the range."""
    for minor in PREFERRED:
        if patches := [patch for patch in PATCHES if f"3.{minor}.{patch}" in allowed]:
            return f"3.{minor}", f"python >=3.{minor}.{patches[0]},<=3.{minor}.{patches[-1]}"
    return None
