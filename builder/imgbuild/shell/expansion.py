"""One word of a shell script or a Dockerfile, with its quotes removed and its variables filled in."""

import re
from collections.abc import Callable

UNKNOWN = "\0"  # Stands for text that cannot be known without running something.
INHERITED = "\ue002"  # Stands for a variable's earlier value, as in PATH=/opt/bin:$PATH.
Lookup = Callable[[str], str | None]  # A variable's value; None if it is not set.
# Takes the value, the "-" or "+" and the text of ${NAME:-text}. It returns what stands for a result not yet known.
Later = Callable[[str, str, str], str | None]

_SIMPLE = re.compile(r"\$([A-Za-z_]\w*|[0-9@*#?$!-])", re.ASCII)
_BRACED = re.compile(r"([A-Za-z_]\w*|[0-9]+|[@*])(?:(:?[-+=?])(.*))?", re.ASCII | re.DOTALL)


def expand(word: str, lookup: Lookup, escape: str = "\\", *, commands: bool = True, later: Later | None = None) -> str:
    """Expand a word. Without `commands`, as in a Dockerfile, `$(...)` and backticks are plain text."""
    escaped_in_quotes = ('"', "$", escape, "`" if commands else "")
    pieces, position, quoted = [], 0, False
    while position < len(word):
        character, start, position = word[position], position, position + 1
        if character == '"':
            quoted = not quoted
        elif character == "'" and not quoted:
            position = word.find("'", position) + 1 or len(word) + 1
            pieces.append(word[start + 1 : position - 1])
        elif character == escape and (not quoted or word[position : position + 1] in escaped_in_quotes):
            pieces.append(word[position : position + 1].strip("\n"))
            position += 1
        elif commands and character == "`":
            position = word.find("`", position) + 1 or len(word)
            pieces.append(UNKNOWN)
        elif commands and word.startswith("$(", start):
            position = _closing(word, position, "()")
            pieces.append(UNKNOWN)
        elif word.startswith("${", start):
            position = _closing(word, position, "{}")
            pieces.append(_braced(word[start + 2 : position - 1], lookup, escape, commands=commands, later=later))
        elif (simple := _SIMPLE.match(word, start)) and (commands or simple[1].isidentifier()):
            position = simple.end()
            pieces.append(lookup(simple[1]) or "")
        else:
            pieces.append(character)
    return "".join(pieces)


def additions(value: str) -> dict[str, str] | None:
    """Return what BEFORE:INHERITED:AFTER prepends and appends. None if the value has another form."""
    if not (match := re.fullmatch(rf"((?:[^:{INHERITED}]+:)*){INHERITED}((?::[^:{INHERITED}]+)*)", value)):
        return None
    return {how: text for how, text in (("prepend", match[1][:-1]), ("append", match[2][1:])) if text}


def _closing(word: str, start: int, pair: str) -> int:
    depth = 0
    for position in range(start, len(word)):
        depth += (word[position] == pair[0]) - (word[position] == pair[1])
        if not depth:
            return position + 1
    return len(word)


def _braced(text: str, lookup: Lookup, escape: str, *, commands: bool, later: Later | None) -> str:
    if not (match := _BRACED.fullmatch(text)):
        return UNKNOWN
    value, operator = lookup(match[1]), match[2] or ""
    if later and value and operator.endswith(("-", "+")):
        other = expand(match[3], lookup, escape, commands=commands, later=later)
        if (undecided := later(value, operator[-1], other)) is not None:
            return undecided
    present = bool(value) if operator.startswith(":") else value is not None
    if (operator.endswith("+") and present) or (operator.endswith(("-", "=")) and not present):
        return expand(match[3], lookup, escape, commands=commands, later=later)
    return value or ""
