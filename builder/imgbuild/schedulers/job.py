"""A job as the user asked for it, checked, and the same for every scheduler."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from imgbuild import runtimes
from imgbuild.errors import bad_input
from imgbuild.launch import Launch, Start

Option = tuple[str, str | None]


@dataclass(frozen=True)
class Resources:
    """Named and spelled as sbatch takes them. None leaves the choice to the scheduler."""

    nodes: str | None = None
    ntasks: str | None = None
    cpus_per_task: str | None = None
    mem: str | None = None
    gpus: str | None = None
    time: str | None = None
    partition: str | None = None
    array: str | None = None

    def __post_init__(self) -> None:
        forms = {
            "nodes": (r"[1-9]\d*(-\d+)?", "a number above 0"),
            "ntasks": (r"[1-9]\d*", "a number above 0"),
            "cpus-per-task": (r"[1-9]\d*", "a number above 0"),
            "mem": (r"(?i:\d+([KMGT]B?)?)", "a size such as 500M or 16G"),
            "gpus": (r"([\w.-]+:)?\d+", "a number, or TYPE:NUMBER"),
            "time": (r"(\d+-)?\d+(:\d+){0,2}|(?i:unlimited|infinite)", "minutes, H:MM:SS or DAYS-H"),
            "partition": (r"[^\s\"'\\#]+", "a name"),
            "array": (
                r"\d+(-\d+(:[1-9]\d*)?)?(,\d+(-\d+(:[1-9]\d*)?)?)*(%\d+)?",
                "numbers such as 0-9, 1,4,7 or 0-99%4",
            ),
        }
        for name, value in self.given().items():
            if not re.fullmatch(forms[name][0], value, re.ASCII):
                raise bad_input(f'--{name} takes {forms[name][1]}, not "{value}"')

    def given(self) -> dict[str, str]:
        return {name.replace("_", "-"): value for name, value in vars(self).items() if value is not None}

    @property
    def seconds(self) -> int | None:
        """The time limit, if there is one."""
        if not self.time or not self.time[0].isdigit():
            return None
        days, _, clock = self.time.rpartition("-")
        parts = list(map(int, clock.split(":")))
        units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False)) or None

    @property
    def gpu_count(self) -> int:
        return int((self.gpus or "0").rpartition(":")[2])


@dataclass(frozen=True)
class Job:
    launch: Launch
    runtime: str
    resources: Resources
    options: tuple[Option, ...] = ()  # Passed on to the scheduler.
    name: str = ""  # For the scheduler's lists, unless the user gives another.

    @property
    def start(self) -> Start:
        return runtimes.on_nodes(self.runtime).on_node(self.launch)

    @property
    def is_array(self) -> bool:
        return self.resources.array is not None or self.option("-a") is not None

    def option(self, *names: str) -> str | None:
        """Return the last value that one of these options has, or None if none is given."""
        return next((value or "" for name, value in reversed(self.options) if name in names), None)


def parse_options(words: Sequence[str]) -> tuple[Option, ...]:
    """Pair each of the scheduler's options with its value, if it has one."""
    options: list[Option] = []
    for word in words:
        if "\n" in word:
            raise bad_input("an option for the scheduler cannot hold a line break")
        if match := re.fullmatch(r"((?:--|\+)[\w.-]+)(?:=(.*))?|(-[A-Za-z])(.+)?", word):
            options.append((match[1], match[2]) if match[1] else (match[3], match[4]))
        elif options and options[-1][1] is None:
            options[-1] = options[-1][0], word
        else:
            raise bad_input(f'"{word}" is no option', advice="The command goes after --.")
    return tuple(options)
