"""Maps a builder's output to the recipe's steps."""

import re
from collections import defaultdict, deque

from imgbuild.plan import Origin
from imgbuild.progress import Task
from imgbuild.render.context import Context
from imgbuild.render.definition import MARK
from imgbuild.system.process import TAIL_LINES

BUILDKIT_LINE = re.compile(r"#(\d+) (?:\d+\.\d+ )?(.*)")
BUILDKIT_STEP = re.compile(r"\[(?:linux/\S+ )?(\S+) +(\d+)/(\d+)\] ")
BUILDAH_STEP = re.compile(r"\[(\d+)/\d+\] STEP (\d+)/\d+: ")
BUILDAH_FAILURE = re.compile(r'(?i)Error:? .*?building at STEP "(.*?)": ')
APPTAINER_STEP = re.compile(rf"\+ {MARK}(\d+)$")
BUILDKIT_COUNTS = ("RUN", "COPY", "WORKDIR")  # BuildKit numbers only the instructions that change files.
NOISE = re.compile(r"sha256:\w+$|DONE |CACHED|\.\.\.$|ERROR|CANCELED|Error: building at STEP|\+ |FATAL: .*%post")


class Trace:
    """Takes a log line by line. Afterwards `failed` and `tail` describe the step that stopped the build."""

    def __init__(self, context: Context, task: Task) -> None:
        self._context = context
        self._task = task
        self._origins: dict[str, Origin | None] = {}
        self._lines: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=TAIL_LINES))
        self._announced: Origin | None = None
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
        stages = self._context.dockerfile.stages
        if not self._current and (match := BUILDKIT_LINE.fullmatch(line)):
            # Stages run side by side, and each line starts with its step's number.
            key, line = match[1], match[2]
            if (step := BUILDKIT_STEP.match(line)) and step[1] in stages:
                counted = [item for item in stages[step[1]] if item.text.startswith(BUILDKIT_COUNTS)]
                position = len(counted) - 1 - (int(step[3]) - int(step[2]))
                self._begin(key, counted[position].origin if 0 <= position < len(counted) else None)
                return
            if line.startswith("ERROR") and not self._failed:
                self._failed = key
        elif (step := BUILDAH_STEP.match(line)) and int(step[1]) <= len(stages):
            lines, position = list(stages.values())[int(step[1]) - 1], int(step[2]) - 2
            self._current = step[0]
            self._instructions[step[0]] = _letters(line[step.end() :])
            self._begin(step[0], lines[position].origin if 0 <= position < len(lines) else None)
            return
        elif (step := APPTAINER_STEP.match(line)) and int(step[1]) <= len(self._context.definition.origins):
            self._current = step[0]
            self._begin(step[0], self._context.definition.origins[int(step[1]) - 1])
            return
        else:
            key = self._current
            # buildah runs other stages while a `COPY --from` waits, and may begin one more after a failure.
            if (named := BUILDAH_FAILURE.match(line)) and not self._failed:
                same = (other for other, text in reversed(self._instructions.items()) if text == _letters(named[1]))
                self._failed = next(same, "")
        self._task.output(line)
        if key and not NOISE.match(line):
            self._lines[key].append(line)

    def _begin(self, key: str, origin: Origin | None) -> None:
        if key not in self._origins and origin and origin != self._announced:
            self._announced = origin
            self._task.detail(f"{origin.at.file.rpartition('/')[2]}:{origin.at.line}  {origin.at.source.strip()}")
        self._origins[key] = origin


def _letters(instruction: str) -> str:
    """Drop all punctuation, since buildah quotes an instruction differently when it reports a failure."""
    return re.sub(r"\W", "", instruction)
