"""Maps a builder's output to the recipe's steps."""

import re
from collections import defaultdict, deque
from collections.abc import Sequence

from imgbuild.engines.steplog import StepLog, label
from imgbuild.plan import Origin
from imgbuild.progress import Task
from imgbuild.render.context import Context
from imgbuild.render.definition import MARK
from imgbuild.render.dockerfile import Line
from imgbuild.system.process import TAIL_LINES

BUILDKIT_LINE = re.compile(r"#(\d+) (?:\d+\.\d+ )?(.*)")
BUILDKIT_STEP = re.compile(r"\[(?:linux/\S+ )?(\S+) +(\d+)/(\d+)\] ")
BUILDAH_STEP = re.compile(r"\[(\d+)/\d+\] STEP (\d+)/\d+: ")
BUILDAH_FAILURE = re.compile(r'(?i)Error:? .*?building at STEP "(.*?)": ')
APPTAINER_STEP = re.compile(rf"\+ {MARK}(\d+)$")
BUILDKIT_COUNTS = ("RUN", "COPY", "WORKDIR")  # BuildKit numbers only the instructions that change files.
NOISE = re.compile(r"sha256:\w+$|DONE |CACHED|\.\.\.$|ERROR|CANCELED|Error: building at STEP|\+ |FATAL: .*%post")
# What builders print for a step that they take from a cache, their own or a registry's.
BUILDKIT_CACHED = re.compile(r"CACHED|(pulling |extracting )?sha256:")
BUILDAH_CACHED = re.compile(r"--> (Using cache|Cache pulled)|Getting image source signatures")


class Trace:
    """Takes a log line by line. Afterwards `failed` and `tail` describe the step that stopped the build."""

    def __init__(self, context: Context, task: Task, steps: StepLog | None = None) -> None:
        self.context = context
        self._task, self._steps = task, steps
        self._origins: dict[str, Origin | None] = {}
        self._lines: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=TAIL_LINES))
        # The stages of steps that have begun. Each one's next line shows whether it comes from the cache.
        self._undecided: dict[str, str] = {}
        self._current = ""
        self._failed = ""
        self._instructions: dict[str, str] = {}

    @property
    def failed(self) -> Origin | None:
        return self._origins.get(self._failed or self._current)

    @property
    def tail(self) -> str:
        return "\n".join(f"  {line}" for line in self._lines[self._failed or self._current] if line)

    def __call__(self, line: str) -> None:
        stages, origins = self.context.dockerfile.stages, self.context.definition.origins
        if not self._current and (match := BUILDKIT_LINE.fullmatch(line)):
            # Stages run side by side, and each line starts with its step's number.
            key, line = match[1], match[2]
            if (step := BUILDKIT_STEP.match(line)) and step[1] in stages:
                counted = [item for item in stages[step[1]] if item.text.startswith(BUILDKIT_COUNTS)]
                self._begin(key, step[1], counted, len(counted) - 1 - (int(step[3]) - int(step[2])))
                return
            if line.startswith("ERROR") and not self._failed:
                self._failed = key
            if line != "...":
                self._decide(key, cached=BUILDKIT_CACHED.match(line) is not None)
        elif (step := BUILDAH_STEP.match(line)) and int(step[1]) <= len(stages):
            stage = list(stages)[int(step[1]) - 1]
            # A step that runs may print nothing. Only a `COPY --from` may still be waiting, if another stage goes on.
            is_waiting = self._instructions.get(self._current, "").startswith("COPYfrom")
            if self._undecided.get(self._current) == stage or not is_waiting:
                self._decide(self._current, cached=False)
            self._current = step[0]
            self._instructions[step[0]] = _letters(line[step.end() :])
            self._begin(step[0], stage, stages[stage], int(step[2]) - 2)
            return
        elif (step := APPTAINER_STEP.match(line)) and int(step[1]) <= len(origins):
            self._current = step[0]
            self._undecided[step[0]], self._origins[step[0]] = origins[int(step[1]) - 1]
            self._decide(step[0], cached=False)
            return
        else:
            key = self._current
            # buildah runs other stages while a `COPY --from` waits, and may begin one more after a failure.
            if (named := BUILDAH_FAILURE.match(line)) and not self._failed:
                same = (other for other, text in reversed(self._instructions.items()) if text == _letters(named[1]))
                self._failed = next(same, "")
            self._decide(key, cached=BUILDAH_CACHED.match(line) is not None)
        self._task.output(line)
        if key and not NOISE.match(line):
            self._lines[key].append(line)

    def _begin(self, key: str, stage: str, lines: Sequence[Line], position: int) -> None:
        line = lines[position] if 0 <= position < len(lines) else Line("")
        if key not in self._origins and line.text.startswith(("RUN", "COPY")):
            self._undecided[key] = stage
            self._task.output(label(line.origin))
        self._origins[key] = line.origin

    def _decide(self, key: str, *, cached: bool) -> None:
        if (stage := self._undecided.pop(key, None)) and not cached and self._steps:
            self._steps.running(stage, self._origins[key])


def _letters(instruction: str) -> str:
    """Drop all punctuation, since buildah quotes an instruction differently when it reports a failure."""
    return re.sub(r"\W", "", instruction)
