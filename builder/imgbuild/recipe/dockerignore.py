"""Docker's two kinds of pattern: those of .dockerignore, and the wildcards of COPY."""

import posixpath
import re
from pathlib import Path
from typing import NamedTuple

from imgbuild.errors import Place, bad_input, shown
from imgbuild.recipe.document import read_text

WILDCARD = re.compile(r"[*?[\\]")
_TOKEN = re.compile(r"\*\*/?|\\.|\[\^?(?:\\.|[^]\\])+\]|.", re.DOTALL)


def compile_pattern(pattern: str, *, crosses: bool = False) -> re.Pattern[str]:
    """`**` matches several directories only if it `crosses`. Raises ValueError for a pattern that Docker rejects."""

    def translate(found: re.Match[str]) -> str:
        token, rest = found[0], pattern[found.end() :]
        if token in ("[", "\\"):
            raise ValueError(f'"{pattern}" ends in the middle of a wildcard')
        if token.startswith("**") and crosses:
            is_suffix = token == "**" and not found.start() and not WILDCARD.search(rest)
            return ".*" if is_suffix or not rest else "(.*/)?"
        if token.startswith("["):
            negated, inside = token.startswith("[^"), token[1:-1].removeprefix("^")
            members = re.sub(r"\\(.)|([^-])", lambda one: re.escape(one[1] or one[2]), inside)
            return f"[{'^' * negated}{members}]"
        return {"**/": "[^/]*/", "**": "[^/]*", "*": "[^/]*", "?": "[^/]"}.get(token) or re.escape(token[-1])

    try:
        return re.compile(_TOKEN.sub(translate, pattern), re.DOTALL)
    except re.error as error:
        raise ValueError(f'"{pattern}" is no valid pattern: {error.msg}') from None


class _Line(NamedTuple):
    text: str
    pattern: re.Pattern[str]
    is_exception: bool

    def may_match_below(self, directory: str) -> bool:
        fixed = WILDCARD.split(self.text)[0]
        return fixed.startswith(f"{directory}/") or (fixed != self.text and f"{directory}/".startswith(fixed))


class DockerIgnore:
    """A rule for `copy`. The last line that matches a path, or has matched a directory above it, decides."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._lines, file = directory, list[_Line](), directory / ".dockerignore"
        for number, line in enumerate(read_text(file).split("\n"), 1):
            if line.strip() and not line.startswith("#"):
                text = posixpath.normpath(line.strip().removeprefix("!").strip()).lstrip("/")
                try:
                    self._lines.append(_Line(text, compile_pattern(text, crosses=True), line.lstrip().startswith("!")))
                except ValueError as error:
                    raise bad_input(str(error), Place(shown(file), number)) from None
        self._verdicts: dict[str, tuple[bool, frozenset[int]]] = {"": (False, frozenset())}

    def __call__(self, path: Path, has_children: bool) -> bool:
        if path == self._directory or not path.is_relative_to(self._directory):
            return False
        name = str(path.relative_to(self._directory))
        exceptions = (line for line in self._lines if line.is_exception and has_children)
        return self._verdict(name)[0] and not any(line.may_match_below(name) for line in exceptions)

    def _verdict(self, name: str) -> tuple[bool, frozenset[int]]:
        """Return whether it is ignored, and the lines that what it holds will inherit."""
        if name not in self._verdicts:
            ignored, matched = False, set(self._verdict(name.rpartition("/")[0])[1])
            for number, line in enumerate(self._lines):
                # Docker tries a line only where it would change the verdict, so only then is it inherited.
                if number in matched or (line.is_exception == ignored and line.pattern.fullmatch(name)):
                    matched.add(number)
                    ignored = not line.is_exception
            self._verdicts[name] = ignored, frozenset(matched)
        return self._verdicts[name]
