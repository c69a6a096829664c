"""A Dockerfile's COPY and ADD as steps."""

import posixpath
import re
import tarfile
from collections.abc import Callable
from dataclasses import dataclass

from imgbuild import shell
from imgbuild.errors import bad_input
from imgbuild.init.copies import Context
from imgbuild.init.draft import CLOSE, EXPRESSION, OPEN, Draft
from imgbuild.init.instructions import Instruction
from imgbuild.init.stage import Made, Stage
from imgbuild.shell.expansion import UNKNOWN


@dataclass(frozen=True)
class Adder:
    context: Context
    draft: Draft
    expand: Callable[[str, Instruction], str]
    source_stage: Callable[[str], str]
    """The recipe's stage for what `--from` names."""

    def steps(self, instruction: Instruction, stage: Stage) -> Made:
        flags = {name: self.expand(value, instruction) for name, value in instruction.flags}
        written = instruction.exec_form or instruction.text.split()
        *sources, to = (word if word.startswith("<<") else self.expand(word, instruction) for word in written)
        if not sources:
            raise bad_input(f"{instruction.keyword} needs a source and a target", instruction.at)
        target = {"to": to} | {
            key: flags[flag] for flag, key in (("chmod", "mode"), ("chown", "owner")) if flag in flags
        }
        for name in flags.keys() - {"from", "chmod", "chown", "link", "checksum"}:
            yield f"--{name} is left out: `copy` has no such option"
        if not re.fullmatch(r"[0-7]{3,5}", self.draft.value_of(target.get("mode", "644"))):
            yield f"--chmod={target.pop('mode')} is left out: a mode is octal"
        heredocs = iter(instruction.heredocs)
        for source in sources:
            actual = self.draft.value_of(source)
            if source.startswith("<<") and (heredoc := next(heredocs, None)):
                text = heredoc.text
                if not heredoc.literal:
                    text = re.sub(r"\\\$|\$\w+|\$\{[^}]*\}", lambda found: self.expand(found[0], instruction), text)
                path = posixpath.join(to, heredoc.name) if to.endswith("/") else to
                yield {"file": {"path": path, "content": text} | ({"mode": target["mode"]} if "mode" in target else {})}
                yield from ["--chown is left out: `file` has no owner"] * ("owner" in target)
            elif "from" in flags:
                yield {"copy": {"stage": self.source_stage(flags["from"]), "from": source, **target}}
            elif instruction.keyword == "ADD" and re.match(r"\w+://|git@", actual):
                if "checksum" not in flags or not actual.startswith("http"):
                    yield f"ADD {actual} is left out: add a `fetch` step, which needs its sha256"
                    continue
                sha256, mode = flags["checksum"].removeprefix("sha256:"), target.get("mode", "0600")
                yield {"fetch": {"url": source, "sha256": sha256, "to": to, "mode": mode}}
            else:
                yield from self._from_context(instruction, stage, source, target)

    def _from_context(self, instruction: Instruction, stage: Stage, source: str, target: dict[str, str]) -> Made:
        written, context = self.context.written(source), self.context
        actual = self.draft.value_of(written)
        archives = [path for path in context.matches(actual) if _is_archive(context, path.as_posix())]
        if UNKNOWN in written or instruction.keyword == "COPY" or not archives:
            yield from [{"copy": {"from": written}}] if UNKNOWN in written else context.steps(written, actual, target)
            return
        user = next((step["user"] for step in reversed(stage.steps) if isinstance(step, dict) and "user" in step), None)
        directory = _quoted(target["to"])
        for path in context.matches(actual):
            if path not in archives:
                yield from context.steps(path.as_posix(), path.as_posix(), target)
                continue
            yield {
                "copy": {"from": written if path.as_posix() == actual else path.as_posix(), "to": "/.imgbuild/archive"}
            }
            yield from [{"user": "root"}] * bool(user)
            yield {
                "run": f"mkdir -p {directory} && tar -xpf /.imgbuild/archive -C {directory} && rm /.imgbuild/archive"
            }
            yield from [{"user": user}] * bool(user)


def _is_archive(context: Context, name: str) -> bool:
    path = context.recipe_directory / name
    return path.is_file() and path.stat().st_size > 0 and tarfile.is_tarfile(path)


def _quoted(text: str) -> str:
    parts = EXPRESSION.split(text)
    return "".join(
        f"{OPEN}{part} | quote{CLOSE}" if n % 2 else part and shell.quote(part) for n, part in enumerate(parts)
    )
