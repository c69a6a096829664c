"""A Dockerfile's COPY and ADD as steps."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from imgbuild.errors import bad_input
from imgbuild.init.context import Context
from imgbuild.init.draft import Draft, Translation, as_owner, or_else
from imgbuild.init.instructions import Instruction
from imgbuild.oci.tarball import is_tarball
from imgbuild.plan.patterns import IgnoreLines
from imgbuild.recipe.values import SYMBOLIC_MODE
from imgbuild.shell.expansion import UNKNOWN

FLAGS = ("from", "chmod", "chown", "link", "checksum", "exclude", "parents")


@dataclass(frozen=True)
class CopyTranslator:
    context: Context
    draft: Draft
    expand: Callable[[str], str]
    expand_heredoc: Callable[[str], str]
    source_stage: Callable[[str], str]  # Maps the value of `--from` to a stage of the recipe.

    def steps(self, instruction: Instruction) -> Translation:
        flags = {name: self.expand(value) for name, value in instruction.flags}
        written = instruction.exec_form or instruction.text.split()
        *sources, to = (word if word.startswith("<<") else self.expand(word) for word in written)
        if not sources:
            raise bad_input(f"{instruction.keyword} needs a source and a target", instruction.at)
        target: dict[str, Any] = {"to": (to := or_else(to, "."))}
        target |= {"mode": flags["chmod"]} if "chmod" in flags else {}
        target |= {"owner": as_owner(flags["chown"])} if "chown" in flags else {}
        for name in sorted(flags.keys() - FLAGS):
            yield f"--{name} is left out: `copy` has no such option"
        if not re.fullmatch(rf"[0-7]{{3,5}}|{SYMBOLIC_MODE.pattern}", self.draft.value_of(target.get("mode", "644"))):
            yield f"--chmod={target.pop('mode')} is left out: it is no mode"
        excluded = [self.expand(value) for name, value in instruction.flags if name == "exclude"]
        keeps_parents = flags.get("parents", "false") != "false"
        heredocs = iter(instruction.heredocs)
        for source in sources:
            actual, ignore = self.draft.value_of(source), excluded
            if keeps_parents and not source.startswith("<<"):
                # That is a copy of the directory before "/./", of which only what matches is taken.
                source, _, wanted = source.partition("/./") if "/./" in source else (".", "", source)
                ignore = ["**", f"!{wanted}", *excluded] if posixpath.normpath(wanted).strip("/.") else excluded
            if source.startswith("<<") and (heredoc := next(heredocs, None)):
                text = heredoc.text if heredoc.literal else self.expand_heredoc(heredoc.text)
                more = {key: value for key, value in target.items() if key != "to"}
                yield {"file": {"path": to, "name": heredoc.name, "content": text, **more}}
            elif "from" in flags:
                yield {
                    "copy": {"stage": self.source_stage(flags["from"]), "from": source, **target}
                    | ({"ignore": ignore} if ignore else {})
                }
            elif instruction.keyword == "ADD" and re.match(r"\w+://|git@", actual):
                if "checksum" not in flags or not actual.startswith("http"):
                    yield f"ADD {actual} is left out: add a `fetch` step, which needs its sha256"
                    continue
                if "owner" in target:
                    yield "--chown is left out: `fetch` has no owner, so run chown in a later step"
                sha256, mode = flags["checksum"].removeprefix("sha256:"), target.get("mode", "0600")
                yield {"fetch": {"url": source, "sha256": sha256, "to": to, "mode": mode}}
            else:
                try:
                    yield from self._from_context(source, target, ignore, unpack=instruction.keyword == "ADD")
                except ValueError as error:
                    raise bad_input(str(error), instruction.at) from None

    def _from_context(self, source: str, target: dict[str, Any], ignore: list[str], *, unpack: bool) -> Translation:
        written = self.context.from_recipe(source)
        if UNKNOWN in written:
            yield {"copy": {"from": written}}  # The caller turns this into a remark.
            return
        names = self.context.docker_matches(actual := self.draft.value_of(written))
        archives = [name for name in names if unpack and (file := self.context.file(name)) and is_tarball(file)]
        if not names or not (archives or ignore):
            yield from self.context.steps(written, actual, names, target)
            return
        unpacked = {key: value for key, value in target.items() if key != "mode"} | {"unpack": True}
        lines = IgnoreLines()
        for line in ignore:
            lines.add(self.draft.value_of(line))
        for name in names:
            keys = unpacked if name in archives else target
            if not self.context.file(name):
                keys = keys | ({"ignore": ignore} if ignore else {})
            elif name in archives and ignore:
                yield f"--exclude is left out: it cannot apply to the archive {name}"
            elif lines.ignores(posixpath.basename(name), has_children=False):
                yield f"--exclude matches {name} itself, which Docker's manual leaves out and BuildKit copies"
            yield from self.context.steps(written if name == actual else name, name, [name], keys)
