"""Running a command in an unpacked image, with none of the user's files, variables or processes."""

import contextlib
import errno
import itertools
import marshal
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from imgbuild.errors import Error, check_choice
from imgbuild.runtimes import SCRIPTS, Unavailable, apptainer
from imgbuild.sandbox.namespace import CANNOT_FORK, Request
from imgbuild.system import limits, local, process

SANDBOXES = ("namespace", "enroot", "buildah", "apptainer")  # In the order that `auto` tries them.
# The runtime needs these. Any other, such as APPTAINER_BIND, could expose the host.
KEPT_VARIABLES = ("PATH", "HOME", "USER", "XDG_RUNTIME_DIR", "CONTAINERS_STORAGE_CONF", "LD_LIBRARY_PATH")
START = "import sys; sys.path.append(sys.argv.pop(1)); from imgbuild.sandbox.namespace import main; main()"
ASK_THE_ADMINISTRATOR = (
    "Ask the administrator for one of these: user namespaces (the sysctl user.max_user_namespaces above 0, and on\n"
    "Ubuntu kernel.apparmor_restrict_unprivileged_userns=0), enroot, or a setuid Apptainer with fakeroot."
)


@dataclass(frozen=True)
class Sandbox:
    name: str
    argv: Sequence[str]
    # What `most_capable` has found to work.
    has_overlay: bool = False
    keeps_owners: bool = False
    logs_owners: bool = False  # If it keeps none: whether it can tell which were asked for.
    pretends_root: bool = False

    @property
    def mount_points(self) -> list[str]:
        """The directories that the image must have. Without the last, Apptainer silently goes without fakeroot."""
        return ["/dev", "/proc", "/sys", *(["/.singularity.d/libs"] if self.name == "apptainer" else [])]

    def run(self, request: Request, timeout: float | None = None) -> process.Result:
        return _started(process.run(self.command(request), env=_hidden_variables(), timeout=timeout))

    def follow(self, request: Request, on_line: Callable[[str], None], among: process.Children) -> process.Result:
        return _started(process.follow(self.command(request), on_line, env=_hidden_variables(), among=among))

    def command(self, request: Request, scratch: Path | None = None) -> list[str]:
        """Return the command line. The request is written into `scratch`, or else beside its root."""
        if self.name != "apptainer":
            file = (scratch or Path(request.root).parent) / "request"
            log = str(owners_log(request)) if self.logs_owners else ""
            fields: tuple[Any, ...] = tuple(request._replace(keeps_owners=self.keeps_owners, owners_log=log))
            file.write_bytes(marshal.dumps(fields))
            return [*self.argv, str(file)]
        options = [] if request.network else ["--net", "--network", "none"]
        if self.pretends_root and request.user[0] == 0 and os.geteuid():
            options += ["--fakeroot", "--ignore-subuid"]  # We could not read files that subordinate ids own.
        for source, target, writable in request.mounts:
            options += ["--bind", f"{source}:{target}:{'rw' if writable else 'ro'}"]
        variables = (f"{name}={value}" for name, value in request.env.items())
        start = ["/bin/sh", "-c", (SCRIPTS / "exact-env.sh").read_text(), "sh", request.workdir, *variables]
        return [*self.argv, *options, request.root, *start, *(request.argv or ["true"])]


def owners_log(request: Request) -> Path:
    return Path(request.root).with_name("owners")


def _started(result: process.Result) -> process.Result:
    if result.status and CANNOT_FORK in result.last_line:
        raise limits.out_of_processes("a sandbox")
    return result


def _hidden_variables() -> process.Variables:
    return {name: None for name in os.environ if name not in KEPT_VARIABLES}


def installed(name: str) -> list[Sandbox]:
    """Return the sandboxes that `--sandbox NAME` may use on this machine."""
    check_choice("sandbox", name, ["auto", *SANDBOXES])
    if sys.platform != "linux":
        raise Error("running an image's programs needs Linux")
    found = []
    for candidate in SANDBOXES if name == "auto" else [name]:
        with contextlib.suppress(Unavailable):
            if shutil.which((argv := _launcher(candidate))[0]):
                found.append(Sandbox(candidate, argv))
    if not found:
        raise Error(f"{name} is not installed" + (", or is no sandbox for root" if name == "buildah" else ""))
    return found


def _launcher(name: str) -> list[str]:
    """Return the first words of the sandbox's command line."""
    is_root = os.geteuid() == 0
    bytecode = ["-X", f"pycache_prefix={sys.pycache_prefix}"] if sys.pycache_prefix else []
    ours = [sys.executable, "-I", "-S", *bytecode, "-c", START, str(Path(__file__).parents[2])]
    if name == "namespace":
        return [*ours, "--user"]
    if name == "apptainer":  # Installed setuid, it needs no user namespace.
        hidden = ["--containall", "--no-home", "--no-mount", "hostfs,bind-paths,cwd,home,tmp"]
        return apptainer.command("exec", *(["--userns"] if is_root else []), "--writable", "--pwd", "/", *hidden)
    # Some systems let only these two programs make a user namespace.
    if name == "enroot":
        return ["enroot-nsenter", "--user", "--remap-root", *ours]
    if is_root:
        raise Unavailable("as root, `buildah unshare` makes no user namespace, or restarts itself without end")
    return ["buildah", "unshare", *ours]


def most_capable(name: str) -> Sandbox:
    """Return the first sandbox that can run a build's steps here, with all that it can do. Or raise Unavailable."""
    reasons = []
    for sandbox in installed(name):
        for attempt in _attempts(sandbox):
            with local.scratch() as scratch:
                trial = attempt.run(request := _trial(attempt, scratch))
                if not trial.status and (not attempt.logs_owners or owners_log(request).read_bytes()):
                    return attempt
            if os.strerror(errno.EAGAIN) in trial.output:  # From enroot, buildah or Apptainer.
                raise limits.out_of_processes("a sandbox")
        reasons.append(f"{sandbox.name}: {trial.last_line}")
    raise Unavailable(f"no sandbox starts ({'; '.join(reasons)})")


def _attempts(sandbox: Sandbox) -> Iterator[Sandbox]:
    sandbox = replace(sandbox, pretends_root=True)
    if sandbox.name == "apptainer":
        yield sandbox
        return
    for owners, has_overlay in itertools.product(("kept", "logged", "lost"), (True, False)):
        yield replace(sandbox, keeps_owners=owners == "kept", logs_owners=owners == "logged", has_overlay=has_overlay)


def _trial(sandbox: Sandbox, scratch: Path) -> Request:
    """Lay out an image that needs no program of its own."""
    for name in ("root", "upper", "work"):
        (scratch / name).mkdir()
    for name in (*sandbox.mount_points, "/trial"):
        (scratch / f"root{name}").mkdir(parents=True)
    (scratch / "root/trial/file").touch()
    request = Request(str(scratch / "root"), argv=(), network=True)
    if sandbox.name == "apptainer":  # It insists on a shell, so it gets the host's.
        system = [name for name in ("/bin", "/lib", "/lib64", "/usr") if Path(name).exists()]
        for name in system:
            (scratch / f"root{name}").mkdir()
        return request._replace(mounts=[(name, name, False) for name in system])
    overlay = [str(scratch / name) for name in ("upper", "work", "root")]
    return request._replace(overlay=overlay if sandbox.has_overlay else ())
