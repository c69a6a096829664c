"""A plan's steps and the baking, carried out in an unpacked image. What they wrote is read back."""

from __future__ import annotations

import posixpath
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from imgbuild import cache, environment, shell
from imgbuild.adapting.rootfs import Rootfs, new_rootfs
from imgbuild.adapting.sandbox import Sandbox, first_working
from imgbuild.convert.merged import MergedFiles
from imgbuild.doctor.patient import LOGIN_FILES, Patient
from imgbuild.doctor.startup import SYSTEM_FILES
from imgbuild.errors import Error
from imgbuild.oci.tar import Entry
from imgbuild.process import Result
from imgbuild.progress import Progress
from imgbuild.render.lower import STEP, Call, Put, Script

MOUNT_POINTS = "/etc/imgbuild/mount-points"
WRITTEN = (
    *(environment.HOME, "/etc/imgbuild", environment.ALIAS_FOLDER, "/var/cache/imgbuild"),
    *("/etc/profile.d/00-imgbuild.sh", "/.singularity.d/env/91-imgbuild.sh"),
)
"""With the start-up files and mount points, all that is kept. What the image's own scripts write is not."""
NEEDED_FOLDERS = {"dev": 0o755, "proc": 0o755, "sys": 0o755, "tmp": 0o1777}
PARTIAL_ROUNDS = 3


@dataclass(frozen=True)
class Written:
    mode: int
    content: bytes | None
    """None for a folder."""


def capture(
    patient: Patient,
    files: MergedFiles,
    script: Script,
    env: Mapping[str, str],
    entrypoint: Sequence[str],
    sandboxes: Sequence[Sandbox],
    progress: Progress,
) -> dict[str, Written]:
    """By path. `entrypoint` is the one to bake. The scripts are added to `files`."""
    put = _add_files(files, script)
    command = ["/bin/sh", "-c", _commands(patient, script, env, entrypoint)]
    whole: set[str] = set()
    for round_number in range(PARTIAL_ROUNDS + 1):
        with cache.scratch() as scratch, new_rootfs(scratch / "root") as rootfs:
            with progress.task("Unpacking the image") as task:
                rootfs.unpack(files, whole if round_number < PARTIAL_ROUNDS else None, task.advance)
            sandbox = first_working(sandboxes, rootfs.folder)
            with progress.task(f"Baking in a sandbox ({sandbox.name})"):
                result = sandbox.run(rootfs.folder, command)
            if not (missed := rootfs.missed()):
                _check(result)
                return dict(_read_back(patient, rootfs, put))
        whole |= missed
        progress.note(f"The start-up files need {', '.join(sorted(missed))}, which was left out for its size")
    raise AssertionError("the last round leaves no file hollow")


def _add_files(files: MergedFiles, script: Script) -> list[str]:
    added: dict[str, tuple[int, bytes]] = {}
    for put in (*script.tools, *script.stages[-1].instructions):
        for name, file in script.files.items() if isinstance(put, Put) else ():
            assert isinstance(put, Put)
            if name == put.source or (put.source.endswith("/") and name.startswith(put.source)):
                data = file.content.read_bytes() if isinstance(file.content, Path) else file.content
                added[files.real(put.to + name.removeprefix(put.source))] = put.mode or 0o644, data
    folders = [Entry(name.encode(), stat.S_IFDIR, mode) for name, mode in NEEDED_FOLDERS.items()]
    # Something is mounted on these, so none may be a link.
    folders = [entry for entry in folders if entry.path != b"tmp" or not files.find("/tmp")]
    entries = [Entry(path.encode(), stat.S_IFREG, mode, size=len(data)) for path, (mode, data) in added.items()]
    files.tree.apply([*folders, *entries], [*[None] * len(folders), *(data for _, data in added.values())])
    return list(added)


def _commands(patient: Patient, script: Script, env: Mapping[str, str], entrypoint: Sequence[str]) -> str:
    calls = [call for call in script.stages[-1].instructions if isinstance(call, Call)]
    # Only the caller's own uid exists in the sandbox, so the image's user is played by giving its HOME.
    # `step` would replace a HOME that is exactly /root.
    variables = {**env, "HOME": patient.home + "/" * (patient.home == "/root")}
    clean = ["-i", *(f"{name}={value}" for name, value in variables.items() if shell.NAME.fullmatch(name))]
    words = list(script.bake.words)
    if "--user" in words:
        del words[words.index("--user") : words.index("--user") + 2]
    enter = ["--in", patient.runtime.workdir] if patient.files.names(patient.runtime.workdir) else []
    lines = ["set -e", "PATH=/usr/bin:/bin", 'user="$(id -u):$(id -g)"']
    lines += [shell.join(["env", *clean, *call.words, *call.lines]) for call in calls]
    bake = f'{shell.join(["env", *clean, STEP, *enter, "exec", *words])} --user "$user"'
    return "\n".join([*lines, f"{bake} {shell.join(['--', *entrypoint])}"])


def _check(result: Result) -> None:
    if said := re.search(r"(?m)^imgbuild: (cannot bake.*?)(?:\. (?:Mend it|Use entrypoint).*)?$", result.output):
        advice = "Pass --entrypoint strip." if "the entrypoint" in said[1] else "Mend that file, or pass --no-bake."
        raise Error(said[1], details="\n".join(result.tail.splitlines()[:-1]), advice=advice)
    result.checked("cannot bake the image")


def _read_back(patient: Patient, rootfs: Rootfs, put: list[str]) -> Iterator[tuple[str, Written]]:
    points = [line for _, _, text in rootfs.entries(MOUNT_POINTS) for line in (text or b"").decode().split()]
    for root in (*WRITTEN, *put, *(point for point in points if not patient.files.find(point))):
        yield from ((path, Written(mode, content)) for path, mode, content in rootfs.entries(root))
    for name in (*SYSTEM_FILES, *(posixpath.join(patient.home, name) for name in (*LOGIN_FILES, ".bashrc"))):
        for path, mode, content in rootfs.entries(name):
            if content is not None and content != patient.files.read(path, len(content) + 1):
                yield path, Written(node.entry.mode if (node := patient.files.at(path)) else mode, content)
