"""A job as the user asked for it, checked, and the same for every scheduler."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from imgbuild import shell
from imgbuild.cluster.needs import JobImage
from imgbuild.errors import bad_input

AWKWARD = re.compile(r"""[,:"'`$\\\x00-\x1f]""")
"""What the runtimes' mount options cannot hold. pyxis puts them into a shell script."""
OWN_DIRECTORIES = ("/dataset", "/tmp_log", "/final_log")


@dataclass(frozen=True)
class Bind:
    source: Path
    target: str
    read_only: bool = False


@dataclass(frozen=True)
class Resources:
    """None is left to the scheduler. Names and values are as sbatch takes them."""

    nodes: str | None = None
    ntasks: str | None = None
    cpus_per_task: str | None = None
    mem: str | None = None
    gpus: str | None = None
    time: str | None = None
    partition: str | None = None

    def __post_init__(self) -> None:
        forms = {
            "nodes": (r"[1-9]\d*(-\d+)?", "a number above 0"),
            "ntasks": (r"[1-9]\d*", "a number above 0"),
            "cpus-per-task": (r"[1-9]\d*", "a number above 0"),
            "mem": (r"(?i:\d+([KMGT]B?)?)", "a size such as 500M or 16G"),
            "gpus": (r"([\w.-]+:)?\d+", "a number, or TYPE:NUMBER"),
            "time": (r"(\d+-)?\d+(:\d+){0,2}|(?i:unlimited|infinite)", "minutes, H:MM:SS or DAYS-H"),
            "partition": (r"[^\s\"'\\#]+", "a name"),
        }
        for name, value in self.given().items():
            if not re.fullmatch(forms[name][0], value, re.ASCII):
                raise bad_input(f'--{name} takes {forms[name][1]}, not "{value}"')

    def given(self) -> dict[str, str]:
        return {name.replace("_", "-"): value for name, value in vars(self).items() if value is not None}

    @property
    def seconds(self) -> int | None:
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
class Request:
    image: JobImage
    runtime: str
    command: tuple[str, ...]
    resources: Resources
    options: tuple[tuple[str, str | None], ...] = ()
    """The scheduler's own, each with its value."""
    home: Path | None = None
    stage: Path | None = None
    results: Path | None = None
    binds: tuple[Bind, ...] = ()
    env: tuple[tuple[str, str | None], ...] = ()
    """Without a value, a variable keeps the one that it has in the job."""

    def inside(self, *defaults: str) -> list[str]:
        """The command with its variables. The runtimes' own options for those would split or expand the values."""
        settings = [*defaults, *(f"{name}={value}" for name, value in self.env if value is not None)]
        guard = ["sh", "-c", 'exec "$@"', "sh"] * ("=" in self.command[0])
        return ["env", *settings, *guard, *self.command] if settings else list(self.command)

    @property
    def inherited(self) -> list[str]:
        return [name for name, value in self.env if value is None]


def parse_bind(text: str) -> Bind:
    match = re.fullmatch(r"(?s)(.+?)(?::(/[^:]*))?(?::(ro|rw))?", text)
    if not match:
        raise bad_input("--bind takes SOURCE[:TARGET][:ro]")
    source = absolute(match[1])
    target = match[2] or str(source)
    if AWKWARD.search(target):
        advice = "Write SOURCE:TARGET, with an absolute TARGET that has none; give --bind once for each directory."
        raise bad_input(f"--bind {text}: no runtime can mount on a path with , : $ \\ or a quote", advice=advice)
    if target.rstrip("/") in OWN_DIRECTORIES[1:]:
        raise bad_input(f"--bind {text}: the job itself mounts {target}", advice="--results says where that goes.")
    return Bind(source, target, match[3] == "ro")


def parse_variable(text: str) -> tuple[str, str | None]:
    name, equals, value = text.partition("=")
    if not shell.NAME.fullmatch(name):
        raise bad_input(f'--env takes NAME=VALUE or NAME, not "{text}"')
    return name, value if equals else None


def parse_options(words: Sequence[str]) -> tuple[tuple[str, str | None], ...]:
    options: list[tuple[str, str | None]] = []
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


def absolute(path: str | Path) -> Path:
    """Links stay: on a cluster, what they lead to may differ from node to node."""
    return Path(os.path.normpath(Path(path).absolute()))
