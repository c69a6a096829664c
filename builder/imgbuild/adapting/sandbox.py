"""Running a script in an unpacked image, with no network, and none of the user's files or variables."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from imgbuild import process
from imgbuild.errors import Error, bad_input, suggest

ENTER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("enter.py")))
IS_ROOT = os.geteuid() == 0
SANDBOXES = {
    "namespace": [*ENTER, "--user"],
    # Some systems let only these programs make a user namespace.
    "enroot": ["enroot-nsenter", "--user", "--remap-root", *ENTER],
    "buildah": ["buildah", "unshare", *ENTER],
    # Installed setuid, it needs none.
    "apptainer": [
        *(
            "apptainer",
            "--silent",
            "--nocolor",
            "exec",
            *["--userns"] * IS_ROOT,
            "--writable",
            "--containall",
            "--no-home",
            "--pwd",
            "/",
        ),
        *("--no-mount", "hostfs,bind-paths,cwd,home", "--net", "--network", "none"),
    ],
}
"""In the order that `auto` tries them. The root and the command follow these words."""
KEPT_VARIABLES = ("PATH", "HOME", "USER", "XDG_RUNTIME_DIR", "CONTAINERS_STORAGE_CONF", "LD_LIBRARY_PATH")
"""For the runtime itself. Any other, such as APPTAINER_BIND, could let something in."""
SECONDS = 600


@dataclass(frozen=True)
class Sandbox:
    name: str
    argv: Sequence[str]

    def run(self, root: Path, command: Sequence[str]) -> process.Result:
        hidden = {name: None for name in os.environ if name not in KEPT_VARIABLES}
        return process.run([*self.argv, str(root), *command], env=hidden, timeout=SECONDS)


def installed(name: str) -> list[Sandbox]:
    if name != "auto" and name not in SANDBOXES:
        raise bad_input(f'unknown sandbox "{name}"', advice=suggest(name, ["auto", *SANDBOXES], "Sandboxes"))
    if sys.platform != "linux":
        raise Error("adapt runs the image's start-up files, and that needs Linux")
    found = []
    for other, (program, *words) in SANDBOXES.items():
        program = "singularity" if program == "apptainer" and not shutil.which(program) else program
        # As root, `buildah unshare` makes no user namespace, or starts itself again without end.
        if name in ("auto", other) and shutil.which(program) and not (IS_ROOT and other == "buildah"):
            found.append(Sandbox(other, [program, *words]))
    if not found:
        raise Error(f"{name} is not installed" + ", or is no sandbox for root" * (name == "buildah"))
    return found


def first_working(sandboxes: Sequence[Sandbox], root: Path) -> Sandbox:
    reasons = []
    for sandbox in sandboxes:
        if not (trial := sandbox.run(root, ["/bin/sh", "-c", ":"])).status:
            return sandbox
        reasons.append(f"  {sandbox.name}: {trial.complaint}")
    raise Error(
        "cannot run the image's /bin/sh, to find out what its start-up files set",
        details="\n".join(reasons),
        advice="That needs user namespaces or a setuid Apptainer, a cache (IMGBUILD_CACHE) on a disk that may hold\n"
        "programs, and for another processor qemu-user-static.",
    )
