"""`imgbuild module`: an image, a wrapper for each of some of its programs, and a modulefile, in one directory."""

import os
import posixpath
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from imgbuild.convert.recorded import runtime_of
from imgbuild.convert.stacked import open_parts
from imgbuild.errors import bad_input
from imgbuild.launch import script
from imgbuild.launch.image import LaunchImage, file_name, with_file
from imgbuild.oci.image import DEFAULT_PATH
from imgbuild.progress import Progress
from imgbuild.runtimes.enroot import SKIP_ENTRYPOINT
from imgbuild.sources import Conversion, Source, file_kind
from imgbuild.system import atomic
from imgbuild.system.digests import file_digest

MARK = "# Written by `imgbuild module`."
WRAPPER = Path(__file__).with_name("wrapper.sh")


@dataclass(frozen=True)
class Module:
    name: str
    modulefile: Path
    image: Path
    wrappers: list[Path]


def write_module(
    source: Source, conversion: Conversion, commands: Sequence[str], output: Path, name: str | None, progress: Progress
) -> Module:
    """A module that `output` has is replaced. Its image stays, since a colleague may be running it."""
    if name is not None and not re.fullmatch(r"(?a)\w[\w.+-]*(/\w[\w.+-]*)?", name):
        raise bad_input(f'--name takes NAME or NAME/VERSION, of letters, digits and ".+-", not "{name}"')
    kind = file_kind(source.name) or "sqsh"  # Both Apptainer and enroot run a .sqsh.
    output = output.absolute()
    name = name or file_name(
        Path(source.name).stem if file_kind(source.name) else source.name.rpartition("/")[2].replace(":", "-")
    )
    wrappers = {output / "bin" / posixpath.basename(command): command for command in dict.fromkeys(commands)}
    if len(wrappers) < len(set(commands)):
        raise bad_input("two of the commands have the same name")
    modulefile = output / "modulefiles" / name
    for path in (*wrappers, modulefile):
        if os.path.lexists(path) and not _is_ours(path):
            raise bad_input(
                f"{path} is there already, and imgbuild has not written it",
                advice="Give the module a directory of its own.",
            )
    with conversion.parts(source, kind, progress, whole=True) as parts:
        image = with_file(LaunchImage(kind, parts.lower), parts.lower, thorough=True)
        image.require_shell()
        _check_commands(parts.lower, commands)
        copy = output / "images" / f"{file_digest(parts.lower)[7:23]}.{kind}"
        if not copy.exists():
            _make_directory(copy.parent)
            with progress.task("Copying the image"), parts.lower.open("rb") as original, atomic.replace(copy) as file:
                shutil.copyfileobj(original, file, 1 << 20)
            copy.chmod(0o644)
    _write(copy.with_name("skip-entrypoint.sh"), SKIP_ENTRYPOINT.read_text(), 0o644)
    for path, command in wrappers.items():
        _write(path, _wrapper(image, copy.name, command), 0o755)
    _write(modulefile, _modulefile(name, image), 0o644)
    for path in [*output.glob("bin/*"), *output.glob("modulefiles/**/*")]:
        if path not in (*wrappers, modulefile) and _is_ours(path):
            path.unlink()
    return Module(name, modulefile, copy, list(wrappers))


def _check_commands(image: Path, commands: Sequence[str]) -> None:
    with open_parts(image, None) as files:
        path = runtime_of(files)[0].env.get("PATH", DEFAULT_PATH)
        for command in commands:
            places = [command] if command.startswith("/") else [f"{one}/{command}" for one in path.split(":")]
            if ("/" in command and not command.startswith("/")) or not any(map(files.is_file, places)):
                raise bad_input(
                    f'the image has no program "{command}"', advice=f"Its PATH is {path}. An absolute path works too."
                )


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.read(200)


def _make_directory(path: Path) -> None:
    """Make it and its missing parents world-readable, whatever the umask, since the module is for others."""
    if not path.exists():
        _make_directory(path.parent)
        path.mkdir()
        path.chmod(path.stat().st_mode | 0o755)


def _write(path: Path, text: str, mode: int) -> None:
    _make_directory(path.parent)
    with atomic.replace(path) as file:
        file.write(os.fsencode(text))
    path.chmod(mode)


def _wrapper(image: LaunchImage, file: str, command: str) -> str:
    settings = {"image": file, "command": [command], "mpi": image.mpi or "none", "occupied": list(image.occupied)}
    settings |= {"writable": list(image.writable), "start": script.bundle(WRAPPER.with_name("wrapped.sh"))}
    values = "".join(script.assignment(name, value) for name, value in settings.items())
    return f"#!/bin/bash\n{MARK}\n\n{values}\n{script.bundle(WRAPPER)}"


def _modulefile(name: str, image: LaunchImage) -> str:
    """Environment Modules and Lmod both read Tcl."""
    top = "$ModulesCurrentModulefile"
    for _ in range(2 + name.count("/")):
        top = f"[file dirname {top}]"
    lines = ["#%Module1.0", MARK, f'module-whatis "The programs of the image {name}"', f"prepend-path PATH {top}/bin"]
    lines += [f"setenv SLURM_MPI_TYPE {image.mpi}"] if image.mpi not in (None, "none") else []
    return "\n".join([*lines, ""])
