"""Why a step has to run, found by comparing a build with the variant's last one. It is the same for every engine."""

import base64
import contextlib
import itertools
import os
import zlib
from collections.abc import Mapping
from pathlib import Path

from imgbuild.errors import Error, shown
from imgbuild.plan import Origin, Plan
from imgbuild.plan.describe import fingerprint
from imgbuild.render.instructions import Copy, Instruction, Program, Source, described
from imgbuild.system import cache


class Reasons:
    def __init__(self, plan: Plan, program: Program, bases: Mapping[str, str], engine: str) -> None:
        """`bases` has a digest of each base's contents."""
        self._key = f"{plan.recipe} {plan.variant} {plan.platform} {engine}"
        self._instructions = {stage.name: list(stage.instructions) for stage in program.stages}
        self._instructions[program.stages[-1].name] += [program.bake, *program.after_bake]
        self._now = {
            stage.name: [stage.parent or bases[stage.base or plan.base], *map(_summary, self._instructions[stage.name])]
            for stage in program.stages
        }
        self._parents = {stage.name: stage.parent for stage in program.stages}
        self._before = cache.read_record("builds", self._key)

    def save(self) -> None:
        if self._now != self._before:
            with contextlib.suppress(Error):
                cache.write_record("builds", self._key, self._now)

    def why(self, stage: str, origin: Origin | None) -> str:
        if not isinstance(self._before, dict):
            return "the cache has no earlier build of this variant"
        if stage not in self._before:
            return "its stage is new"
        parent = self._parents[stage]
        while parent:
            if self._before.get(parent) != self._now[parent]:
                return f"the stage {parent}, which it continues, has changed"
            parent = self._parents[parent]
        if self._before[stage][0] != self._now[stage][0]:
            return "the base has changed"
        instructions, change = self._instructions[stage], None
        end = max(number for number, found in enumerate(instructions, 1) if found.origin == origin)
        for instruction, now, before in zip(
            instructions[:end], self._now[stage][1:], self._padded(stage), strict=False
        ):
            if now != before:
                change = _change(instruction, now, before, origin)
            elif isinstance(instruction, Copy) and instruction.stage and instruction.origin == origin:
                change = f"the stage {instruction.stage} has changed or has run again"
            if change:
                return change
        return "the cache no longer has it"

    def _padded(self, stage: str) -> "itertools.chain[object]":
        return itertools.chain(self._before[stage][1:], itertools.repeat(None))


def _summary(instruction: Instruction) -> list[object]:
    """Return an instruction's digest, and the user's files that it copies. They can be many, so they are packed."""
    files = []
    if isinstance(instruction, Copy) and isinstance(source := instruction.source, Source):
        own = ((path, file) for path, file in source.files if isinstance(file.content, Path))
        files = sorted(f"{file.content!s}\0{source.digests[path][7:23]} {file.traits}\0" for path, file in own)
    return [fingerprint(described(instruction)), _packed("".join(files))]


def _packed(text: str) -> str:
    return base64.b64encode(zlib.compress(os.fsencode(text), 1)).decode() if text else ""


def _files(packed: str) -> dict[str, str]:
    words = iter(os.fsdecode(zlib.decompress(base64.b64decode(packed))).split("\0"))
    return dict(zip(words, words, strict=False))


def _change(instruction: Instruction, now: object, before: object, running: Origin | None) -> str:
    match now, before:
        case [_, str(new_text)], [_, str(old_text)] if new_text and old_text and new_text != old_text:
            new, old = _files(new_text), _files(old_text)
            names = sorted(name for name in {*new, *old} if new.get(name) != old.get(name))
            what = "is new" if names[0] not in old else "has changed"
            if names[0] not in new:
                what = "is now left out" if Path(names[0]).exists() else "is gone"
            others = f", and {len(names) - 1} more differ" if len(names) > 1 else ""
            return f"{shown(Path(names[0]))} {what}{others}"
    if instruction.origin != running and instruction.origin:
        return f"the step at {instruction.origin.at.file}:{instruction.origin.at.line} is new or has changed"
    return "the step is new, or has changed or moved" if running else "the recipe or imgbuild has changed"
