"""A definition file's %environment, which Apptainer runs at every start, split by when each part can be known."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import tree_sitter_bash
from tree_sitter import Language, Parser

from imgbuild.shell import quote
from imgbuild.shell.expansion import INHERITED, UNKNOWN, Lookup, additions, expand

_WORD = r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|\$\{[^}]*\}|[^\s;&|"'\\])*"""
_ASSIGNMENT = re.compile(rf"([A-Za-z_]\w*)=({_WORD})", re.DOTALL)
_ASSIGNMENTS = re.compile(rf"export(\s+[A-Za-z_]\w*(={_WORD})?)+|[A-Za-z_]\w*={_WORD}", re.DOTALL)
_EXPORT = re.compile(r"\bexport\s((?:\\\n|.)*)")
_ACTIVATES = re.compile(r"(?m)(^|then|&&|;)\s*(\.|source|eval|(\S*/)?(conda|mamba|micromamba|module|spack|ml))\s")
_OF_THE_JOB = re.compile(r"\$\{?(SLURM|PBS|LSB|_CONDOR)_")
# What differs from one start to the next, even where the image has a value for it.
_OF_THE_RUN = re.compile(r"HOME|USER|PWD|HOSTNAME|UID|TMPDIR")


@dataclass
class Environment:
    assignments: list[dict[str, str]] = field(default_factory=list)  # Each may depend on those before it.
    activation: str = ""  # Commands that source other scripts, and what depends on those. Baking can capture it.
    dynamic: str = ""  # What depends on the job, the user or the directory.

    @staticmethod
    def at_every_start(script: str) -> str:
        """Return a script for /etc/imgbuild/env.d. Nested shells read that again, and dash has no `source`."""
        done = f"IMGBUILD_DONE_{hashlib.sha256(script.encode()).hexdigest()[:8]}"
        posix = re.sub(r"(?m)^(\s*)source ", r"\1. ", script)
        return f'if [ -z "${{{done}-}}" ]; then\nexport {done}=1\n{posix}\nfi\n'


def split_environment(script: str, in_image: Lookup) -> Environment:
    """`in_image` gives a value from before the script, or None. A search path's earlier value is INHERITED."""
    found, known, varying = Environment(), dict[str, str](), set[str]()
    activation, dynamic, local = list[str](), list[str](), dict[str, str]()
    exported = set(re.findall(r"\w+", " ".join(_ASSIGNMENT.sub(r"\1", line) for line in _EXPORT.findall(script))))

    def value_of(assigned: str, word: str) -> str:
        def lookup(name: str) -> str:
            if name in varying or (name not in known and _OF_THE_RUN.fullmatch(name)):
                return UNKNOWN
            if name == assigned and name.endswith("PATH"):
                return INHERITED
            value = known.get(name, in_image(name))
            return UNKNOWN if value is None or INHERITED in value else value

        value = UNKNOWN if re.search(r"(^|:)~", word) else expand(word, lookup)
        return value if INHERITED not in value or additions(value) is not None else UNKNOWN

    for text in _statements(script):
        pairs = _ASSIGNMENT.findall(text)
        is_varying = varying & set(re.findall(r"\w+", text)) or _OF_THE_JOB.search(text)
        values = {name: value_of(name, word) for name, word in pairs} if _ASSIGNMENTS.fullmatch(text) else None
        is_fixed = values is not None and not is_varying and UNKNOWN not in "".join(values.values())
        if is_fixed and values is not None and not activation:
            known |= values
            own = {
                name: value for name, value in values.items() if name in exported or in_image(name) or name == "PATH"
            }
            found.assignments += [own] if own else []
            local |= {name: value for name, value in values.items() if name not in own}
        elif is_fixed or (_ACTIVATES.search(text) and not is_varying):
            known |= values or {}
            activation.append(text)
        else:
            varying.update(name for name, _ in pairs)
            dynamic.append(text)
    start = [f"{name}={quote(value.replace(INHERITED, ''))}" for name, value in local.items()]
    found.activation, found.dynamic = ("\n".join([*start, *part]) if part else "" for part in (activation, dynamic))
    return found


def _statements(script: str) -> Iterator[str]:
    """What cannot be parsed is one statement."""
    nodes = Parser(Language(tree_sitter_bash.language())).parse(data := script.encode()).root_node
    if nodes.has_error:
        yield from filter(None, [script.strip()])
        return
    for node in nodes.named_children:
        if node.type != "comment":
            text = data[node.start_byte : node.end_byte].decode()
            yield f"{text} &" if node.next_sibling and node.next_sibling.type == "&" else text
