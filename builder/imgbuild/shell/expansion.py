"""One word of a shell script or a Dockerfile, with its quotes removed and its variables filled in."""

import re
from collections.abc import Callable
from typing import NamedTuple

UNKNOWN = "\0"  # Stands for text that cannot be known without running something.
INHERITED = "\ue002"  # Stands for a variable's earlier value, as in PATH=/opt/bin:$PATH.
Lookup = Callable[[str], str | None]  # A variable's value; None if it is not set.

_SIMPLE = re.compile(r"\$([A-Za-z_]\w*|[0-9@*#?$!-])", re.ASCII)
_SIMPLE_IN_DOCKERFILE = re.compile(r"\$([0-9]+|\w+|[@*#?$!-])")
_BRACED = re.compile(r"([A-Za-z_]\w*|[0-9]+|[@*])(?:(:?[-+=?]|##?|%%?|//?)(.*))?", re.ASCII | re.DOTALL)


class Dialect(NamedTuple):
    """How a Dockerfile expands words: `$(...)` and backticks are plain text, and a mistake raises ValueError."""

    escape: str
    quotes: bool  # In a heredoc they are plain text.
    # Given the value, "-" or "+", and the text of ${NAME:-text}, returns a placeholder if the result is not yet known.
    later: Callable[[str, str, str], str | None]
    settled: Callable[[str], str]  # Returns a value as plain text, or UNKNOWN.


def expand(word: str, lookup: Lookup, docker: Dialect | None = None) -> str:
    escape, quotes = docker[:2] if docker else ("\\", True)
    escaped_in_quotes = ('"', "$", escape, "" if docker else "`")
    pieces, position, quoted = [], 0, False
    while position < len(word):
        character, start, position = word[position], position, position + 1
        if character == '"' and quotes:
            quoted = not quoted
        elif character == "'" and quotes and not quoted:
            position = word.find("'", position) + 1 or len(word) + 1
            pieces.append(word[start + 1 : position - 1])
        elif character == escape and (not quoted or word[position : position + 1] in escaped_in_quotes):
            pieces.append(word[position : position + 1].strip("" if docker else "\n"))
            position += 1 if position < len(word) else 0
        elif not docker and character == "`":
            position = word.find("`", position) + 1 or len(word)
            pieces.append(UNKNOWN)
        elif not docker and word.startswith("$(", start):
            position = min(_closing(word, position, "()"), len(word))
            pieces.append(UNKNOWN)
        elif word.startswith("${", start):
            position = _closing(word, position, "{}")
            pieces.append(_braced(word[start + 2 : position - 1], lookup, docker))
        elif simple := (_SIMPLE_IN_DOCKERFILE if docker else _SIMPLE).match(word, start):
            position = simple.end()
            pieces.append(lookup(simple[1]) or "" if simple[1].isidentifier() or not docker else "")
        else:
            pieces.append(character)
    if docker and (quoted or position > len(word)):
        raise ValueError("a quote or a brace is never closed")
    return "".join(pieces)


def additions(value: str) -> dict[str, str] | None:
    """Return what BEFORE:INHERITED:AFTER prepends and appends. None if the value has another form."""
    if not (match := re.fullmatch(rf"((?:[^:{INHERITED}]+:)*){INHERITED}((?::[^:{INHERITED}]+)*)", value)):
        return None
    return {how: text for how, text in (("prepend", match[1][:-1]), ("append", match[2][1:])) if text}


def _closing(word: str, start: int, pair: str) -> int:
    """Return the position after the closing one of `pair`, which is past the end if there is none."""
    depth = 0
    for position in range(start, len(word)):
        depth += (word[position] == pair[0]) - (word[position] == pair[1])
        if not depth:
            return position + 1
    return len(word) + 1


def _braced(text: str, lookup: Lookup, docker: Dialect | None) -> str:
    if not (match := _BRACED.fullmatch(text)) or (docker and "=" in (match[2] or "")):
        return UNKNOWN
    value, operator = lookup(match[1]), match[2] or ""
    if operator.startswith(("#", "%", "/")):
        word = docker.settled(expand(match[3], lookup, docker)) if docker and docker.escape not in match[3] else UNKNOWN
        return _edited(docker.settled(value or ""), operator, word) if docker else UNKNOWN
    if docker and value and operator.endswith(("-", "+")):
        other = expand(match[3], lookup, docker)
        if (undecided := docker.later(value, operator[-1], other)) is not None:
            return undecided
    present = bool(value) if operator.startswith(":") else value is not None
    if docker and operator.endswith("?") and not (present and (operator == "?" or docker.settled(value or ""))):
        raise ValueError(f"{match[1]} has no value" + (f": {match[3]}" if match[3] else ""))
    if (operator.endswith("+") and present) or (operator.endswith(("-", "=")) and not present):
        return expand(match[3], lookup, docker)
    return value or ""


def _edited(value: str, operator: str, word: str) -> str:
    """Return ${NAME#word}, ${NAME%word} or ${NAME/old/new}, or that with its operator doubled."""
    pattern, slash, new = word.partition("/") if "/" in operator else (word, "/", "")
    if UNKNOWN in value + word or not slash or not pattern:
        return UNKNOWN
    step, star = -1 if "%" in operator else 1, ".*?" if operator in ("#", "%") else ".*"
    regex = "".join({"*": star, "?": "."}.get(character) or re.escape(character) for character in pattern[::step])
    anchored = regex if "/" in operator else f"^{regex}"
    return re.sub(anchored, lambda _: new, value[::step], count=int(operator != "//"))[::step]
