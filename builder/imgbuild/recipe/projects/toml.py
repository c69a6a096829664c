"""A TOML file, with errors that name their lines."""

import re
import tomllib
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from imgbuild.errors import Place, bad_input, shown
from imgbuild.recipe.document import INVISIBLE, MAX_DEPTH, Text, read_text
from imgbuild.recipe.projects.requirements import parse_requirement

KINDS = {list: "a list", dict: "a table", str: "text", bool: "true or false"}
# Python's parser takes minutes over the first, and cannot convert the second.
TOO_MUCH = {
    rf"(?m)^[ \t\[]*+(?:[\w\"'-]++ *+\. *+){{{MAX_DEPTH}}}": f"this key has more parts than the limit of {MAX_DEPTH}",
    r"[=\[,] *[-+]?\d{1000}": "this number has too many digits",
}


class Toml:
    """A parsed file. A missing file reads as empty."""

    def __init__(self, path: Path, limit: int = 1 << 20) -> None:
        self.path, self.text = path, read_text(path, limit) if path.exists() else ""
        for pattern, summary in TOO_MUCH.items():
            if found := re.search(pattern, self.text):
                raise bad_input(summary, Place(shown(path), self.text.count("\n", 0, found.end()) + 1))
        try:
            self.data = tomllib.loads(self.text)
        except (ValueError, RecursionError) as error:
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

    def get(self, keys: str, default: Any, within: Any = None) -> Any:
        """Return a value of the default's type, from the whole file or from one of its tables."""
        value: Any = self.data if within is None else within
        for key in keys.split("/"):
            if not isinstance(value, dict):
                raise bad_input(f'"{keys.partition(f"/{key}")[0]}" must be a table', self.place(keys.split("/")[0]))
            if (value := value.get(key)) is None:
                return default
        if not isinstance(value, type(default)):
            exact = re.search(rf"(?m)^ *{re.escape(key)} *= *{re.escape(str(value).lower()[:20])}", self.text)
            raise bad_input(f'"{key}" must be {KINDS[type(default)]}', self.place(exact[0] if exact else key))
        return value

    def tables(self, keys: str, within: Any = None) -> list[dict[str, Any]]:
        if not all(isinstance(item, dict) for item in self.get(keys, [], within)):
            raise bad_input(f'each item of "{keys}" must be a table', self.place(keys.rpartition("/")[2]))
        return list(self.get(keys, [], within))

    def requirements(self, keys: str) -> list[Requirement]:
        texts = (str(text) for text in self.get(keys, []) if not (isinstance(text, dict) and "include-group" in text))
        return [parse_requirement(Text(text, self.place(text))) for text in texts]
