"""Docker's two kinds of pattern: those of .dockerignore, and the wildcards of COPY."""

import posixpath
import re
from typing import NamedTuple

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


class IgnoreLines:
    """The last line that matches a path, or has matched a directory above it, decides."""

    def __init__(self) -> None:
        self._lines: list[_Line] = []
        self._verdicts: dict[str, tuple[bool, frozenset[int]]] = {"": (False, frozenset())}

    def add(self, line: str) -> None:
        """Raises ValueError for a line that Docker rejects."""
        text = posixpath.normpath(line.strip().removeprefix("!").strip()).lstrip("/")
        self._lines.append(_Line(text, compile_pattern(text, crosses=True), line.lstrip().startswith("!")))

    def ignores(self, name: str, has_children: bool) -> bool:
        """Whether `name` is ignored. With `has_children`, everything below it must be ignored too."""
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
