"""The recipe that `imgbuild init` writes."""

from __future__ import annotations

import re
from pathlib import Path

from imgbuild import atomic
from imgbuild.errors import bad_input


def write_starter(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise bad_input(f"{path} exists already", advice="Remove it, or name another file with --recipe.")
    name = re.sub(r"[^a-z0-9]+", "-", path.resolve().parent.name.lower())[:60].strip("-") or "myimage"
    text = Path(__file__).with_name("starter.yaml").read_text("utf-8")
    with atomic.replace(path) as file:
        file.write(text.replace("myimage".ljust(25), name.ljust(25), 1).encode())
