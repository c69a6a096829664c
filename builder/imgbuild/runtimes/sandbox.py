"""Running a script in an unpacked image, with no network, and none of the user's files or variables."""

import contextlib
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from imgbuild.errors import Error, check_choice
from imgbuild.runtimes import Unavailable, apptainer
from imgbuild.system import process

SANDBOXES = ("namespace", "enroot", "buildah", "apptainer")  # In the order that `auto` tries them.
NAMESPACE = (sys.executable, "-I", "-S", str(Path(__file__).with_name("namespace.py")))
# The runtime needs these. Any other, such as APPTAINER_BIND, could expose the host.
KEPT_VARIABLES = ("PATH", "HOME", "USER", "XDG_RUNTIME_DIR", "CONTAINERS_STORAGE_CONF", "LD_LIBRARY_PATH")
TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Sandbox:
    name: str
    argv: Sequence[str]

    def run(self, root: Path, command: Sequence[str]) -> process.Result:
        hidden = {name: None for name in os.environ if name not in KEPT_VARIABLES}
        return process.run([*self.argv, str(root), *command], env=hidden, timeout=TIMEOUT_SECONDS)


def installed(name: str) -> list[Sandbox]:
    """Return the sandboxes that `--sandbox NAME` may use on this machine."""
    check_choice("sandbox", name, ["auto", *SANDBOXES])
    if sys.platform != "linux":
        raise Error("adapt runs the image's start-up files, and that needs Linux")
    found = []
    for candidate in SANDBOXES if name == "auto" else [name]:
        with contextlib.suppress(Unavailable):
            if shutil.which((argv := _command(candidate))[0]):
                found.append(Sandbox(candidate, argv))
    if not found:
        raise Error(f"{name} is not installed" + (", or is no sandbox for root" if name == "buildah" else ""))
    return found


def _command(name: str) -> list[str]:
    """Return the words that go before the root directory and the command."""
    is_root = os.geteuid() == 0
    if name == "namespace":
        return [*NAMESPACE, "--user"]
    if name == "apptainer":  # Installed setuid, it needs no user namespace.
        hidden = ["--containall", "--no-home", "--no-mount", "hostfs,bind-paths,cwd,home", "--net", "--network", "none"]
        return apptainer.command("exec", *(["--userns"] if is_root else []), "--writable", "--pwd", "/", *hidden)
    # Some systems let only these two programs make a user namespace.
    if name == "enroot":
        return ["enroot-nsenter", "--user", "--remap-root", *NAMESPACE]
    if is_root:
        raise Unavailable("as root, `buildah unshare` makes no user namespace, or restarts itself without end")
    return ["buildah", "unshare", *NAMESPACE]


def first_working(sandboxes: Sequence[Sandbox], root: Path) -> Sandbox:
    reasons = []
    for sandbox in sandboxes:
        if not (trial := sandbox.run(root, ["/bin/sh", "-c", ":"])).status:
            return sandbox
        reasons.append(f"  {sandbox.name}: {trial.last_line}")
    raise Error(
        "cannot run the image's /bin/sh, to find out what its start-up files set",
        details="\n".join(reasons),
        advice="That needs user namespaces or a setuid Apptainer, a cache (IMGBUILD_CACHE) on a disk that may hold\n"
        "programs, and for another processor qemu-user-static.",
    )
