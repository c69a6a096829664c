"""The files that a command names."""

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

INTERPRETER = re.compile(
    r"(.*/)?(i?python[\d.]*|pypy3?|torchrun|(ba|da|z|k)?sh|Rscript|julia|perl|ruby|node|lua|octave|pvbatch|pvpython)"
)
SCRIPT_ENDINGS = (".py", ".sh", ".bash", ".R", ".r", ".jl", ".pl", ".rb", ".js", ".lua", ".m", ".ipynb")


@dataclass(frozen=True)
class Named:
    path: str  # As the command has it, relative to the current directory or not.
    is_run: bool  # It is a program or a script, so it cannot be an output.


def named_files(command: Sequence[str]) -> Iterator[Named]:
    """Yield what exists on this machine, also of the words inside a `sh -c`."""
    has_script = is_interpreted = False
    for before, word in itertools.pairwise(("", *command)):
        if before in ("", ";", "&&", "||", "|"):
            has_script = is_interpreted = False
            is_program = True
        else:
            is_program = before in ("exec", "time")
        if is_interpreted and re.fullmatch(r"-[a-z]*c", before) and not has_script:
            has_script = True
            yield from named_files(_split(word))
            continue
        is_module = is_interpreted and before == "-m" and not has_script
        paths = [word.replace(".", "/") + ending for ending in (".py", "/__main__.py")] if is_module else [word]
        path = next(filter(os.path.exists, [*paths, word.partition("=")[2]]), "")
        if path and (not is_program or "/" in path):
            is_run = not has_script and path in paths and Path(path).is_file()
            looks_runnable = path.endswith(SCRIPT_ENDINGS) or os.access(path, os.X_OK)
            follows_option = before.startswith("--") and "=" not in before and not is_interpreted
            is_run &= is_program or bool(INTERPRETER.fullmatch(before)) or (looks_runnable and not follows_option)
            yield Named(path, is_run)
            has_script |= is_run and not INTERPRETER.fullmatch(path)
        has_script |= is_module
        is_interpreted |= bool(INTERPRETER.fullmatch(word))


def _split(line: str) -> list[str]:
    words = shlex.shlex(line.replace("\n", " ; "), posix=True, punctuation_chars=True)
    words.whitespace_split = True
    with contextlib.suppress(ValueError):
        return list(words)
    return []
