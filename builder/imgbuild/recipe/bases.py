"""A recipe's bases: their names, and what expressions may read from their configs."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from imgbuild.errors import Error, Place, bad_input, shown
from imgbuild.oci.image import Config
from imgbuild.oci.reference import parse_reference
from imgbuild.recipe.words import Names

FILE_ENDINGS = (".sif", ".simg", ".sqsh", ".squashfs")
DEFAULT_SHELL = ("/bin/sh", "-c")

Peek = Callable[[str], Config]  # Takes an image's name, or the SOURCE of a .sqsh or SIF.


def is_file_base(text: str) -> bool:
    return text.startswith("oras://") or text.endswith(FILE_ENDINGS)


def fact_of(config: Config | None, name: str) -> str:
    """Return "user", "workdir", "shell" as JSON, or "env.NAME". An unknown base sets none of them."""
    if name == "shell":
        settings = (json.loads(config.data).get("config") or {}) if config else {}
        return json.dumps(settings.get("Shell") or DEFAULT_SHELL)
    if config is None:
        return ""
    return config.runtime.env.get(name[4:], "") if name.startswith("env.") else str(getattr(config.runtime, name))


class Bases:
    def __init__(self, directory: Path, peek: Peek | None) -> None:
        self.files: dict[str, str] = {}
        self.facts_read: dict[tuple[str, str], str] = {}
        self.warnings: list[str] = []
        self._directory, self._peek = directory, peek
        self._configs: dict[str, Config | None] = {}

    def name(self, text: str, at: Place | None) -> str:
        """Check a base, and return its name for engines. Without `at`, it is from the command line."""
        if not is_file_base(text):
            parse_reference(text, at)
            return text
        if text.startswith("oras://"):
            parse_reference((source := text).removeprefix("oras://"), at)
        elif not Path(source := os.path.normpath((self._directory if at else Path.cwd()) / text)).is_file():
            raise bad_input(f"there is no file {shown(Path(source))}", at)
        stem = re.sub(r"[^a-z0-9]+", "-", Path(text).name.lower())[-60:].strip("-") or "base"
        self.files[name := f"localhost/imgbuild-file/{stem}:{hashlib.sha256(text.encode()).hexdigest()[:8]}"] = source
        return name

    def facts(self, base: Callable[[], str]) -> Names:
        """Return `base` for expressions. Nothing is looked up until one of them reads it."""

        def read(name: str) -> Any:
            if name == "env":
                return _Variables(lambda variable: read(f"env.{variable}"))
            value = self.facts_read[base(), name] = fact_of(self._config(base()), name)
            return json.loads(value) if name == "shell" else value

        return Names("base", dict.fromkeys(("env", "user", "workdir", "shell")), read)

    def _config(self, name: str) -> Config | None:
        if name not in self._configs:
            self._configs[name] = None
            try:
                self._configs[name] = self._peek(self.files.get(name, name)) if self._peek else None
            except Error as error:
                self.warnings.append(f"the base {name} is taken to set no variable, user or workdir: {error.summary}")
        return self._configs[name]


class _Variables(Mapping[str, str]):
    """As in a shell, a variable that is not set is empty."""

    def __init__(self, read: Callable[[str], str]) -> None:
        self._read = read

    def __getitem__(self, name: str) -> str:
        return self._read(name)

    def __iter__(self) -> Iterator[str]:
        raise TypeError("base.env is read by name, as in base.env.PATH")

    def __len__(self) -> int:
        return 1
