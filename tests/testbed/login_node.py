"""What a cluster's login node may have, as real mounts and real limits, and the built-in engine used there."""

import contextlib
import os
import re
from pathlib import Path

import pytest

from testbed.machine import LOGIN_USER, ROOT, imgbuild, imgbuild_json, new_directory, run
from testbed.runtimes import docker_files

# What each builder keeps for itself, and files that record when or in which order they were written.
NOT_COMPARED = re.compile(
    r"(dev|run|proc|sys|\.dockerenv|etc/(machine-id|hosts|hostname|resolv\.conf|mtab)|var/log/.*\.log|var/cache/ldconfig/.*)(/.*)?"
)


@contextlib.contextmanager
def mount(*command):
    directory = new_directory("mounted")
    run(*command, directory)
    try:
        directory.chmod(0o1777)
        yield directory
    finally:
        run("umount", "--lazy", directory)


def without_overlays():
    """A directory that cannot hold an overlay's upper directory, because it is on an overlay itself."""
    lower, upper, work = (new_directory(name) for name in ("lower", "upper", "work"))
    return mount("mount", "-t", "overlay", "-o", f"lowerdir={lower},upperdir={upper},workdir={work}", "overlay")


def without_extended_attributes():
    return mount("mount", "-t", "ramfs", "ramfs")


def like_nfs():
    """Stands in for NFS: it has no O_TMPFILE, no extended attributes and no overlays, and keeps open files by name."""
    return mount("bindfs", "--xattr-none", new_directory("exported"))


def build(*options, env=None, **more):
    """Build as the login node's user, with the built-in engine."""
    return imgbuild("build", "--engine", "builtin", *options, user=LOGIN_USER, env=env, **more)


def into_docker(name, cache=ROOT / "login/.cache/imgbuild"):
    """Load one of that user's images into Docker, which only root may do here. Return its name there."""
    copy, tag = new_directory("cache"), f"localhost/builtin:{os.urandom(4).hex()}"
    run("cp", "-r", f"{cache}/.", copy)
    loaded = imgbuild_json("convert", f"builtin:{name}", "--tag", tag, env={"IMGBUILD_CACHE": copy})
    run("rm", "-r", copy)
    assert (loaded["image"], loaded["engine"]) == (tag, "docker")
    return tag


def differences(image, other):
    """Compare two of Docker's images, and return a line for each file that differs."""
    ours, theirs = docker_files(image), docker_files(other)
    paths = (path for path in sorted({*ours, *theirs}) if not NOT_COMPARED.fullmatch(path))
    pairs = ((path, ours.get(path), theirs.get(path)) for path in paths)
    return "\n".join(f"{path}: {one!s:.300} != {two!s:.300}" for path, one, two in pairs if one != two)


@pytest.fixture
def tmpfs(work, machine):
    """Mounts a small filesystem on a new directory."""

    def mount(name, size):
        Path(name).mkdir()
        run("mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", name)
        names.append(work / name)

    names = []
    yield mount
    for name in names:
        run("umount", "--lazy", name)
