"""pip's requirements files. `packaging` reads each requirement, as it does for pip."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from imgbuild.errors import Place, bad_input, shown, suggest
from imgbuild.recipe.document import INVISIBLE, Text, read_text
from imgbuild.recipe.files import SourceDirectory

IN_STAGE = "/src/project"  # Where the recipe's directory is while packages are installed.
MAX_NESTING = 30
SHORT = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable", "-i": "--index-url", "-f": "--find-links"}
# pip's options, as uv spells them. Those without a value are in FLAGS.
VALUES = {
    **{name: name for name in ("--extra-index-url", "--find-links", "--no-binary", "--only-binary", "--index-url")},
    "--trusted-host": "--allow-insecure-host",
    "--use-feature": "",
}
FLAGS = {"--no-index": "--no-index", "--pre": "--prerelease=allow", "--prefer-binary": "", "--require-hashes": ""}
IS_PATH = re.compile(r"[./]|file:|[\w.-]+/|[\w.-]+\s*@\s*(file:|\.)|[\w.+-]+\.(whl|zip|tgz|tar(\.\w+)?)$")
PATH = re.compile(
    r"(?:[\w.-]+\s*@\s*)?(?:file:(?://)?)?(?P<path>[^\[;#]+?)"
    r"(?:\[(?P<extras>[^]]*)\])?(?:#.*)?\s*(?P<marker>;.*)?"
)
# What `pip freeze` lists on Windows or macOS, and Linux cannot install.
OTHER_SYSTEMS = {
    "win32": r"pywin32|pypiwin32|pywinpty|windows-curses|winrt-.*|wmi|triton-windows|torch-directml|tensorflow-intel",
    "darwin": r"pyobjc(-.*)?|tensorflow-(macos|metal)|mlx-metal",
}
ON_ANOTHER_MACHINE = re.compile(r"(?:[\w.-]+\s*@\s*)?(?:file:/*)?(?:[A-Za-z]:[\\/]|\\\\|/?Users/|/?private/var/)")
OTHER_KINDS = {
    r"\[[\w.-]+\]$": "This looks like TOML. A pyproject.toml's directory is named with `project`.",
    r"(name|channels|dependencies):": "This looks like a conda environment, which the conda block's `file` reads.",
    r"(?i)(FROM \S|bootstrap:)": "This looks like a Dockerfile or a definition file, which `init --from` translates.",
    r"[\w.-]+=[\w.*]+=\w|@EXPLICIT": "This is conda's syntax, which the conda block's `file` reads.",
    r"[\w.-]+ *= *\d": 'pip pins a version with "==".',
    r"(pip3?|python3? -m pip) install": "Write only the package's name.",
    r"Package +Version": "This is what `pip list` prints. `pip freeze` writes requirements.",
}


@dataclass
class Requirements:
    """What pip is asked for. Its paths are relative to the recipe."""

    directory: SourceDirectory
    lines: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)  # For uv.
    names: set[str] = field(default_factory=set)
    local: list[str] = field(default_factory=list)  # Archives and directories that are dependencies.
    projects: dict[Text, list[str]] = field(default_factory=dict)  # The user's own code, with its extras.
    editable: set[str] = field(default_factory=set)  # Of those.
    warnings: list[str] = field(default_factory=list)
    _open: list[Path] = field(default_factory=list)
    _read: set[tuple[Path, bool]] = field(default_factory=set)

    def relative(self, path: Path, at: Place) -> Text:
        found = self.directory.locate(os.path.relpath(path, self.directory.path), at)
        if not found.exists():
            nearby = [other.name for other in found.parent.glob("*")]
            raise bad_input(f"there is no {shown(found)}", at, suggest(found.name, nearby, "That directory has"))
        return Text(os.path.relpath(found, self.directory.path), at)

    def read_file(self, path: Path, at: Place, *, as_constraints: bool = False) -> None:
        path = self.directory.locate(self.relative(path, at), at)
        if path in self._open:
            raise bad_input(f"{shown(path)} includes itself", at)
        if len(self._open) == MAX_NESTING:
            raise bad_input(f"files include each other deeper than the limit of {MAX_NESTING}", at)
        if (path, as_constraints) in self._read:
            return
        self._read.add((path, as_constraints))
        self._open.append(path)
        self.read(logical_lines(path), path.parent, as_constraints=as_constraints)
        self._open.pop()

    def read(self, lines: Iterable[Text], beside: Path, *, as_constraints: bool = False) -> None:
        for line in lines:
            text = re.sub(r"(^|\s)#.*", "", line).strip()
            if "\0" in text:
                raise bad_input("this line holds a NUL", line.at, "If the file is UTF-16, save it as UTF-8.")
            if ON_ANOTHER_MACHINE.match(re.sub(r"^(-e|--editable)[ =]*", "", text)):
                advice = "Name the package, or a path beside the recipe. `pip list --format=freeze` writes no paths."
                raise bad_input("this is a path on the machine where `pip freeze` ran", line.at, advice)
            requirement, *options = re.split(r"(?:^|\s+)(?=-)", text, maxsplit=1)
            if requirement:
                self._requirement(Text(requirement, line.at), _words(options, line.at), beside, as_constraints)
            else:
                self._options(_words(options, line.at), line.at, beside)

    def _requirement(self, text: Text, options: Sequence[str], beside: Path, as_constraint: bool) -> None:
        line = str(text)
        if IS_PATH.match(text):
            line = self._local(text, beside, editable=False)
        elif not re.match(r"[\w+]+://|\$\{", text):
            self.names.add(package := canonicalize_name((parsed := parse_requirement(text)).name))
            for system, pattern in OTHER_SYSTEMS.items():
                if re.fullmatch(pattern, package) and not parsed.marker and not as_constraint:
                    advice = f"Remove the line, or end it with: ; sys_platform == '{system}'"
                    raise bad_input(f"{package} does not exist for Linux", text.at, advice)
        for name, value in _pairs(options):
            if name == "--hash" and re.fullmatch(r"\w+:[0-9a-fA-F]{32,}", value):
                line += f" --hash={value}"
            elif name in ("--config-settings", "-C") and "=" in value:
                self.options.append(f"--config-settings-package={parse_requirement(text).name}:{value}")
            elif name in (*VALUES, *FLAGS):
                self.warnings.append(f"{text.at}: as in pip, {name} is ignored here. It counts on a line of its own")
            else:
                advice = "A requirement takes --hash=sha256:DIGEST and --config-settings=KEY=VALUE."
                raise bad_input(f'"{name} {value}" cannot follow a requirement', text.at, advice)
        if line:
            (self.constraints if as_constraint else self.lines).append(line)

    def _local(self, text: Text, beside: Path, *, editable: bool) -> str:
        """Return the line for a path, or "" if that is the user's own code."""
        if not (match := PATH.fullmatch(text)):
            raise bad_input(f'"{text}" is not a path', text.at)
        if re.search("/(build_artifacts|conda-bld|croot)/", match["path"]):
            advice = "`pip freeze` writes that in a conda environment. Use `pip list --format=freeze`."
            raise bad_input("this is a directory on the machine that built a conda package", text.at, advice)
        if match["path"].startswith("/"):
            return str(text)  # It is in the image.
        # pip starts at its working directory, which is mostly the project's, and sometimes the file's.
        start = self.directory.path if (self.directory.path / match["path"]).exists() else beside
        path, extras = self.relative(start / match["path"], text.at), re.findall(r"[\w.-]+", match["extras"] or "")
        if (editable or path == ".") and (self.directory.path / path).is_dir():
            self.projects.setdefault(path, []).extend(extras)
            self.editable |= {path} if editable else set()
            return ""
        self.local.append(path)
        marker = f" {match['marker']}" if match["marker"] else ""
        return f"{in_stage(path)}{'[' + ','.join(extras) + ']' if extras else ''}{marker}"

    def _options(self, words: Sequence[str], at: Place, beside: Path) -> None:
        for name, value in _pairs(words):
            if name in FLAGS:
                self.options += filter(None, [FLAGS[name]])
            elif name not in (*VALUES, *SHORT.values()):
                raise bad_input(
                    f'pip has no option "{name}" here', at, suggest(name, [*VALUES, *FLAGS, *SHORT.values()])
                )
            elif not value:
                raise bad_input(f"{name} needs a value", at)
            elif name in ("--requirement", "--constraint"):
                is_constraint = name == "--constraint"
                if "://" in value or value.startswith("/"):  # uv reads these itself, inside the build.
                    self.lines.append(f"{name} {value}")
                else:
                    self.read_file(beside / value, at, as_constraints=is_constraint)
            elif name == "--editable":
                is_remote = re.match(r"\w+\+\w+://", value)
                self.lines += filter(
                    None, [value if is_remote else self._local(Text(value, at), beside, editable=True)]
                )
            elif name == "--find-links" and "://" not in value and not value.startswith("/"):
                self.local.append(path := self.relative(beside / value, at))
                self.options.append(f"{name}={in_stage(path)}")
            elif VALUES[name]:
                values = value.split(",") if name.endswith("-binary") else [value]
                self.options += (f"{VALUES[name]}={one}" for one in values)


def in_stage(path: str) -> str:
    return os.path.normpath(f"{IN_STAGE}/{path}")


def parse_requirement(text: Text) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement as error:
        advice = next((advice for pattern, advice in OTHER_KINDS.items() if re.match(pattern, text)), "")
        if INVISIBLE.search(text):
            advice = "It holds an invisible character, as text from web pages does. Type it again."
        raise bad_input(f"this is not a requirement: {str(error).splitlines()[0]}", text.at, advice) from None


def logical_lines(path: Path) -> Iterator[Text]:
    """Yield the lines, each joined with those that a backslash continues it with."""
    lines = enumerate(read_text(path).split("\n"), 1)
    for number, line in lines:
        at = Place(shown(path), number, width=len(line), source=line)
        while line.endswith("\\") and not line.lstrip().startswith("#"):
            line = line[:-1] + next(lines, (0, ""))[1]
        yield Text(line, at)


def _words(texts: Iterable[str], at: Place) -> list[str]:
    try:
        return [word for text in texts for word in shlex.split(text)]
    except ValueError as error:
        raise bad_input(f"cannot read these options: {error}", at) from None


def _pairs(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each option's long name and its value."""
    rest = iter(words)
    for word in rest:
        name, _, value = (word[:2], "", word[2:]) if word[:2] in SHORT else word.partition("=")
        # As for pip, the start of a name is enough.
        longer = [
            known for known in dict.fromkeys([*VALUES, *FLAGS, *SHORT.values(), "--hash"]) if known.startswith(name)
        ]
        name = SHORT.get(name) or (longer[0] if len(longer) == 1 else name)
        yield name, value if value or name in FLAGS else next(rest, "")
