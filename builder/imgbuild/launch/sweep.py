"""`--sweep`: a grid of values, with one task of an array for each point. The last name changes fastest."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from imgbuild.errors import bad_input

RANGE = re.compile(r"(?a)(-?\d{1,9})\.\.(-?\d{1,9})")
MAX_TASKS = 4_000_000  # No Slurm takes more.
MAX_VALUES = 10_000  # A job's script lists them.


@dataclass(frozen=True)
class Sweep:
    axes: dict[str, list[str]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return math.prod(map(len, self.axes.values()))

    def values(self, task: int) -> dict[str, str]:
        found = {}
        for name, values in reversed(self.axes.items()):
            task, position = divmod(task, len(values))
            found[name] = values[position]
        return dict(reversed(found.items()))

    def words(self) -> list[str]:
        """For sweep.sh: each name and its count, and then each of its values as text and as JSON."""
        return [
            word
            for name, values in self.axes.items()
            for word in (name, str(len(values)), *(form for value in values for form in (value, json.dumps(value))))
        ]


def parse_sweep(texts: Sequence[str], command: Sequence[str]) -> Sweep:
    axes: dict[str, list[str]] = {}
    for text in texts:
        name, equals, items = text.partition("=")
        if not equals or not re.fullmatch(r"(?a)[A-Za-z_][\w-]*", name):
            raise bad_input(f'--sweep takes NAME=A,B or NAME=0..4, not "{text}"')
        if name in axes:
            raise bad_input(f"--sweep has {name} twice", advice="List all its values in one option.")
        if not any(f"{{{name}}}" in word for word in command):
            advice = f"Write {{{name}}} where its value goes, as in: -- python train.py --{name} {{{name}}}"
            raise bad_input(
                f"the command has no {{{name}}}, so every value of --sweep {name} would do the same", advice=advice
            )
        axes[name] = [value for item in items.split(",") for value in _values(name, item)]
    if (sweep := Sweep(axes)).size > MAX_TASKS or sum(map(len, axes.values())) > MAX_VALUES:
        raise bad_input(
            f"this sweep is over the limit of {MAX_VALUES:,} values or {MAX_TASKS:,} tasks", advice="Split it."
        )
    return sweep


def _values(name: str, item: str) -> list[str]:
    if not item:
        raise bad_input(f"--sweep {name} has an empty value", advice="Leave out the extra comma.")
    if not (ends := RANGE.fullmatch(item)):
        if re.fullmatch(r"[\d.e-]*\d\.\.[\d.e-]+", item):
            raise bad_input(f'--sweep {name}: a range is two whole numbers, not "{item}"', advice="List the values.")
        return [item]
    first, last = int(ends[1]), int(ends[2])
    step, width = 1 if first <= last else -1, len(ends[1]) if re.match(r"0\d", ends[1]) else 0
    return [str(number).zfill(width) for number in range(first, last + step, step)[: MAX_VALUES + 1]]
