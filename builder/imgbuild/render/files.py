"""The user's files as files of a build context."""

import os
import posixpath
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

from imgbuild import plan as p
from imgbuild.render import plain
from imgbuild.render.instructions import Command, ContextFile, Status

PATHS_PER_COMMAND = 100


def plain_file(path: Path) -> ContextFile:
    return ContextFile(path, executable=bool(path.stat().st_mode & 0o100))


def preserved(paths: Mapping[str, Path], digests: Mapping[str, str]) -> dict[str, ContextFile]:
    """Return files, links and directories as they are. `digests` has those that are known, by the same names."""
    files, first_names = {}, dict[tuple[int, int], str]()
    for name, path in paths.items():
        found = path.lstat()
        status = Status(found.st_mode, int(found.st_mtime), str(path.readlink()) if path.is_symlink() else "")
        if not stat.S_ISREG(found.st_mode):
            files[name] = ContextFile(b"", status=status)
        else:
            first = first_names.setdefault((found.st_dev, found.st_ino), name)
            status = status._replace(target=first if first != name else "")
            files[name] = ContextFile(paths[first], status=status, known_digest=digests.get(name, ""))
    return files


def remake(paths: Mapping[str, Path]) -> Iterator[Command]:
    """Yield the commands that make these symbolic links and directories in the image."""
    for to, path in paths.items():
        yield plain.rows(["mkdir", "-p", posixpath.dirname(to) if path.is_symlink() else to])
        if path.is_symlink():
            yield plain.rows(["ln", "-sfn", "--", str(path.readlink()), to])


def restore_modes(step: p.Copy) -> Iterator[Command]:
    """Yield the commands that give a directory's members the modes that a plain context cannot carry."""
    by_mode: dict[int, list[str]] = {}
    for member in step.members or ():
        if not stat.S_ISLNK(mode := os.lstat(f"{step.source}/{member}").st_mode):
            by_mode.setdefault(stat.S_IMODE(mode), []).append(posixpath.join(step.to, member))
    for mode, targets in by_mode.items():
        yield from for_each(["chmod", f"{mode:05o}"], targets if mode not in (0o644, 0o755) else [])


def for_each(words: list[str], paths: list[str]) -> Iterator[Command]:
    starts = range(0, len(paths), PATHS_PER_COMMAND)
    return (plain.rows([*words, *paths[start : start + PATHS_PER_COMMAND]]) for start in starts)
