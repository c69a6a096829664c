"""Says which steps came from the cache and which ran, in the recipe's order, whatever order an engine reports in."""

import itertools
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from imgbuild.errors import hidden
from imgbuild.plan import Origin, verbs
from imgbuild.progress import Progress
from imgbuild.render.instructions import Copy, Exec, Program

MAX_SOURCE = 80


@dataclass
class StepFailed(Exception):
    origin: Origin | None
    output: str  # Its end, indented.


class StepLog:
    """A step is its origin, and baking has none. `why` takes a stage's name and a step, and says why it must run."""

    def __init__(self, program: Program, progress: Progress, why: Callable[[str, Origin | None], str]) -> None:
        self._progress, self._why = progress, why
        self._lock = threading.Lock()
        self._with_a_run: set[str] = set()
        self._unreported: dict[str, list[Origin | None]] = {}
        for stage in program.used_stages():
            origins = (found.origin for found in stage.instructions if isinstance(found, Copy | Exec))
            # That step is in every recipe's build, and seldom does anything.
            listed = (origin for origin in origins if not origin or origin.at.source != verbs.LABEL)
            self._unreported[stage.name] = [origin for origin, _ in itertools.groupby(listed)]

    def running(self, stage: str, origin: Origin | None) -> None:
        """Report a step that runs. Those before it that have not been reported came from the cache."""
        with self._lock:
            if origin not in (waiting := self._unreported.get(stage, [])):
                return
            position = waiting.index(origin)
            self._cached(waiting[:position])
            del waiting[: position + 1]
            self._progress.note(f"  running  {label(origin)}")
            if stage not in self._with_a_run:
                self._with_a_run.add(stage)
                self._progress.note(f"           because {self._why(stage, origin)}")

    def finish_stage(self, stage: str) -> None:
        with self._lock:
            self._cached(self._unreported.pop(stage, []))

    def finish(self) -> None:
        for waiting in self._unreported.values():
            self._cached(waiting)

    def _cached(self, origins: Sequence[Origin | None]) -> None:
        for block, group in itertools.groupby(origins, lambda origin: origin and origin.block):
            steps = list(group)
            lines = [f"{len(steps)} steps of the block {block}"] if block and len(steps) > 1 else map(label, steps)
            for line in lines:
                self._progress.note(f"  cached   {line}")


def label(origin: Origin | None) -> str:
    if origin is None:
        return "baking"
    # A bundled step that is mostly expressions, or that calls a script, says more by its comment.
    comment, text = origin.comment.partition("\nhadolint ")[0], origin.at.source
    if origin.used_at and comment and "\n" not in comment and ("${{" in text or " /src/" in text):
        text = comment
    text = re.sub(r"\$\{\{.*?(\}\}|$)", "...", text)
    source = "".join(filter(str.isprintable, hidden(text).strip()))
    shortened = source if len(source) <= MAX_SOURCE else f"{source[: MAX_SOURCE - 3]}..."
    return f"{origin.at.file.rpartition('/')[2]}:{origin.at.line}  {shortened}"
