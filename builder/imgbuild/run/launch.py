"""The command line with which each runtime starts a session."""

import os
import resource
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from imgbuild.cluster.image import writable_of
from imgbuild.cluster.request import Bind
from imgbuild.cluster.slurm import GLVND
from imgbuild.convert.metadata import SOURCE_LABEL
from imgbuild.convert.readback import Squashfs
from imgbuild.convert.recorded import labels_of, runtime_of
from imgbuild.engines.builtin.engine import Builtin
from imgbuild.engines.docker import Docker
from imgbuild.environment.writable import writable_in
from imgbuild.oci.files import Files
from imgbuild.oci.image import DEFAULT_PATH, RuntimeConfig
from imgbuild.run.image import RunImage
from imgbuild.run.session import AMD, HOME, SKIP_ENTRYPOINT, Session, gpu
from imgbuild.runtimes import Unavailable, apptainer, enroot, sandbox
from imgbuild.sandbox.namespace import Request
from imgbuild.sources import file_kind
from imgbuild.system import process

CDI_DIRECTORIES = ("/etc/cdi", "/var/run/cdi")
HOST_FILES = ("/dev", "/proc", "/sys", "/tmp", "/var/tmp", "/etc/hosts", "/etc/resolv.conf")
# What the other runtimes do when they start: they run the image's script that makes the per-user directories.
START_UP = '[ ! -r /etc/profile.d/00-imgbuild.sh ] || . /etc/profile.d/00-imgbuild.sh; exec "$@"'


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    env: process.Variables = field(default_factory=dict)
    lacks: str = ""  # What this runtime would need to pass the GPU on.


def _needs(files: Squashfs) -> tuple[str, tuple[str, ...]]:
    """Return the image's ID, if it records one, and its writable directories."""
    return labels_of(files).get(SOURCE_LABEL, ""), writable_of(files)


def _docker(image: RunImage, session: Session) -> Launch:
    engine, config = image.in_engine("docker")
    assert isinstance(engine, Docker)
    if not engine.daemon.is_local:
        raise Unavailable("its daemon is on another machine, which does not have the current directory")
    # Without an init, the command would be process 1, which does not die of Ctrl-C or SIGTERM.
    options = ["--init", *engine.daemon.network_options]
    # Under a rootless daemon, root is the user.
    is_rootless = "rootless" in str(engine.daemon.api.info().get("SecurityOptions"))
    options += ["--user", "0:0" if is_rootless else f"{os.getuid()}:{os.getgid()}"]
    options += [] if is_rootless else [f"--group-add={group}" for group in os.getgroups()]
    has_toolkit = bool(shutil.which("nvidia-container-cli"))
    nvidia = ["--gpus", "all"] if has_toolkit else []
    return _in_container([engine.daemon.client, "run", *options], config.digest, config.runtime, session, nvidia)


def _podman(image: RunImage, session: Session) -> Launch:
    _, config = image.in_engine("podman")
    words = ["podman", "run", "--user=0:0", "--network=host", "--security-opt=label=disable"]
    if sys.platform == "linux":  # By default podman raises these limits, which fails inside a job or a container.
        most = int(Path("/proc/sys/kernel/pid_max").read_text())
        for name, limit in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)):
            ours = resource.getrlimit(limit)[1]
            words.append(f"--ulimit={name}={ours if 0 < ours < most else most}")
    words += ["--pid=host"]  # As for Docker's --init, which here would need one more package.
    if (
        trial := process.run([*words, "--rm", "--pull=never", "--entrypoint=/bin/sh", config.digest, "-c", ":"])
    ).status:
        raise Unavailable(trial.last_line)
    has_toolkit = any(any(Path(directory).glob("*nvidia*")) for directory in CDI_DIRECTORIES)
    nvidia = ["--device=nvidia.com/gpu=all"] if has_toolkit else []
    return _in_container(words, config.digest, config.runtime, session, nvidia)


def _in_container(words: list[str], image: str, runtime: RuntimeConfig, session: Session, nvidia: list[str]) -> Launch:
    options = ["--rm", "--pull=never", "--no-healthcheck", "--interactive"]
    options.append("--shm-size=16g")  # MPI and PyTorch need more than the usual 64 MB. It is only a limit.
    options += ["--tty"] if sys.stdin.isatty() and sys.stdout.isatty() and not session.seeding else []
    options += {"nvidia": nvidia, "amd": [f"--device={AMD}", "--device=/dev/dri"]}.get(gpu() or "", [])
    options += (
        f"--volume={bind.option(bind.source)}"
        for bind in session.mounts(image, writable_in(runtime.labels, runtime.volumes))
    )
    program, *arguments = session.start()
    lacks = "the NVIDIA Container Toolkit" if gpu() == "nvidia" and not nvidia else ""
    return Launch([*words, *options, f"--entrypoint={program}", image, *arguments], lacks=lacks)


def _apptainer(image: RunImage, session: Session) -> Launch:
    program = apptainer.program()
    with image.opened("sif") as files:
        needs = _needs(files)
    mountable = None if image.is_unpacked("sif") or not apptainer.may_mount() else image.file("sif")
    arguments = apptainer.mounted_arguments(mountable) if mountable else None
    if not arguments:
        arguments = ["--userns", str(image.unpacked("sif"))]
        if (trial := apptainer.try_starting(arguments)).status:
            raise Unavailable(f"{program} cannot start the image: {trial.last_line}")
    (links := session.scratch / "glvnd").mkdir(exist_ok=True)
    mounts = session.mounts(*needs, Bind(links, GLVND))
    home = next(bind for bind in mounts if bind.target == HOME)
    options = ["--home", f"{home.source}:{home.target}", "--no-mount", "cwd", "--pwd", "/"]
    options += {"nvidia": ["--nv"], "amd": ["--rocm"]}.get(gpu() or "", [])
    options += (f"--bind={bind.option(bind.source)}" for bind in mounts if bind is not home)
    return Launch(apptainer.command("exec", *options, *arguments, *session.start()))


def _enroot(image: RunImage, session: Session) -> Launch:
    enroot.require()
    with image.opened("sqsh") as files:
        needs, is_sif = _needs(files), files.is_sif
    has_toolkit = not enroot.gpu_hook_variables()
    visible = "all" if gpu() == "nvidia" and has_toolkit else "void"
    env = {"ENROOT_MOUNT_HOME": "n", "NVIDIA_VISIBLE_DEVICES": visible}
    options = ["--env", "NVIDIA_VISIBLE_DEVICES", "--env", f"HOME={HOME}"]
    for bind in session.mounts(*needs, Bind(session.file("rc.local", SKIP_ENTRYPOINT), "/etc/rc.local", True)):
        flags = f"x-create=auto,rbind,{'ro' if bind.read_only else 'rw'}"
        options += ["--mount", ":".join([str(bind.source), bind.target, flags]).replace(" ", r"\040")]

    def start(root: str, command: list[str] | None = None) -> list[str]:
        return ["enroot", "start", *options, root, *session.start(command)]

    may_mount = os.access("/dev/fuse", os.W_OK) and not is_sif and not image.is_unpacked("sqsh")
    root = str(image.file("sqsh"))
    if not may_mount or process.run(start(root, ["true"]), env=env).status:
        root, env["ENROOT_DATA_PATH"] = image.unpacked("sqsh").name, str(image.unpacked("sqsh").parent)
        if (trial := process.run(start(root, ["true"]), env=env)).status:
            raise Unavailable(trial.last_line)
    return Launch(start(root), env, lacks="nvidia-container-cli" if gpu() == "nvidia" and not has_toolkit else "")


def _namespace(image: RunImage, session: Session) -> Launch:
    if sys.platform != "linux":
        raise Unavailable("it needs Linux")
    found = sandbox.most_capable("namespace")
    if "builtin" in image.engines and found.has_overlay:  # Its layers are unpacked already.
        engine, config = image.in_engine("builtin")
        assert isinstance(engine, Builtin)
        needs = config.digest, writable_in(config.runtime.labels, config.runtime.volumes)
        files, overlay = engine.overlay(config.digest, session.scratch, with_owners=found.keeps_owners)
        request = _request(files, config.runtime, session, overlay.root, needs)._replace(overlay=overlay.overlay)
    else:
        with image.opened("sqsh") as squashfs:
            request = _request(squashfs, runtime_of(squashfs)[0], session, image.unpacked("sqsh"), _needs(squashfs))
    lacks = "NVIDIA's libraries, which Apptainer and enroot bring along" if gpu() == "nvidia" else ""
    return Launch(found.command(request, session.scratch), lacks=lacks)


def _request(
    files: Files, runtime: RuntimeConfig, session: Session, root: Path, needs: tuple[str, tuple[str, ...]]
) -> Request:
    uid, gid = os.getuid(), os.getgid()
    name = os.environ.get("USER") or "user"
    users = session.file("passwd", f"{name}:x:{uid}:{gid}::{HOME}:/bin/sh\n{files.text('/etc/passwd')}")
    host = [Bind(Path(path), path) for path in HOST_FILES if Path(path).exists()]
    binds = session.mounts(*needs, *host, Bind(users, "/etc/passwd", read_only=True))
    return Request(
        str(root),
        ["/bin/sh", "-c", START_UP, "sh", *session.start()],
        {"PATH": DEFAULT_PATH, **runtime.env, "HOME": HOME},
        user=(uid, gid, ()),
        mounts=[(str(bind.source), files.realpath(bind.target), not bind.read_only) for bind in binds],
        isolated=False,
    )


RUNTIMES: dict[str, Callable[[RunImage, Session], Launch]] = {
    "apptainer": _apptainer,
    "enroot": _enroot,
    "namespace": _namespace,
    "docker": _docker,
    "podman": _podman,
}


def preferred(image: RunImage) -> list[str]:
    """Order the runtimes: first the one that has the image already."""
    own = {"docker": "docker", "podman": "podman", "builtin": "namespace"}
    first = [own[engine] for engine in image.engines if engine in own]
    first += ["enroot"] if file_kind(image.source) == "sqsh" else []
    return list(dict.fromkeys([*first, *RUNTIMES]))
