"""Steps as plain shell, wherever that means the same as the step. Each function returns None where it would not."""

import re
from collections.abc import Iterable

from imgbuild import plan as p
from imgbuild import shell
from imgbuild.render.instructions import Command

WIDTH = 90
BASH_OR_SH = '"$(PATH=/bin:$PATH; command -v bash || echo /bin/sh)"'

# A small part of the shell's grammar: pipelines of words, with quotes, variables, $(...) and simple redirections.
# Atomic groups keep matching linear. Possessive quantifiers would too, but are faulty in Python 3.11.
_VARIABLE = r"\$(?:[A-Za-z_]\w*|\{[A-Za-z_]\w*(?::?[-+][\w./:$-]*)?\})"
_BARE = rf"[\w@%+=:,./*?-]|(?<= )~|{_VARIABLE}|'[^'\n]*'"
_SUBSTITUTION = rf"\$\((?>(?:{_BARE}| )+)\)"
_WORD = rf'(?>(?:{_BARE}|{_SUBSTITUTION}|"(?>(?:[^"\\$`\n]|\\.|{_VARIABLE}|{_SUBSTITUTION})*)")+)'
_LINE = re.compile(rf"{_WORD}(?>(?:{_WORD}| \\\n|(?<=\s)(?:\||&&)(?= )|[ \t]|[12]?(?:>>?|<)(?:&[12]|(?![<>|])))*)")
_FIRST_WORD = re.compile(r"(?:^|\| |&& |\$\()[\s\\]*(?>(?:\w+=\S*\s[\s\\]*)*)((\S*)[^|&]*)")
# What bash and other shells read differently, or what a Dockerfile or a definition file would take for its own.
_NOT_PORTABLE = re.compile(
    r"\$\{?(BASH\w*|EPOCH\w+|S?RANDOM|E?UID|GROUPS|HOSTNAME|\w+TYPE|SHELL|SHLVL|SECONDS|LINENO|PIPESTATUS|_)\b"
    r"|<<|\{\{|^-|(^|\n)\s*%"
)
# fmt: off
_BUILTINS = {
    ".", ":", "alias", "bind", "break", "builtin", "caller", "case", "command", "compgen", "complete", "continue",
    "coproc", "declare", "dirs", "disown", "do", "done", "elif", "else", "enable", "esac", "eval", "exit", "fi", "for",
    "function", "getopts", "hash", "help", "history", "if", "jobs", "kill", "let", "local", "mapfile", "ml", "module",
    "popd", "pushd", "read", "readarray", "readonly", "return", "select", "set", "shift", "shopt", "source", "then",
    "time", "times", "trap", "type", "typeset", "ulimit", "unalias", "unset", "until", "wait", "while",
}
# fmt: on
_PORTABLE_USES = {
    "echo": r"echo(?! +['\"]?-)[^\\$]*",
    "printf": r"printf +'(?:[^'\\%-]|\\[nt]|%s)(?:[^'\\%]|\\[nt]|%s)*'(?: .*)?",
    "export": r"""export(?: +\w+=(?:[\w./:,+-]*|"[^"]*"|'[^']*'))+ *""",
    "test": r"test +-[defsx] +\S+ *",
    "exec": r"exec +[^-\s].*",
}


def script_commands(script: str) -> tuple[Command, ...] | None:
    """Split a `run` step into commands that do, joined by && in any shell, what `bash -e` does with the script."""
    lines = [line.strip(" \t") for line in re.split(r"(?<!\\)\n", script)]
    lines = [line for line in lines if line and not re.fullmatch("#.*", line)]
    # `bash -e` goes on after a failure to the left of &&, unless that is on the last line.
    if not lines or any("&&" in line for line in lines[:-1]) or not all(map(_is_portable, lines)):
        return None
    return tuple(tuple(row.strip(" \t") for row in line.split(" \\\n")) for line in lines)


def _is_portable(line: str) -> bool:
    if not _LINE.fullmatch(line) or _NOT_PORTABLE.search(line) or re.search(r"\\\n[ \t]*(\\\n|$)", line):
        return False
    return not any(
        name in _BUILTINS or not re.fullmatch(_PORTABLE_USES.get(name, ".*"), command, re.DOTALL)
        for command, name in _FIRST_WORD.findall(line)
    )


def package_commands(step: p.Packages, base: str) -> tuple[Command, ...] | None:
    """Return apt's own commands, if the step or the base's name shows that apt is the package manager."""
    uses_apt = set(dict(step.names)) == {"apt"} or re.search(r"(debian|ubuntu)[^/]*$", base.partition("@")[0])
    if not uses_apt or not (names := step.for_apt):
        return None
    install = "DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends"
    return ("apt-get update",), (install, *rows(names)), ("apt-get clean",), ("rm -rf /var/lib/apt/lists/*",)


def is_stock(base: str) -> bool:
    """Whether this names Debian's or Ubuntu's own image, which has bash and sets neither SHELL nor BASH_ENV."""
    return re.fullmatch(r"([^@]*/)?(debian|ubuntu)([:@][^/]*)?", base) is not None


def rows(words: Iterable[str]) -> Command:
    """Quote words, and wrap them into rows."""
    found = [""]
    for word in map(shell.quote, words):
        if found[-1] and len(found[-1]) + len(word) > WIDTH and not word.startswith("%"):
            found.append("")
        found[-1] += f" {word}" if found[-1] else word
    return tuple(found)


def comment(text: str) -> list[str]:
    """Return text as comment lines. Apptainer would fill in `{{ name }}` even there."""
    return [re.sub(r"\{(?=\{)", "{ ", f"# {line}".rstrip()) for line in text.split("\n") if text]
