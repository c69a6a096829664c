"""A Dockerfile's RUN as a `run` step."""

import csv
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
MOUNT_KEYS = {"src": "source", "dst": "target", "destination": "target", "readwrite": "rw"}


class Prelude(str):
    """A line of shell that prepares a step."""


def run_steps(
    instruction: Instruction,
    stage_shell: tuple[str, ...],
    exports: Iterable[str],
    copies: CopyTranslator,
    *,
    has_bash_env: bool,
) -> Translation:
    """Translate a RUN. `exports` has a line of shell for each ARG that it sees."""
    mounts, exports, keys = list[dict[str, Any]](), list(exports), dict[str, Any]()
    for name, value in instruction.flags:
        if name == "mount":
            for found in _mount(value, copies, sum("ssh" in mount for mount in mounts)):
                if isinstance(found, dict):
                    mounts.append(found)
                elif isinstance(found, Prelude):
                    exports.append(found)
                else:
                    yield found
        elif (name, value) == ("network", "none"):
            keys["network"] = value
        elif (name, value) not in (("network", "default"), ("security", "sandbox")):
            yield f"--{name}={value} is left out: steps have no such option"
    script, words = instruction.text, instruction.exec_form
    interpreter = stage_shell if words is None else SH
    is_sh = interpreter == BASES_SHELL or re.fullmatch(r"(ba|da|a|z)?sh", posixpath.basename(interpreter[0]))
    is_chain = interpreter == SH and SAME_IN_BASH.fullmatch(script) and not OTHER_IN_BASH.search(script)
    # A recipe is easier to read without `shell`, but then bash reads BASH_ENV, and sets variables of its own.
    may_be_plain = not (has_bash_env or copies.context.preserve)
    plain = may_be_plain and (words is not None or (is_chain and not instruction.heredocs))
    if words is not None:
        script = shell.join(words) if plain else _exec(words)
    elif instruction.heredocs and HEREDOC.fullmatch(script):
        script, end = instruction.heredocs[0].text, instruction.heredocs[0].name
        if shebang := re.match(r"#!\s*(.*)\n", script):
            script = f"exec {shebang[1]} /dev/fd/3 3<<'{end}'\n{script}{end}"
    else:
        script = _with_its_lines(instruction) if is_sh else script
        script += "".join(f"\n{heredoc.text.removesuffix(chr(10))}\n{heredoc.name}" for heredoc in instruction.heredocs)
    reads_profile = any(re.fullmatch(r"-[a-z]*[il][a-z]*|--login", word) for word in interpreter[1:])
    if (start := "".join(f"{line}\n" for line in exports)) and (reads_profile or not is_sh):
        script, interpreter, plain = _exec([*interpreter, script]), SH, may_be_plain
    step: dict[str, Any] = {"run": start + script}
    if not plain:
        step["shell"] = interpreter[0] if interpreter == BASES_SHELL else interpreter
    yield step | keys | ({"mounts": mounts} if mounts else {})


def _exec(words: Iterable[str]) -> str:
    """Docker runs these words without a shell, so unset the variables that ours has added."""
    return f"unset PWD SHLVL; exec {shell.join(words)}"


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


def _mount(written: str, copies: CopyTranslator, number: int) -> Iterator[dict[str, Any] | str]:
    """Yield mounts, remarks, and lines of shell that must come before the step's own."""
    pairs = (field.partition("=") for field in next(csv.reader([copies.expand(written)]), ()))
    fields = {MOUNT_KEYS.get(key.lower(), key.lower()): value for key, _, value in pairs}
    kind, to, source = fields.get("type", "bind"), fields.get("target", ""), fields.get("source", "")
    mount: dict[str, Any] = {"to": to}
    if fields.keys() & {"uid", "gid"}:
        mount["owner"] = f"{fields.get('uid', 0)}:{fields.get('gid', 0)}"
    if "mode" in fields:
        mount["mode"] = fields["mode"].zfill(3)
    if kind in ("secret", "ssh"):
        yield from _private_mount(kind, fields, mount, number, exactly=copies.context.preserve)
    elif not to or kind not in ("bind", "cache", "tmpfs") or (kind == "cache" and "from" in fields):
        yield f"--mount={written} is left out: steps have no such mount"
    elif kind == "cache":
        # BuildKit keeps a directory for each owner and mode.
        name = "@".join([fields.get("id") or to, *(mount[key] for key in ("owner", "mode") if key in mount)])
        yield {"cache": name} | ({"mode": "0755"} if copies.context.preserve else {}) | mount
    elif kind == "tmpfs":
        yield {"to": to}
    else:
        mount = {"to": to} | ({"writable": True} if fields.get("rw", "false") != "false" else {})
        if "from" in fields:
            yield {"stage": copies.source_stage(fields["from"]), "from": source or "/", **mount}
            return
        name = copies.context.from_recipe(source)
        actual = copies.draft.value_of(name)
        for found in copies.context.steps(name, actual, [actual], {"to": to}):
            if isinstance(found, dict) and found["copy"].keys() & {"mode", "preserve"}:
                mount["preserve"] = True
            yield {"from": name, **mount} if isinstance(found, dict) else found


def _private_mount(
    kind: str, fields: dict[str, str], mount: dict[str, Any], number: int, *, exactly: bool
) -> Iterator[dict[str, Any] | str]:
    """Translate a secret or ssh mount. Every step has the secrets in /run/secrets, so only `exactly` mounts those."""
    if kind == "ssh":
        name = fields.get("id") or "default"
        to, option = mount["to"] or f"/run/buildkit/ssh_agent.{number}", f"--ssh {name}"
        yield {"ssh": name} | ({"mode": "0600"} if exactly else {}) | mount | {"to": to}
    else:
        name = fields.get("source") or fields.get("id") or posixpath.basename(mount["to"])
        to, option = f"/run/secrets/{name}", f"--secret id={name},src=FILE"
        if variable := fields.get("env"):
            yield Prelude(f'[ ! -e {shell.quote(to)} ] || export {shell.quote(variable)}="$(cat {shell.quote(to)})"')
        if (mount["to"] or not variable) and (exactly or mount not in ({"to": ""}, {"to": to})):
            yield {"secret": name} | mount | {"to": mount["to"] or to}
    yield Harmless(f"pass what this mounts with `imgbuild build {option}`")
    if fields.get("required", "false") != "false":
        yield Prelude(f"[ -e {shell.quote(to)} ] || {{ echo {shell.quote(f'this step needs {option}')} >&2; exit 1; }}")
