"""Runs a plan's steps and the baking in an unpacked image, and reads back what they wrote."""

import contextlib
import os
import posixpath
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from imgbuild import environment, shell
from imgbuild.adapt.rootfs import Rootfs
from imgbuild.convert.merged import MergedFiles
from imgbuild.doctor.image import LOGIN_FILES, ExaminedImage
from imgbuild.doctor.startup import SYSTEM_FILES
from imgbuild.errors import Error
from imgbuild.oci.merge import Node
from imgbuild.oci.tar import Entry
from imgbuild.progress import Progress
from imgbuild.render.instructions import Copy, Program, Shell, Source
from imgbuild.runtimes.sandbox import ASK_THE_ADMINISTRATOR, Sandbox
from imgbuild.sandbox.namespace import Request
from imgbuild.system import local
from imgbuild.system.process import Result

MOUNT_POINTS = "/etc/imgbuild/mount-points"
# Only these, the start-up files and the mount points are read back. What the image's own scripts write is dropped.
KEPT_PATHS = (
    *(environment.HOME, "/etc/imgbuild", environment.ALIAS_DIRECTORY, "/var/cache/imgbuild"),
    *("/etc/profile.d/00-imgbuild.sh", "/.singularity.d/env/91-imgbuild.sh"),
)
PARTIAL_ROUNDS = 3
TIMEOUT_SECONDS = 600


class Written(NamedTuple):
    mode: int
    content: bytes | None  # None for a directory.
    link: str = ""  # The target, if it is a symbolic link.

    def entry(self, old: Node[Any] | None, time: int) -> Entry:
        """A path that exists keeps its owner and its attributes."""
        kind = stat.S_IFLNK if self.link else stat.S_IFDIR if self.content is None else stat.S_IFREG
        start = old.entry if old else Entry(b"", kind)
        return start._replace(kind=kind, mode=self.mode, mtime=time, size=0, target=os.fsencode(self.link))


def capture(
    image: ExaminedImage,
    files: MergedFiles,
    program: Program,
    *,
    script: str,
    sandboxes: Sequence[Sandbox],
    progress: Progress,
) -> dict[str, Written]:
    """Add the program's files to `files`, unpack them, and run `script` there. Return what it wrote, by path."""
    added = _add_files(files, program)
    wanted = Request("", ["/bin/sh", "-c", script], user=(*image.account[:2], ()))
    with run_unpacked(files, wanted, sandboxes, progress, doing="Baking") as (rootfs, result):
        _check(result)
        return dict(_read_back(image, rootfs, added))


@contextlib.contextmanager
def run_unpacked(
    files: MergedFiles, wanted: Request, sandboxes: Sequence[Sandbox], progress: Progress, *, doing: str
) -> Iterator[tuple[Rootfs, Result]]:
    """Unpack the files and run a command there, again if it has needed a large file that was left out."""
    in_full: set[str] = set()
    for round_number in range(PARTIAL_ROUNDS + 1):
        with local.scratch() as scratch, contextlib.closing(Rootfs(scratch / "root")) as rootfs:
            with progress.task("Unpacking the image") as task:
                rootfs.unpack(files, in_full if round_number < PARTIAL_ROUNDS else None, task.advance)
            sandbox, request = _first_working(sandboxes, wanted._replace(root=str(rootfs.directory)))
            with progress.task(f"{doing} in a sandbox ({sandbox.name})"):
                result = sandbox.run(request._replace(argv=wanted.argv), TIMEOUT_SECONDS)
            if not (missed := rootfs.opened_placeholders()):
                yield rootfs, result
                return
        in_full |= missed
        progress.note(f"{doing} needs {', '.join(sorted(missed))}, which was left out for its size")


def _first_working(sandboxes: Sequence[Sandbox], wanted: Request) -> tuple[Sandbox, Request]:
    """Where the sandbox cannot become the image's user, it stays root."""
    reasons = []
    for sandbox in sandboxes:
        for user in dict.fromkeys([wanted.user, (0, 0, ())]):
            request = wanted._replace(argv=["/bin/sh", "-c", ":"], user=user)
            if not (trial := sandbox.run(request, TIMEOUT_SECONDS)).status:
                return sandbox, request
        reasons.append(f"  {sandbox.name}: {trial.last_line}")
    summary = "cannot run the image's /bin/sh, to find out what its start-up files set"
    advice = f"An image for another processor needs qemu-user-static.\n{ASK_THE_ADMINISTRATOR}"
    raise Error(summary, details="\n".join(reasons), advice=advice)


def _add_files(files: MergedFiles, program: Program) -> list[str]:
    added: dict[str, tuple[int, bytes]] = {}
    for copy in program.stages[-1].instructions:
        if isinstance(copy, Copy) and isinstance(copy.source, Source):
            for path, file in sorted(copy.source.under(copy.to.rstrip("/")).items()):
                data = file.content.read_bytes() if isinstance(file.content, Path) else file.content
                added[files.realpath(path)] = copy.mode or 0o644, data
    add_mount_points(files)
    entries = [Entry(path.encode(), stat.S_IFREG, mode, size=len(data)) for path, (mode, data) in added.items()]
    files.tree.apply(entries, [data for _, data in added.values()])
    return list(added)


def add_mount_points(files: MergedFiles) -> None:
    # Something is mounted on these, so they replace any link of the same name.
    directories = [Entry(name, stat.S_IFDIR, 0o755) for name in (b"dev", b"proc", b"sys")]
    if not files.find("/tmp"):
        directories.append(Entry(b"tmp", stat.S_IFDIR, 0o1777))
    files.tree.apply(directories, [None for _ in directories])


def bake_script(image: ExaminedImage, program: Program, *, env: Mapping[str, str], entrypoint: Sequence[str]) -> str:
    """Return a script that runs the program's steps, then bakes the start-up files and `entrypoint`."""
    # The sandbox has one uid, which is the image's user's and owns every file.
    # user.sh would replace a HOME that is exactly /root.
    variables = {**env, "HOME": "/root/" if image.home == "/root" else image.home}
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


def _read_back(image: ExaminedImage, rootfs: Rootfs, added: list[str]) -> Iterator[tuple[str, Written]]:
    points = [line for _, _, text in rootfs.entries(MOUNT_POINTS) for line in (text or b"").decode().split()]
    for root in (*KEPT_PATHS, *added, *(point for point in points if not image.files.find(point))):
        yield from ((path, Written(mode, content)) for path, mode, content in rootfs.entries(root))
    yield from ((path, Written(0o777, b"", target)) for path, target in rootfs.links(environment.GLVND_DIRECTORY))
    for name in (*SYSTEM_FILES, *(posixpath.join(image.home, name) for name in (*LOGIN_FILES, ".bashrc"))):
        for path, mode, content in rootfs.entries(name):
            if content is not None and content != image.files.read(path, len(content) + 1):
                yield path, Written(node.entry.mode if (node := image.files.at(path)) else mode, content)
