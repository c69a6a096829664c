"""A Dockerfile's COPY and ADD as steps."""

import posixpath
import re
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from imgbuild import shell
from imgbuild.errors import bad_input
from imgbuild.init.copies import Context
from imgbuild.init.draft import CLOSE, EXPRESSION, OPEN, Draft, Steps, Translation
from imgbuild.init.instructions import Instruction
from imgbuild.shell.expansion import UNKNOWN

STEP_KEYS = {"chmod": "mode", "chown": "owner"}
ARCHIVE = "/.imgbuild/archive"


@dataclass(frozen=True)
class CopyTranslator:
    context: Context
    draft: Draft
    expand: Callable[[str, Instruction], str]
    source_stage: Callable[[str], str]
    """Maps the value of `--from` to a stage of the recipe."""

    def steps(self, instruction: Instruction, earlier: Steps) -> Translation:
        flags = {name: self.expand(value, instruction) for name, value in instruction.flags}
        written = instruction.exec_form or instruction.text.split()
        *sources, to = (word if word.startswith("<<") else self.expand(word, instruction) for word in written)
        if not sources:
            raise bad_input(f"{instruction.keyword} needs a source and a target", instruction.at)
        target = {"to": to} | {key: flags[flag] for flag, key in STEP_KEYS.items() if flag in flags}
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
                if "owner" in target:
                    yield "--chown is left out: `file` has no owner"
            elif "from" in flags:
                yield {"copy": {"stage": self.source_stage(flags["from"]), "from": source, **target}}
            elif instruction.keyword == "ADD" and re.match(r"\w+://|git@", actual):
                if "checksum" not in flags or not actual.startswith("http"):
                    yield f"ADD {actual} is left out: add a `fetch` step, which needs its sha256"
                    continue
                sha256, mode = flags["checksum"].removeprefix("sha256:"), target.get("mode", "0600")
                yield {"fetch": {"url": source, "sha256": sha256, "to": to, "mode": mode}}
            else:
                yield from self._from_context(source, target, earlier, unpack=instruction.keyword == "ADD")

    def _from_context(self, source: str, target: dict[str, str], earlier: Steps, *, unpack: bool) -> Translation:
        written = self.context.from_recipe(source)
        if UNKNOWN in written:
            yield {"copy": {"from": written}}  # The caller turns this into a remark.
            return
        actual = self.draft.value_of(written)
        names = [path.as_posix() for path in self.context.matches(actual)]
        archives = [name for name in names if unpack and _is_archive(self.context.recipe_directory / name)]
        if not archives:
            yield from self.context.steps(written, actual, target)
            return
        user = next((step["user"] for step in reversed(earlier) if isinstance(step, dict) and "user" in step), None)
        directory = _quoted(target["to"])
        extract = {"run": f"mkdir -p {directory} && tar -xpf {ARCHIVE} -C {directory} && rm {ARCHIVE}"}
        for name in names:
            if name in archives:
                yield {"copy": {"from": written if name == actual else name, "to": ARCHIVE}}
                yield from [{"user": "root"}, extract, {"user": user}] if user else [extract]
            else:
                yield from self.context.steps(name, name, target)


def _is_archive(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0 and tarfile.is_tarfile(path)


def _quoted(text: str) -> str:
    """Quote text for a shell, and have its expressions quoted when they are evaluated."""
    parts = EXPRESSION.split(text)
    return "".join(
        f"{OPEN}{part} | quote{CLOSE}" if n % 2 else part and shell.quote(part) for n, part in enumerate(parts)
    )
