"""Running images the way users do, with the runtimes' own commands."""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import stat
import subprocess
import tarfile
from pathlib import Path

import pytest

from testbed.machine import has_testbed, new_directory, run, spawn

needs_enroot = pytest.mark.skipif(not shutil.which("enroot"), reason="enroot is not installed")


def docker_run(image, *command, options=(), **more):
    return run("docker", "run", "--rm", "--pull=never", "--network", "host", *options, image, *command, **more)


def docker_config(image):
    return json.loads(run("docker", "image", "inspect", image).stdout)[0]["Config"]


def docker_files(image):
    """Every path of an image in Docker, with its mode, its owner, its content or target, and its capabilities.

    The last fact of each is all the names that the file has.
    """
    container, archive = run("docker", "create", image, "true").stdout.strip(), new_directory("exported") / "root.tar"
    run("docker", "export", "--output", archive, container)
    run("docker", "rm", container)
    found, names = {}, {}
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.islnk():
                found[member.name], names[member.name] = found[member.linkname], names[member.linkname]
                names[member.name].append(member.name)
                continue
            content = tar.extractfile(member).read() if member.isreg() else member.linkname or member.devmajor
            content = hashlib.sha256(content).hexdigest() if member.size > 4096 else content
            capabilities = member.pax_headers.get("SCHILY.xattr.security.capability")
            found[member.name] = (
                member.type,
                f"{member.mode & 0o7777:o}",
                member.uid,
                member.gid,
                content,
                capabilities,
            )
            names[member.name] = [member.name]
    archive.unlink()
    return {path: (*facts, sorted(names[path])) for path, facts in found.items()}


def apptainer(action, sif, *command, options=(), user=False, **more):
    # /dev/fuse may be root's alone.
    mount = "--unsquash" if user else "--userns"
    return run("apptainer", "--silent", action, mount, "--cleanenv", *options, sif, *command, user=user, **more)


@contextlib.contextmanager
def enroot_container(sqsh, user=True):
    name = f"test-{os.urandom(4).hex()}"

    def start(*command, options=(), **more):
        return run("enroot", "start", *options, name, *command, user=user, **more)

    run("enroot", "create", "--name", name, sqsh, user=user)
    try:
        start.name = name
        yield start
    finally:
        run("enroot", "remove", "--force", name, user=user)


@contextlib.contextmanager
def holding(*start, user=False):
    """A running container that `start` makes, and the number of the runtime's first process."""
    script = "cd /var && echo ready && exec sleep 600"
    with spawn(*start, "sh", "-c", script, user=user, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield process.pid
        finally:
            os.killpg(process.pid, signal.SIGTERM)


@contextlib.contextmanager
def docker_container(image, *options):
    name = docker_run(image, "sleep", "600", options=["--detach", *options]).stdout.strip()
    try:
        yield name, run("docker", "inspect", "--format", "{{.State.Pid}}", name).stdout.strip()
    finally:
        run("docker", "rm", "--force", name)


def parse_env(output):
    """What `env -0` printed."""
    return dict(item.split("=", 1) for item in output.split("\0") if "=" in item)


@contextlib.contextmanager
def mounted(path):
    """A .sqsh or a SIF, mounted by the kernel. Without the testbed, unsquashfs unpacks it instead."""
    directory, is_sif = new_directory("mount"), str(path).endswith(".sif")
    if not has_testbed():
        offset = Path(path).read_bytes().index(b"hsqs") if is_sif else 0
        run("unsquashfs", "-offset", offset, "-force", "-dest", directory, path)
        yield directory
        return
    offset = 0
    if is_sif:
        line = next(line for line in run("siftool", "list", path).stdout.splitlines() if "Squashfs" in line)
        offset = int(line.split("|")[3].split("-")[0])
    run("mount", "-t", "squashfs", "-o", f"ro,loop,offset={offset}", path, directory)
    try:
        yield directory
    finally:
        run("umount", directory)


def listing(root, owners=False):
    """Every path under a directory, with its mode and its content or target."""
    found = {}
    for directory, names, files in os.walk(root):
        for path in (Path(directory, name) for name in names + files):
            status = path.lstat()
            content = None
            if stat.S_ISLNK(status.st_mode):
                content = str(path.readlink())
            elif stat.S_ISREG(status.st_mode):
                content = path.read_bytes()
            owner = (status.st_uid, status.st_gid) if owners else ()
            found[str(path.relative_to(root))] = (stat.filemode(status.st_mode), content, *owner)
    return found
