"""A Dockerfile's text as instructions."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from imgbuild.errors import Place, bad_input

HEREDOC = re.compile(r"""(?:^|(?<=\s))\d*<<(-?)(["']?)([A-Za-z_][\w.-]*)\2""")
FLAG = re.compile(r"""--([\w-]+)(?:=((?:"[^"]*"|'[^']*'|\S)*))?\s*""")


@dataclass(frozen=True)
class Heredoc:
    name: str
    text: str
    literal: bool  # Its name was quoted, so variables in it are not expanded.


@dataclass(frozen=True)
class Instruction:
    at: Place
    keyword: str
    flags: tuple[tuple[str, str], ...]
    text: str
    escape: str
    heredocs: tuple[Heredoc, ...]
    breaks: tuple[int, ...] = ()  # Where in `text` each continued line starts.

    @property
    def exec_form(self) -> list[str] | None:
        with contextlib.suppress(ValueError, RecursionError):
            words = json.loads(self.text)
            if isinstance(words, list) and all(isinstance(word, str) for word in words):
                return words
        return None

    @property
    def words(self) -> list[str]:
        """The text split at spaces, with quotes and escapes left in."""
        escaped = re.escape(self.escape) + "."
        return re.findall(rf"""(?:{escaped}|"(?:{escaped}|[^"])*"|'[^']*'|\S)+""", self.text)

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """The names and values of an ENV or LABEL."""
        words = self.words
        if "=" not in words[0] and len(words) > 1:
            return [(words[0], self.text[len(words[0]) :].strip())]
        if not all("=" in word for word in words):
            raise bad_input(f"{self.keyword} takes NAME=VALUE", self.at)
        return [(name, word) for name, _, word in (word.partition("=") for word in words)]


def escape_character(text: str) -> str:
    directives = re.match(r"(?i)(?:#\s*(?:syntax|check)\s*=.*\n)*#\s*escape\s*=\s*([`\\])", text)
    return directives[1] if directives else "\\"


def instructions(name: str, text: str) -> Iterator[Instruction]:
    escape = escape_character(text)
    continued = re.compile(rf"(?<!{re.escape(escape)}){re.escape(escape)}[ \t]*$")
    lines = enumerate(text.split("\n"), 1)
    for number, line in lines:
        if not is_code(line):
            continue
        at = Place(name, number, column=len(line) - len(line.lstrip()) + 1, width=len(line.split()[0]), source=line)
        starts = []
        while continued.search(line):
            starts.append(len(line := continued.sub("", line)))
            line += next((more for _, more in lines if is_code(more)), "")
        keyword, rest = [*line.split(None, 1), "", ""][:2]
        keyword, flags = keyword.upper(), []
        while keyword in ("FROM", "RUN", "COPY", "ADD") and (flag := FLAG.match(rest)):
            flags.append((flag[1], flag[2] or ""))
            rest = rest[flag.end() :]
        heredocs = []
        unquoted = re.sub(r"""(?<![<-])("[^"]*"|'[^']*'|\$\(\(.*?\)\))""", "", rest) if keyword != "COPY" else rest
        for strips_tabs, quote, end in HEREDOC.findall(unquoted) if keyword in ("RUN", "COPY", "ADD") else ():
            body = []
            for _, more in lines:
                if (more := more.lstrip("\t") if strips_tabs else more) == end:
                    break
                body.append(f"{more}\n")
            else:
                raise bad_input(f"the heredoc {end} is never closed", at)
            heredocs.append(Heredoc(end, "".join(body), literal=bool(quote)))
        breaks = (start - len(line) + len(rest.lstrip()) for start in starts)
        inside = tuple(position for position in breaks if 0 < position < len(rest.strip()))
        yield Instruction(at, keyword, tuple(flags), rest.strip(), escape, heredocs=tuple(heredocs), breaks=inside)


def is_code(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith("#")
