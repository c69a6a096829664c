"""Quoting for POSIX shells. Every script that imgbuild writes gets its words from here."""

import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def quote(text: str) -> str:
    """`text` as one shell word.

    Apptainer takes `{{ name }}` anywhere in a definition file for a build argument, so no two opening
    braces stay side by side.
    """
    return re.sub(r"\{(?=\{)", "{''", shlex.quote(text))


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def export(name: str, value: str) -> str:
    return f"export {name}={quote(value)}"


def export_default(name: str, value: str) -> str:
    """Set a variable unless it is set already, even to nothing."""
    return f'[ -n "${{{name}+set}}" ] || {export(name, value)}'


def runscript(entrypoint: Sequence[str], cmd: Sequence[str], workdir: str) -> list[str]:
    """The lines of a script that treats its arguments as `docker run` does, and leaves them untouched."""
    # A user's own command starts in the user's directory, as everything does under Apptainer.
    enter = [f"cd {quote(workdir)} || exit"] if workdir not in ("", "/") else []
    if entrypoint:
        default = [f'[ "$#" -gt 0 ] || set -- {join(cmd)}'] if cmd else []
        stay = []
        if enter:  # A tool is given files from the directory in which it is started.
            stay = Path(__file__).with_name("stay.sh").read_text().splitlines()[1:]
            stay.append(f'imgbuild_stay {quote(workdir)} {len(entrypoint)} {join(entrypoint)} "$@"')
        return [*stay, *enter, *default, f'exec {join(entrypoint)} "$@"']
    return ['[ "$#" -eq 0 ] || exec "$@"', *enter, f"exec {join(cmd or ['/bin/sh'])}"]
