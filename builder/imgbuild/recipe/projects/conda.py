"""conda's environment files. Only the shape of specs is checked here: the library that reads them is 86 MB."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from imgbuild import shell
from imgbuild.errors import Place, bad_input, shown, suggest
from imgbuild.recipe.document import Items, Node, Table, Text, read_document, read_text

KEYS = ("name", "channels", "dependencies", "prefix", "variables")
_VERSION = r"\(?+(?:[<>!~=]=|[<>=])?+ *+[\w*][\w.*+!]*+\)?+"
SPEC = re.compile(
    rf"(?:\S+::)?(?P<name>\w[\w.+-]*+)(?:(?: ++|(?=[<>!~=]))"
    rf"(?P<version>{_VERSION}(?: *+[,|] *+{_VERSION})*+)(?:[ =]++(?P<build>[\w.*+]++))?)?"
    r" *+(?:\[[^]]*\])?|\w+://\S+",
    re.ASCII,
)
IS_A_LIST = re.compile(r"(?:\s*+#.*+)*+\s*+(?:@EXPLICIT|[\w.-]++=[\w.+!]++=[\w.]++)\s*?$", re.MULTILINE)
# What an export from Windows or macOS has, and Linux has not.
OF_OTHER_SYSTEMS = re.compile(
    r"vc|vc\d+_runtime|vcomp\d+|vs\d+_runtime|ucrt|m2w?(64)?-.*|msys2-.*|libwinpthread|pywin32.*|pywinpty|winpty|win_inet_pton"
    r"|wincertstore|icc_rt|menuinst|(console|powershell)_shortcut|libcxx|appnope|pyobjc.*|python\.app|.*_osx-(64|arm64)"
    r"|tapi|sigtool|cctools|ld64"
)
# These exist for Linux too, under other numbers.
RUNTIMES = re.compile(r"libgfortran\d*|llvm-openmp|intel-openmp|libintl.*|libiconv|_openmp_mutex")


@dataclass
class Environment:
    name: str = ""
    channels: list[Text] = field(default_factory=list)
    specs: list[Text] = field(default_factory=list)
    pip: list[Text] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    explicit: list[Text] = field(default_factory=list)  # The URLs of an @EXPLICIT list.
    foreign: Place | None = None  # What shows that it was exported, with its builds, on Windows or macOS.


def package_name(spec: Text) -> str:
    if not (match := SPEC.fullmatch(spec.strip())):
        advice = "One looks like numpy, python=3.12 or conda-forge::scipy>=1.11. pip's packages go under `pip`."
        raise bad_input(f'"{spec}" is not a conda package', spec.at, advice)
    return (match["name"] or "").lower()


def is_list(path: Path) -> bool:
    """Whether `conda list --export` or `--explicit` has written it."""
    return IS_A_LIST.match(read_text(path)) is not None


def read_environment(path: Path) -> Environment:
    found = _list(path) if is_list(path) else _yaml(path)
    if not found.specs and not found.pip and not found.explicit:
        raise bad_input(f"{shown(path)} names no package")
    has_builds = any(match["build"] for match in map(SPEC.fullmatch, map(str.strip, found.specs)) if match)
    theirs = (spec.at for spec in found.specs if OF_OTHER_SYSTEMS.fullmatch(package_name(spec)))
    found.foreign = (found.foreign if has_builds else None) or next(theirs, None)
    return found


def for_linux(environment: Environment) -> tuple[list[str], list[str]]:
    """Return another system's specs without their builds, and the names of those that Linux has no use for."""
    kept, dropped = [], []
    for spec in environment.specs:
        if OF_OTHER_SYSTEMS.fullmatch(name := package_name(spec)) or RUNTIMES.fullmatch(name):
            dropped.append(name)
        else:
            match = SPEC.fullmatch(spec.strip())
            kept.append(spec.strip()[: match.end("version")] if match and match["build"] else str(spec))
    return kept, dropped


def _list(path: Path) -> Environment:
    found, is_explicit = Environment(), False
    for number, line in enumerate(map(str.strip, read_text(path).split("\n")), 1):
        text = Text(line, Place(shown(path), number, width=len(line), source=line))
        if re.match(r"# platform: (osx|win)", line):
            found.foreign = text.at
        elif line == "@EXPLICIT":
            is_explicit = True
        elif not line or line.startswith("#"):
            continue
        elif is_explicit:
            if not (
                url := re.fullmatch(r"https?://\S+/([\w-]+)/[^/#\s]+\.(conda|tar\.bz2)(#(sha256:)?[0-9a-f]+)?", line)
            ):
                raise bad_input("this is not the URL of a conda package", text.at)
            if not url[1].startswith(("linux-", "noarch")):
                advice = "`conda env export --from-history` writes a file for any system."
                raise bad_input(f"this package is for {url[1]}, and not for Linux", text.at, advice)
            found.explicit.append(Text(re.sub(r"#([0-9a-f]{64})$", r"#sha256:\1", line), text.at))
        elif line.endswith("=pypi_0"):
            found.pip.append(Text("==".join(line.split("=")[:2]), text.at))
        else:
            package_name(text)
            found.specs.append(text)
    return found


def _yaml(path: Path) -> Environment:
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
        elif key == "prefix" and isinstance(node, Text) and re.match(r"\w:|/Users/|/opt/homebrew/", node):
            found.foreign = node.at
        elif key not in KEYS:
            found.warnings.append(f'{key.at}: as in conda, "{key}" is ignored. {suggest(key, KEYS)}')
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
