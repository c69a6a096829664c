"""A Dockerfile's RUN as a `run` step."""

import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any

from imgbuild import shell
from imgbuild.init.copies import CopyTranslator
from imgbuild.init.draft import Harmless, Translation, as_operand, expression
from imgbuild.init.instructions import HEREDOC, Instruction

SH = ("/bin/sh", "-c")
BASES_SHELL = (expression("base.shell"),)
# One chain of commands, which means the same to `sh -c` and to a step's `bash -e`.
SAME_IN_BASH = re.compile(r"""(?:[\w \t./=:,+@*"'$<>-]|&&)+""", re.ASCII)
OTHER_IN_BASH = re.compile(r"echo -|echo [^&]*\$|\$(?![A-Z_])|\$(BASH|RANDOM|E?UID|HOSTNAME|SHELL|\w+TYPE)|\bsource\b")
SAME_SECRET = re.compile(r"type=secret,id=([\w.-]+)(,(required(=\w+)?|(target|dst)=/run/secrets/\1))*")
SECRET = "pass the secret with `imgbuild build --secret`; it appears in /run/secrets"
MOUNT_KEYS = {"src": "source", "dst": "target", "destination": "target", "readwrite": "rw"}


def run_steps(
    instruction: Instruction, stage_shell: tuple[str, ...], exports: Iterable[str], copies: CopyTranslator
) -> Translation:
    """Translate a RUN. `exports` has a line of shell for each ARG that it sees."""
    mounts = []
    for name, value in instruction.flags:
        for found in _mount(value, copies) if name == "mount" else [f"--{name} is left out: steps have no such option"]:
            yield from [found] if isinstance(found, str) else ()
            mounts += [] if isinstance(found, str) else [found]
    script, words = instruction.text, instruction.exec_form
    interpreter = stage_shell if words is None else SH
    is_sh = interpreter == BASES_SHELL or re.fullmatch(r"(ba|da|a|z)?sh", posixpath.basename(interpreter[0]))
    is_chain = interpreter == SH and SAME_IN_BASH.fullmatch(script) and not OTHER_IN_BASH.search(script)
    plain = words is not None or (is_chain and not instruction.heredocs)
    if words is not None:
        script = shell.join(words)
    elif instruction.heredocs and HEREDOC.fullmatch(script):
        script, end = instruction.heredocs[0].text, instruction.heredocs[0].name
        if shebang := re.match(r"#!\s*(.*)\n", script):
            script = f"exec {shebang[1]} /dev/fd/3 3<<'{end}'\n{script}{end}"
    else:
        script = _with_its_lines(instruction) if is_sh else script
        script += "".join(f"\n{heredoc.text.removesuffix(chr(10))}\n{heredoc.name}" for heredoc in instruction.heredocs)
    reads_profile = any(re.fullmatch(r"-[a-z]*[il][a-z]*|--login", word) for word in interpreter[1:])
    if (start := "".join(f"{line}\n" for line in exports)) and (reads_profile or not is_sh):
        script, plain = f"exec {shell.join([*interpreter, script])}", True
    step: dict[str, Any] = {"run": start + script}
    if not plain:
        step["shell"] = interpreter[0] if interpreter == BASES_SHELL else interpreter
    yield step | ({"mounts": mounts} if mounts else {})


def export(name: str, value: str, *, may_be_unset: bool = False) -> str:
    """Return the line that gives a RUN an ARG. One with no default stays unset while it is empty."""
    operand = match[1] if (match := re.fullmatch(expression(r"(vars\.\w+)"), value)) else as_operand(value)
    if may_be_unset:
        return expression(f'"export {name}=" ~ {operand} | quote if {operand} != "" else ""')
    return f"export {name}={expression(f'{operand} | quote')}"


def _with_its_lines(instruction: Instruction) -> str:
    """Docker joins continued lines before the shell sees them. Keep those that the shell would join in the same way."""
    text, script = instruction.text, ""
    for start, end in itertools.pairwise([0, *instruction.breaks, len(text)]):
        unquoted = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", "x", text[:start])
        if start and not re.search(r"""['"\\`]|(^|[\s;&|(])#""", unquoted) and text[:start].count("'") % 2 == 0:
            script += "\\\n" + re.sub(r"^\t+", lambda tabs: "    " * len(tabs[0]), text[start:end])
        else:
            script += text[start:end]
    return script


def _mount(written: str, copies: CopyTranslator) -> Iterator[dict[str, Any] | str]:
    pairs = (field.partition("=") for field in copies.expand(written).split(","))
    fields = {MOUNT_KEYS.get(key.lower(), key.lower()): value for key, _, value in pairs}
    kind, to, source = fields.get("type", "bind"), fields.get("target", ""), fields.get("source", "")
    mount: dict[str, Any] = {"to": to}
    if kind == "secret":
        yield Harmless(SECRET) if SAME_SECRET.fullmatch(written) else SECRET
    elif not to or kind not in ("bind", "cache", "tmpfs") or (kind == "cache" and "from" in fields):
        yield f"--mount={written} is left out: steps have no such mount"
    elif kind == "bind":
        mount |= {"writable": True} if fields.get("rw", "false") != "false" else {}
        if "from" in fields:
            yield {"stage": copies.source_stage(fields["from"]), "from": source or "/", **mount}
            return
        name = copies.context.from_recipe(source)
        actual = copies.draft.value_of(name)
        for found in copies.context.steps(name, actual, [actual], {"to": to}):
            if isinstance(found, dict) and found["copy"].keys() & {"mode", "preserve"}:
                mount["preserve"] = True
            yield {"from": name, **mount} if isinstance(found, dict) else found
    else:
        yield ({"cache": fields.get("id") or to} if kind == "cache" else {}) | mount
