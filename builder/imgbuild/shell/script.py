"""What a shell script would set and start, worked out by reading it and the files that it sources.

A condition is evaluated if the image's files and variables decide it. Otherwise both branches are followed.
"""

import posixpath
import re
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from imgbuild.oci.files import Files
from imgbuild.shell.expansion import UNKNOWN, expand

MAX_DEPTH = 150
MAX_NODES = 100_000
MAX_VALUE = 20_000
ARGUMENTS = "\0@"  # What "$@" expands to in an entrypoint.
ACTIVATES = re.compile(
    r"(\S*/)?((conda|mamba|micromamba) activate|(module|spack) (load|add|env activate)|ml \w|nvm use|workon |hpcx_load)"
)
# Scripts that are long, and set nothing that a job needs.
NOT_FOLLOWED = re.compile(r"complet|/\.imgbuild/|/00-imgbuild\.sh|/[Mm]odules/init/|/lmod/")
STARTS_A_SERVICE = re.compile(r"(\S*/)?(service \S+ (re)?start|init\.d/\S+ start|sshd|supervisord|start-stop-daemon)\b")
_BARE_VARIABLE = re.compile(rb"""'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#.*|\\.|\$\$|\$([A-Za-z_]\w*)""")
_WHOLE_ARRAY = re.compile(r"\$\{(\w+)\[[@*]\]\}")
_BASH = Language(tree_sitter_bash.language())


@dataclass(frozen=True)
class Event:
    kind: str  # export, alias, activate, eval (of text that is unknown), background or command
    name: str
    value: str
    file: str
    line: int
    root: str  # The outermost file, which sourced the others.

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


@dataclass
class Shell:
    files: Files
    variables: dict[str, str]
    exported: set[str]
    events: list[Event] = field(default_factory=list)
    _functions: dict[str, tuple[Node, str]] = field(default_factory=dict)
    _stack: list[str] = field(default_factory=list)
    _sourced: set[str] = field(default_factory=set)
    _arguments: Sequence[str] = ()
    _depth: int = 0
    _nodes: int = 0
    _all_exported: bool = False

    @classmethod
    def of(cls, files: Files, env: Mapping[str, str], **unexported: str) -> Self:
        return cls(files, {"BASH_VERSION": "5", "BASH": "/bin/bash", **unexported, **env}, set(env))

    def source(self, path: str) -> None:
        """Follow a file, unless it has been sourced before."""
        real = self.files.realpath(path)
        if real not in self._sourced and not NOT_FOLLOWED.search(path) and self.files.is_file(path):
            self._sourced.add(real)
            self.run(self.files.read(path), path, self._arguments)

    def run(self, script: bytes, name: str, arguments: Sequence[str]) -> None:
        # The grammar splits a word such as $A/.b/$C after its second "$", but reads ${A}/.b/${C} right.
        script = _BARE_VARIABLE.sub(lambda found: b"${%s}" % found[1] if found[1] else found[0], script)
        self._call(Parser(_BASH).parse(script).root_node, name, arguments)

    def _call(self, body: Node, file: str, arguments: Sequence[str]) -> None:
        outer, self._arguments = self._arguments, arguments
        self._stack.append(file)
        self._visit(body)
        self._stack.pop()
        self._arguments = outer

    def _lookup(self, name: str) -> str | None:
        if name in ("@", "*"):
            return " ".join(self._arguments)
        if name.isdigit() and name != "0":
            given = self._arguments[int(name) - 1 : int(name)]
            return UNKNOWN if ARGUMENTS in self._arguments else given[0] if given else None
        if name == "BASH_SOURCE":
            return self._stack[-1]
        return self.variables.get(name) if name.isidentifier() else UNKNOWN

    def _word(self, node: Node | None) -> str:
        text = _text(node)
        if len(text) > MAX_VALUE:
            return UNKNOWN
        if node and node.type == "array":
            return " ".join(map(self._word, node.named_children))[:MAX_VALUE]
        word = expand(re.sub(r"^~(?=/|$)", "${HOME}", _WHOLE_ARRAY.sub(r"${\1}", text)), self._lookup)
        return word if len(word) <= MAX_VALUE else UNKNOWN

    def _record(self, kind: str, node: Node, *, name: str | None = None, value: str = "") -> None:
        file, name = self._stack[-1], _text(node) if name is None else name
        line = node.start_point[0] + 1 if file.startswith("/") else 0
        self.events.append(Event(kind, name, value, file=file, line=line, root=self._stack[0]))

    def _visit(self, node: Node) -> bool | None:
        """Follow a statement. Return whether it succeeds, or None if that is unknown."""
        self._nodes += 1
        if self._depth > MAX_DEPTH or self._nodes > MAX_NODES:
            return None
        self._depth += 1
        try:
            return self._statement(node)
        finally:
            self._depth -= 1

    def _statement(self, node: Node) -> bool | None:
        if node.next_sibling and node.next_sibling.type == "&":
            self._record("background", node, name=_text(node).splitlines()[0])
            return None
        match node.type:
            case "command":
                return self._command(node)
            case "variable_assignment":
                self._assign(node)
            case "declaration_command":
                self._declare(node)
            case "function_definition":
                if body := node.child_by_field_name("body"):
                    self._functions[_text(node.child_by_field_name("name"))] = body, self._stack[-1]
            case "test_command":
                return self._test(node.named_children[0]) if node.named_children else None
            case "negated_command":
                return _negated(self._visit(node.named_children[0]))
            case "list":
                return self._list(node)
            case "if_statement":
                self._branches(node)
            case "for_statement":
                self._loop(node)
            case "subshell" | "pipeline" | "comment" | "file_redirect" | "heredoc_redirect" | "string":
                pass
            case _:
                results = [self._visit(child) for child in node.named_children if child.child_count]
                return results[-1] if results else None
        return None

    def _list(self, node: Node) -> bool | None:
        first, stops_at = self._visit(node.named_children[0]), any(child.type == "||" for child in node.children)
        if first == stops_at:
            return first
        second = self._visit(node.named_children[-1])
        return second if first is not None or second == stops_at else None

    def _branches(self, node: Node) -> bool:
        """Follow the branches of an `if`. Return whether one is certain to be taken."""
        holds, in_body = None, False
        for child in node.children:
            if child.type in ("elif_clause", "else_clause"):
                if holds or self._branches(child):
                    return True
            elif child.type in ("then", "else"):
                in_body = True
            elif child.is_named and child.type != "comment" and not in_body:
                holds = self._visit(child)
            elif child.is_named and holds is not False and in_body:
                self._visit(child)
        return bool(holds)

    def _loop(self, node: Node) -> None:
        words = [self._word(child) for child in node.children_by_field_name("value")]
        values = [path for word in words for path in (self.files.glob(word) if "*" in word else [word])]
        for value in values if words else [UNKNOWN]:
            self.variables[_text(node.child_by_field_name("variable"))] = value
            if body := node.child_by_field_name("body"):
                self._visit(body)

    def _test(self, node: Node) -> bool | None:
        parts = [child for child in node.children if child.type != "comment"]
        if node.type == "unary_expression" and _text(parts[0]) == "!":
            return _negated(self._test(parts[-1]))
        if node.type == "binary_expression" and len(parts) == 3 and _text(parts[1]) in ("&&", "-a", "||", "-o"):
            sides, decides = {self._test(parts[0]), self._test(parts[2])}, _text(parts[1]) in ("||", "-o")
            return decides if decides in sides else None if None in sides else not decides
        return self._holds(list(map(self._word, parts if node.type.endswith("_expression") else [node])))

    def _holds(self, words: list[str]) -> bool | None:
        match [] if UNKNOWN in "".join(words) else words:
            case [text] | ["-n", text]:
                return bool(text)
            case ["-z", text]:
                return not text
            case ["-e" | "-r" | "-x" | "-f" | "-s" | "-d" as test, path] if path.startswith("/") or not path:
                node = self.files.find(path)
                return node is not None and (test != "-d" or node.entry.kind == stat.S_IFDIR)
            case [left, "=" | "==" | "!=" as test, right] if not set(right) & set("*?["):
                return (left == right) != (test == "!=")
        return None

    def _assign(self, node: Node) -> None:
        name, value = _text(node.child_by_field_name("name")), self._word(node.child_by_field_name("value"))
        appends = any(child.type == "+=" for child in node.children)
        earlier, is_array = self.variables.get(name, ""), any(child.type == "array" for child in node.children)
        if appends:
            value = f"{earlier} {value}".lstrip() if is_array else earlier + value
        # What replaces a copy of "$@" is the default for when there are no arguments.
        self.variables[name] = earlier if ARGUMENTS in earlier and ARGUMENTS not in value else value
        if name in self.exported or self._all_exported:
            self._record("export", node, name=name, value=self.variables[name])

    def _declare(self, node: Node) -> None:
        exports = re.match(r"export\s+(?!-[fn])|(declare|typeset)\s+-\w*x", _text(node))
        for child in node.named_children:
            name = _text(child.child_by_field_name("name") or child)
            fresh = exports and name not in self.exported
            if exports:
                self.exported.add(name)
            if child.type == "variable_assignment":
                self._assign(child)
            elif fresh and name in self.variables:
                self._record("export", child, name=name, value=self.variables[name])

    def _command(self, node: Node) -> bool | None:
        # The grammar takes a line of several assignments for the start of the next line's command.
        for child in node.named_children:
            if child.type == "variable_assignment" and child.end_point[0] < node.named_children[-1].start_point[0]:
                self._assign(child)
        words = list(map(self._word, [node.child_by_field_name("name"), *node.children_by_field_name("argument")]))
        if words[0] in ("builtin", "command") and len(words) > 1:
            del words[0]
        name, line = words[0], " ".join(words)
        if ACTIVATES.match(line) or words[:2] == ["source", "activate"]:
            self._record("activate", node)
        elif name in (".", "source") and len(words) > 1 and UNKNOWN not in words[1]:
            self.source(posixpath.join(self.variables.get("PWD", "/"), words[1]))
        elif name in (".", "source", "eval") and ARGUMENTS not in line:
            if UNKNOWN in line:
                self._record("eval", node)
        elif name == "alias":
            for alias, text in (word.split("=", 1) for word in words[1:] if "=" in word):
                self._record("alias", node, name=alias, value=text)
        elif name == "set" and len(words) > 1 and re.match(r"[-+]\w*a", words[1]):
            self._all_exported = words[1].startswith("-")
        elif name == "test":
            return self._holds(words[1:])
        elif function := self._functions.pop(name, None):
            self._call(*function, words[1:])
            self._functions.setdefault(name, function)
        else:
            self._record("background" if STARTS_A_SERVICE.match(line) else "command", node, value=line)
        return {"true": True, ":": True, "false": False}.get(name)


def _text(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


def _negated(holds: bool | None) -> bool | None:
    return None if holds is None else not holds
