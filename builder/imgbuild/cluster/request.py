"""A job as the user asked for it, checked, and the same for every scheduler."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from imgbuild import shell
from imgbuild.cluster.image import JobImage
from imgbuild.errors import bad_input

# Characters that the runtimes' mount options cannot hold. pyxis puts those options into a shell script.
UNMOUNTABLE = re.compile(r"""[,:"'`$\\\x00-\x1f]""")
JOB_DIRECTORIES = ("/dataset", "/tmp_log", "/final_log")


@dataclass(frozen=True)
class Bind:
    source: Path
    target: str
    read_only: bool = False

    def option(self, source: str | Path) -> str:
        """Return SOURCE:TARGET[:ro], as the runtimes take it."""
        return f"{source}:{self.target}:ro" if self.read_only else f"{source}:{self.target}"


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
class Request:
    image: JobImage
    runtime: str
    command: tuple[str, ...]
    resources: Resources
    options: tuple[tuple[str, str | None], ...] = ()  # Passed on to the scheduler, as (name, value).
    home: Path | None = None
    stage: Path | None = None
    results: Path | None = None
    binds: tuple[Bind, ...] = ()
    env: tuple[tuple[str, str | None], ...] = ()  # A variable without a value is inherited from the job's environment.
    setup: tuple[str, ...] = ()  # Shell commands for the host.
    keep_caches: bool = False
    results_parent: Path | None = None  # Where the job makes its directory if there is no `results`.

    def __post_init__(self) -> None:
        for bind in self.binds:
            if bind.target.rstrip("/") in JOB_DIRECTORIES[1:]:
                advice = "--results says where that goes."
                raise bad_input(f"--bind {bind.source}: the job itself mounts {bind.target}", advice=advice)

    @property
    def is_array(self) -> bool:
        return self.resources.array is not None or any(name == "-a" for name, _ in self.options)

    def command_with_env(self, *defaults: str) -> list[str]:
        """Prefix the command with `env`, because the runtimes' own options would split or expand the values."""
        settings = [*defaults, *(f"{name}={value}" for name, value in self.env if value is not None)]
        # env would take a program with "=" in its name for one more variable.
        guard = ["sh", "-c", 'exec "$@"', "sh"] if "=" in self.command[0] else []
        return ["env", *settings, *guard, *self.command] if settings else list(self.command)

    @property
    def inherited(self) -> list[str]:
        return [name for name, value in self.env if value is None]


def absolute(path: str | Path) -> Path:
    """Make a path absolute without resolving symlinks, whose targets may differ from node to node."""
    return Path(os.path.normpath(Path(path).absolute()))


def parse_bind(text: str, resolve: Callable[[str], Path] = absolute) -> Bind:
    match = re.fullmatch(r"(?s)(.+?)(?::(/[^:]*))?(?::(ro|rw))?", text)
    if not match:
        raise bad_input("--bind takes SOURCE[:TARGET][:ro]")
    source = resolve(match[1])
    target = match[2] or str(source)
    if UNMOUNTABLE.search(target):
        advice = "Write SOURCE:TARGET, with an absolute TARGET that has none; give --bind once for each directory."
        raise bad_input(f"--bind {text}: no runtime can mount on a path with , : $ \\ or a quote", advice=advice)
    return Bind(source, target, match[3] == "ro")


def parse_variable(text: str) -> tuple[str, str | None]:
    name, equals, value = text.partition("=")
    if not shell.NAME.fullmatch(name):
        raise bad_input(f'--env takes NAME=VALUE or NAME, not "{text}"')
    return name, value if equals else None


def parse_options(words: Sequence[str]) -> tuple[tuple[str, str | None], ...]:
    """Pair each of the scheduler's options with its value, if it has one."""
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
