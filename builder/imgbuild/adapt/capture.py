"""A plan's steps and the baking, carried out in an unpacked image. What they wrote is read back."""

import posixpath
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from imgbuild import environment, shell
from imgbuild.adapt.rootfs import Rootfs, new_rootfs
from imgbuild.convert.merged import MergedFiles
from imgbuild.doctor.image import LOGIN_FILES, ExaminedImage
from imgbuild.doctor.startup import SYSTEM_FILES
from imgbuild.errors import Error
from imgbuild.oci.tar import Entry
from imgbuild.progress import Progress
from imgbuild.render.instructions import Copy, Program, Shell, Source
from imgbuild.runtimes.sandbox import Sandbox, first_working
from imgbuild.system import cache
from imgbuild.system.process import Result

MOUNT_POINTS = "/etc/imgbuild/mount-points"
WRITTEN = (
    *(environment.HOME, "/etc/imgbuild", environment.ALIAS_DIRECTORY, "/var/cache/imgbuild"),
    *("/etc/profile.d/00-imgbuild.sh", "/.singularity.d/env/91-imgbuild.sh"),
)
"""With the start-up files and mount points, all that is kept. What the image's own scripts write is not."""
NEEDED_DIRECTORIES = {"dev": 0o755, "proc": 0o755, "sys": 0o755, "tmp": 0o1777}
PARTIAL_ROUNDS = 3


@dataclass(frozen=True)
class Written:
    mode: int
    content: bytes | None
    """None for a directory."""


def capture(
    image: ExaminedImage,
    files: MergedFiles,
    program: Program,
    env: Mapping[str, str],
    entrypoint: Sequence[str],
    sandboxes: Sequence[Sandbox],
    progress: Progress,
) -> dict[str, Written]:
    """By path. `entrypoint` is the one to bake. The scripts are added to `files`."""
    put = _add_files(files, program)
    command = ["/bin/sh", "-c", _commands(image, program, env, entrypoint)]
    whole: set[str] = set()
    for round_number in range(PARTIAL_ROUNDS + 1):
        with cache.scratch() as scratch, new_rootfs(scratch / "root") as rootfs:
            with progress.task("Unpacking the image") as task:
                rootfs.unpack(files, whole if round_number < PARTIAL_ROUNDS else None, task.advance)
            sandbox = first_working(sandboxes, rootfs.directory)
            with progress.task(f"Baking in a sandbox ({sandbox.name})"):
                result = sandbox.run(rootfs.directory, command)
            if not (missed := rootfs.missed()):
                _check(result)
                return dict(_read_back(image, rootfs, put))
        whole |= missed
        progress.note(f"The start-up files need {', '.join(sorted(missed))}, which was left out for its size")
    raise AssertionError("the last round leaves no file hollow")


def _add_files(files: MergedFiles, program: Program) -> list[str]:
    added: dict[str, tuple[int, bytes]] = {}
    for copy in program.stages[-1].instructions:
        if isinstance(copy, Copy) and isinstance(copy.source, Source):
            for path, file in sorted(copy.source.under(copy.to.rstrip("/")).items()):
                data = file.content.read_bytes() if isinstance(file.content, Path) else file.content
                added[files.real(path)] = copy.mode or 0o644, data
    directories = [Entry(name.encode(), stat.S_IFDIR, mode) for name, mode in NEEDED_DIRECTORIES.items()]
    # Something is mounted on these, so none may be a link.
    directories = [entry for entry in directories if entry.path != b"tmp" or not files.find("/tmp")]
    entries = [Entry(path.encode(), stat.S_IFREG, mode, size=len(data)) for path, (mode, data) in added.items()]
    files.tree.apply([*directories, *entries], [*[None] * len(directories), *(data for _, data in added.values())])
    return list(added)


def _commands(image: ExaminedImage, program: Program, env: Mapping[str, str], entrypoint: Sequence[str]) -> str:
    # Only the caller's own uid exists in the sandbox, so the image's user is played by giving its HOME.
    # user.sh would replace a HOME that is exactly /root.
    variables = {**env, "HOME": image.home + "/" * (image.home == "/root")}
    clean = ["-i", *(f"{name}={value}" for name, value in variables.items() if shell.NAME.fullmatch(name))]
    bake = list(program.bake.argv)
    if "--user" in bake:
        del bake[bake.index("--user") : bake.index("--user") + 2]
    lines = ["set -e", "umask 022", "PATH=/usr/bin:/bin", 'user="$(id -u):$(id -g)"']
    steps = (step for step in program.stages[-1].instructions if isinstance(step, Shell))
    lines += (shell.join(["/bin/sh", "-ec", "\n".join(map(" ".join, step.commands))]) for step in steps)
    if image.files.names(image.runtime.workdir):
        lines.append(f"cd {shell.quote(image.runtime.workdir)}")
    return "\n".join([*lines, f'{shell.join(["env", *clean, *bake])} --user "$user" {shell.join(["--", *entrypoint])}'])


def _check(result: Result) -> None:
    if said := re.search(r"(?m)^imgbuild: (cannot bake.*?)(?:\. (?:Mend it|Use entrypoint).*)?$", result.output):
        advice = "Pass --entrypoint strip." if "the entrypoint" in said[1] else "Mend that file, or pass --no-bake."
        raise Error(said[1], details="\n".join(result.tail.splitlines()[:-1]), advice=advice)
    result.checked("cannot bake the image")


def _read_back(image: ExaminedImage, rootfs: Rootfs, put: list[str]) -> Iterator[tuple[str, Written]]:
    points = [line for _, _, text in rootfs.entries(MOUNT_POINTS) for line in (text or b"").decode().split()]
    for root in (*WRITTEN, *put, *(point for point in points if not image.files.find(point))):
        yield from ((path, Written(mode, content)) for path, mode, content in rootfs.entries(root))
    for name in (*SYSTEM_FILES, *(posixpath.join(image.home, name) for name in (*LOGIN_FILES, ".bashrc"))):
        for path, mode, content in rootfs.entries(name):
            if content is not None and content != image.files.read(path, len(content) + 1):
                yield path, Written(node.entry.mode if (node := image.files.at(path)) else mode, content)
