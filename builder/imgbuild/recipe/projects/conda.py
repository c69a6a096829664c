"""conda's environment.yml. Only the shape of its specs is checked here: the library that reads them is 86 MB."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from imgbuild import shell
from imgbuild.errors import bad_input, shown, suggest
from imgbuild.recipe.document import Items, Node, Table, Text, read_document

KEYS = ("name", "channels", "dependencies", "prefix", "variables")
_VERSION = r"(?:[<>!~=]=|[<>=])? *[\w*][\w.*+!]*"
SPEC = re.compile(
    rf"(?:\S+::)?(?P<name>\w[\w.+-]*)(?:(?: +|(?=[<>!~=]))"
    rf"(?:\(?{_VERSION}\)?(?: *[,|] *\(?{_VERSION}\)?)*)(?:[ =]+[\w.*+]+)?)?"
    r" *(?:\[[^]]*\])?|\w+://\S+",
    re.ASCII,
)


@dataclass
class Environment:
    name: str = ""
    channels: list[Text] = field(default_factory=list)
    specs: list[Text] = field(default_factory=list)
    pip: list[Text] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def package_name(spec: Text) -> str:
    if not (match := SPEC.fullmatch(spec.strip())):
        advice = "One looks like numpy, python=3.12 or conda-forge::scipy>=1.11. pip's packages go under `pip`."
        raise bad_input(f'"{spec}" is not a conda package', spec.at, advice)
    return (match["name"] or "").lower()


def read_environment(path: Path) -> Environment:
    document, problems = read_document(path)
    problems.report()
    if not isinstance(document, Table) or "dependencies" not in document:
        keys = [key for key in document if key not in KEYS] if isinstance(document, Table) else []
        misspelt = next((key for key in keys if suggest(key, ["dependencies"]).startswith("Did")), None)
        advice = 'Did you mean "dependencies"?' if misspelt else "`conda env export --from-history` writes one."
        raise bad_input('this is not a conda environment: it has no "dependencies"', (misspelt or document).at, advice)
    found = Environment()
    for key, node in document.items():
        if key == "name" and isinstance(node, Text):
            found.name = node
        elif key == "channels":
            found.channels = _texts(key, _items(key, node))
        elif key == "dependencies":
            _dependencies(_items(key, node), found)
        elif key == "variables" and node != "":
            found.variables = _variables(node)
        elif key not in KEYS:
            found.warnings.append(f'{key.at}: as in conda, "{key}" is ignored. {suggest(key, KEYS)}')
    if not found.specs and not found.pip:
        raise bad_input(f"{shown(path)} names no package", document.at)
    return found


def _dependencies(items: Iterable[Node], found: Environment) -> None:
    for item in items:
        if isinstance(item, Table) and len(item) == 1:
            [(key, node)] = item.items()
            if key == "pip":
                found.pip += _texts(key, _items(key, node))
                continue
            if selector := re.fullmatch(r"sel\((\w+)\)", key):
                _dependencies([node] if selector[1] in ("linux", "unix") else [], found)
                continue
        if not isinstance(item, Text):
            raise bad_input('a dependency is a package, or "pip:" with a list', item.at)
        package_name(item)
        found.specs.append(item)


def _items(key: Text, node: Node) -> list[Node]:
    if not isinstance(node, Items) and node not in ("", "~", "null"):
        raise bad_input(f'"{key}" takes a list', node.at, 'Start each item with "- ".')
    return list(node) if isinstance(node, Items) else []


def _texts(key: Text, items: Iterable[Node]) -> list[Text]:
    texts = []
    for item in items:
        if not isinstance(item, Text):
            raise bad_input(f'each item of "{key}" is text', item.at, 'Quote a value that holds ": ".')
        texts.append(item)
    return texts


def _variables(node: Node) -> dict[str, str]:
    if not isinstance(node, Table):
        raise bad_input('"variables" takes a mapping, such as {NAME: value}', node.at)
    for name, value in node.items():
        if not shell.NAME.fullmatch(name) or not isinstance(value, Text):
            raise bad_input("a variable has a name of letters, digits and underscores, and text as its value", name.at)
    return {str(name): str(value) for name, value in node.items()}
