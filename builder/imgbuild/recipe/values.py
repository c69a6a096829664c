"""Converts expanded values to lists, booleans, modes and paths, and checks them."""

import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from imgbuild.errors import Place, bad_input
from imgbuild.recipe.document import Items, Node, Text
from imgbuild.recipe.expressions import Scope
from imgbuild.recipe.words import BOOLEANS, Word, as_text

SYMBOLIC_MODE = re.compile(r"[ugoa]*([-+=][rwxXst]*)+(,[ugoa]*([-+=][rwxXst]*)+)*")


def flatten(value: Any, at: Place) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from flatten(item, at)
    else:
        yield as_text(value, at)


def split_list(value: Any, at: Place) -> list[str]:
    """A list as it stands, or text split at spaces and at commas that end a word."""
    if isinstance(value, list):
        return [item for item in flatten(value, at) if item]
    return [word for word in re.split(r",?\s+|,$", as_text(value, at)) if word]


def split_option(text: str) -> list[Word]:
    """Split a `--set` value at commas and spaces."""
    return [Word(word) for word in re.split(r"[,\s]+", text) if word]


def placed_words(scope: Scope, node: Node) -> list[Text]:
    """Like `split_list` of an expanded node, with the place of the list item that each word is from."""
    if not isinstance(node, Items):
        return [Text(word, node.at) for word in split_list(scope.value(node), node.at)]
    items = zip(node, scope.value(node), strict=True)
    return [Text(word, item.at) for item, value in items for word in flatten(value, item.at) if word]


def words(scope: Scope, node: Text | Items | None) -> tuple[str, ...]:
    return () if node is None else tuple(map(str, placed_words(scope, node)))


def command(scope: Scope, node: Text | Items) -> tuple[str, ...]:
    """A list of arguments as it stands, or text split as a shell would split it."""
    value = scope.value(node)
    if isinstance(value, list):
        return tuple(one_line(word, node.at, "an argument") for word in flatten(value, node.at))
    text = as_text(value, node.at).strip()
    try:
        lexer = shlex.shlex(text, posix=False, punctuation_chars=True)
        lexer.whitespace_split = True
        if any(set(token) <= set("();<>|&") for token in lexer):
            raise ValueError("it has shell operators, and no shell runs it")
        return tuple(shlex.split(one_line(text, node.at, "a command")))
    except ValueError as error:
        advice = "Write a list, such as [sh, -c, 'first && second']."
        raise bad_input(f"cannot split this into arguments: {error}", node.at, advice) from error


def boolean(text: str, at: Place) -> bool:
    if text.lower() not in BOOLEANS:
        raise bad_input(f'"{text}" is neither true nor false', at)
    return BOOLEANS[text.lower()]


def flag(scope: Scope, node: Text | None, *, default: bool = False) -> bool:
    return default if node is None else boolean(scope.text(node), node.at)


def integer(text: str, at: Place) -> int:
    if not re.fullmatch(r"-?[0-9]{1,18}", text):
        raise bad_input(f'"{text}" is not a whole number', at)
    return int(text)


def file_mode(scope: Scope, node: Text) -> int:
    text = scope.text(node)
    if not (match := re.fullmatch(r"(?:0o?)?([0-7]{3,4})", text)):
        raise bad_input(f'"{text}" is not a file mode', node.at, "A mode is octal, such as 0644 or 755.")
    return int(match[1], 8)


def one_line(text: str, at: Place, what: str) -> str:
    if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", text):
        advice = 'Neither a Dockerfile nor a definition file can carry it. ">-" folds YAML lines into one.'
        raise bad_input(f"{what} cannot hold a line break or a control character", at, advice)
    return text


def image_path(text: str, at: Place, workdir: str) -> str:
    """A path in the image, made absolute."""
    if not text:
        raise bad_input("this path is empty", at)
    if text == "~" or text.startswith("~/"):
        raise bad_input('"~" is not expanded in a path', at, "Write the whole path, such as /root/.bashrc.")
    return "/" + posixpath.normpath(posixpath.join(workdir, one_line(text, at, "a path"))).lstrip("/")


def names_a_directory(text: str) -> bool:
    return text.rpartition("/")[2] in ("", ".", "..")


def check_nesting(relation: str, chain: Sequence[object], entered: object, *, at: Place, limit: int | None) -> None:
    """Reject an addition to a chain of references that would close a cycle or pass the limit."""
    if entered in chain:
        cycle = " -> ".join(map(str, [*chain[chain.index(entered) :], entered]))
        raise bad_input(f"{relation} in a circle: {cycle}", at)
    if len(chain) == limit:
        raise bad_input(f"{relation} deeper than the limit of {limit}", at)
