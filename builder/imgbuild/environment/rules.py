"""The table in scripts/rules.sh, for code that reads an image without running it."""

import fnmatch
import posixpath
import re

from imgbuild.environment import SCRIPTS

_TABLE = dict(re.findall(r"(?m)^_(\w+)='([^']*)'", (SCRIPTS / "rules.sh").read_text()))
_LAUNCHER = "|".join(_TABLE["launchers"].splitlines())
_BEFORE_ARGUMENTS = re.compile(rf"(?>((([^ ]*/)?({_LAUNCHER})|-[^ ]*|\w+=[^ ]*) )*)")


def _matches(text: str, rule: str) -> bool:
    return any(fnmatch.fnmatchcase(text, pattern) for pattern in _TABLE[rule].split())


def belongs_to_the_shell(name: str) -> bool:
    return _matches(name, "shell_variables")


def is_secret(name: str, value: str) -> bool:
    padded = f"_{name.upper()}_"
    looks_secret = _matches(padded, "secret_names") or _matches(value, "secret_values")
    return looks_secret and not _matches(padded, "not_secret_names")


def is_private(name: str, value: str) -> bool:
    """Whether a report must not show this value."""
    return is_secret(name, value) or _matches(name.upper(), "private_names")


def is_for_writing(name: str) -> bool:
    """Whether a variable's name says that programs write where it points."""
    return _matches(f"_{name.upper()}_", "writing_names")


def is_setting(name: str) -> bool:
    """Whether this entry of a home directory may be a program's settings."""
    return name.startswith(".") and not _matches(name, "not_settings")


def is_cosmetic(program: str) -> bool:
    """Whether an alias that runs this program only suits a terminal, as `ls --color` does."""
    is_system = program.removeprefix("/usr").startswith(("/bin/", "/sbin/"))
    return is_system and _matches(posixpath.basename(program), "cosmetic_programs")


def runs_arguments(command: str, arguments: str) -> bool:
    """Whether a command ends with `arguments`, which stands for "$@", and has only launchers before that."""
    return command.endswith(arguments) and _BEFORE_ARGUMENTS.fullmatch(command.removesuffix(arguments)) is not None


def after_launchers(words: list[str]) -> list[str]:
    """Return the words from the first that is no launcher, option or assignment. A shell counts as a program."""
    for count in range(len(words), 0, -1):
        start = " ".join(word.replace(" ", "_") for word in words[:count]) + " "
        if not re.search(r"(^|[ /])((ba|da|a|k|z)?sh|run) ", start) and _BEFORE_ARGUMENTS.fullmatch(start):
            return words[count:]
    return words
