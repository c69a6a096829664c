"""The paths and variables of a Launch, from what the user has typed."""

import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from imgbuild import shell
from imgbuild.errors import Place, bad_input
from imgbuild.launch import Bind
from imgbuild.system import places

# Characters that the runtimes' mount options cannot hold. pyxis puts those options into a shell script.
UNMOUNTABLE = re.compile(r"""[,:"'`$\\\x00-\x1f\x7f]""")
# Variables that differ from task to task, and reach the command without --env.
TASK_VARIABLE = re.compile(
    r"SLURM_(PROCID|LOCALID|NODEID|STEP_\w+)|PMIX?_(RANK|SIZE|FD)|ARRAY_TASK_ID|(LOCAL_)?RANK|WORLD_SIZE|MASTER_(ADDR|PORT)"
)


def absolute(path: str | Path) -> Path:
    """Make a path absolute without resolving symlinks, whose targets may differ from node to node."""
    return Path(os.path.normpath(Path(path).absolute()))


@dataclass(frozen=True)
class Paths:
    """What relative paths and ~ mean on the machine that runs the command."""

    directory: Path
    home: Path

    def path(self, given: str | Path) -> Path:
        first, *rest = Path(given).parts or (".",)
        return absolute(self.home.joinpath(*rest) if first == "~" else self.directory / given)

    def pattern(self, given: str | Path) -> str:
        """Like `path`, for a name with sbatch's % patterns. A % in the directory or in the home is escaped."""
        path = self.path(given)
        known = (base for start in (self.directory, self.home) for base in (start, *start.parents))
        base = max((base for base in known if path.is_relative_to(base)), key=lambda base: len(base.parts))
        return str(Path(str(base).replace("%", "%%"), path.relative_to(base)))


def local_paths() -> Paths:
    return Paths(Path.cwd(), places.home())


def inside(path: Path, directory: Path) -> str:
    """Return a path relative to a directory, or "" if it is not in there."""
    spellings = (path, path.parent.resolve() / path.name)
    return next((str(one.relative_to(directory)) for one in spellings if directory in one.parents), "")


def parse_bind(text: str, paths: Paths) -> Bind:
    match = re.fullmatch(r"(?s)(.+?)(?::([^:]+))??(?::(ro|rw))?", text)
    if not match:
        raise bad_input("--bind takes SOURCE[:TARGET][:ro]")
    source = paths.path(match[1])
    target = os.path.normpath(match[2] or source)
    if UNMOUNTABLE.search(target):
        advice = "Write SOURCE:TARGET, with a TARGET that has none; give --bind once for each directory."
        raise bad_input(f"--bind {text}: no runtime can mount on a path with , : $ \\ or a quote", advice=advice)
    if target in ("/", ".") or Path(target).parts[0] in ("..", "~"):
        raise bad_input(f"--bind {text}: the target must be an absolute path, or one inside the working directory")
    if target in ("/tmp_log", "/final_log"):
        raise bad_input(f"--bind {text}: the job itself mounts {target}", advice="--results says where that goes.")
    return Bind(source, target, match[3] == "ro")


def parse_variable(text: str) -> tuple[str, str | None]:
    name, equals, value = text.partition("=")
    if not shell.NAME.fullmatch(name):
        raise bad_input(f'--env takes NAME=VALUE or NAME, and "{name}" is no name')
    return name, value if equals else None


def parse_dotenv(text: str, file: str) -> Iterator[str]:
    """Yield a dotenv file's lines as --env takes them. No error shows a line, which may hold a secret."""
    from dotenv.parser import parse_stream

    for binding in parse_stream(io.StringIO(text)):
        original = binding.original.string
        at = Place(file, binding.original.line + original[: len(original) - len(original.lstrip())].count("\n"))
        if binding.error or "\0" in original or (binding.key is not None and not shell.NAME.fullmatch(binding.key)):
            raise bad_input("--env-file takes lines of NAME=VALUE", at, "Look at the name, and for a missing quote.")
        if binding.key is not None:
            yield binding.key if binding.value is None else f"{binding.key}={binding.value}"
