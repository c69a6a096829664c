"""Files from a build context, and a Dockerfile's COPY and ADD, as steps."""

import functools
import os
import posixpath
import re
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from imgbuild import shell
from imgbuild.errors import bad_input
from imgbuild.init.draft import EXPRESSION, Draft, Harmless, Steps, Translation, expression
from imgbuild.init.instructions import Instruction
from imgbuild.recipe.ignored import Rule, docker_rules
from imgbuild.shell.expansion import UNKNOWN

STEP_KEYS = {"chmod": "mode", "chown": "owner"}
ARCHIVE = "/.imgbuild/archive"


@dataclass(frozen=True)
class Context:
    directory: Path
    recipe_directory: Path

    def from_recipe(self, source: str) -> str:
        """Make a source relative to the recipe. As in `docker build`, "/" and ".." stay inside the context."""
        inside = posixpath.normpath(f"/{source}").lstrip("/")
        return posixpath.normpath(posixpath.join(os.path.relpath(self.directory, self.recipe_directory), inside))

    def matches(self, pattern: str) -> list[str]:
        """Expand a glob. It and its matches are relative to the recipe."""
        root = self.recipe_directory
        if os.path.lexists(root / pattern) or not _is_glob(pattern):
            return [str(Path(pattern))]
        return [os.path.relpath(path, root) for path in sorted(root.glob(pattern))]

    def steps(self, written: str, actual: str, target: dict[str, str]) -> Translation:
        """Copy `written`, which is `actual` once its vars are filled in. `target` has the step's other keys."""
        found = self.matches(actual)
        paths = [self.recipe_directory / name for name in found]
        plain_files = all(path.is_file() and _usual_mode(path) for path in paths)
        keeps_pattern = plain_files and target["to"].endswith(("/", ".")) and not _is_glob(str(Path(actual).parent))
        if not found:
            yield Harmless(f"{actual} matches nothing in the context, so it is left out")
        elif found == [str(Path(actual))] or keeps_pattern:
            yield from self._step(written, paths[0], target)
        else:
            # A recipe's pattern would keep the names of the directories that it matches.
            for name, path in zip(found, paths, strict=True):
                yield from self._step(name, path, target)

    def _step(self, written: str, path: Path, target: dict[str, str]) -> Translation:
        if not path.exists():
            yield f"there is no {os.path.relpath(path)}; --context names the directory that the file is built in"
        elif "mode" not in target and path.is_file() and not _usual_mode(path):
            target = target | {"mode": f"{stat.S_IMODE(path.stat().st_mode):04o}"}
        elif "mode" not in target and (
            odd := next((p for p in self._sent(path.rglob("*")) if not _usual_mode(p)), None)
        ):
            yield f"a copied directory's files get mode 0644 or 0755, and {os.path.relpath(odd)} has another"
        if any(self._sent(path.glob(".git/*"))):
            yield "a directory is copied without .git"
        yield {"copy": {"from": written, **target}}

    def _sent(self, paths: Iterable[Path]) -> Iterator[Path]:
        """Leave out what .dockerignore does."""
        return (path for path in paths if not any(rule(Path(os.path.normpath(path)), False) for rule in self._rules))

    @property
    def reads_dockerignore(self) -> bool:
        """Whether a build of the recipe finds the context's .dockerignore."""
        return self.recipe_directory.is_relative_to(self.directory)

    @functools.cached_property
    def _rules(self) -> list[Rule]:
        return docker_rules(self.directory) if self.reads_dockerignore else []


def _is_glob(text: str) -> bool:
    return any(mark in text for mark in "*?[")


def _usual_mode(path: Path) -> bool:
    return path.is_symlink() or ".git" in path.parts or stat.S_IMODE(path.stat().st_mode) in (0o644, 0o755)


@dataclass(frozen=True)
class CopyTranslator:
    context: Context
    draft: Draft
    expand: Callable[[str], str]
    source_stage: Callable[[str], str]  # Maps the value of `--from` to a stage of the recipe.

    def steps(self, instruction: Instruction, earlier: Steps) -> Translation:
        flags = {name: self.expand(value) for name, value in instruction.flags}
        written = instruction.exec_form or instruction.text.split()
        *sources, to = (word if word.startswith("<<") else self.expand(word) for word in written)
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
                    text = re.sub(r"\\\$|\$\w+|\$\{[^}]*\}", lambda found: self.expand(found[0]), text)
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
        names = self.context.matches(actual)
        files = {name: path for name in names if unpack and (path := self.context.recipe_directory / name).is_file()}
        archives = [name for name, path in files.items() if path.stat().st_size and tarfile.is_tarfile(path)]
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


def _quoted(text: str) -> str:
    """Quote text for a shell, and have its expressions quoted when they are evaluated."""
    parts = enumerate(EXPRESSION.split(text))  # Every second part is an expression.
    return "".join(expression(f"({part}) | quote") if n % 2 else shell.quote(part) for n, part in parts if part)
