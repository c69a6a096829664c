"""An output that exists is whole, keeps its permissions, and agrees with its twin."""

import fcntl
import grp
import os
import random
import shutil
import stat
import struct
import sys
from pathlib import Path

import pytest

from testbed.layouts import entry, layout
from testbed.login_node import like_nfs, mount
from testbed.machine import imgbuild, imgbuild_command, run, write

BOTH = ("--sqsh", "a.sqsh", "--sif", "a.sif")
SHUT_DOWN, WITHOUT_FLUSHING = 0x8004587D, 2  # EXT4_IOC_SHUTDOWN: the filesystem writes nothing more.


@pytest.fixture(autouse=True)
def images(work, monkeypatch):
    monkeypatch.setenv("IMGBUILD_CACHE", str(work / "cache"))
    for name in ("old", "new"):
        layout(name, [[f"which={name}", entry("noise", random.Random(name).randbytes(3_000_000))]])


def with_hook(code, *argv, **options):
    """Run imgbuild after Python code that steps in at one exact moment."""
    return run(
        sys.executable, "-c", f"import os, subprocess\n{code}\nfrom imgbuild.cli import main\nmain()", *argv, **options
    )


@pytest.mark.testbed
def test_outputs_are_whole_after_a_power_cut():
    os.truncate(write("disk", ""), 100_000_000)
    run("mkfs.ext4", "-q", "disk")
    imgbuild("convert", "new", *BOTH)
    # By default ext4 flushes a file that is renamed over another, which would hide a missing fsync.
    with mount("mount", "-o", "loop,noauto_da_alloc", "disk") as disk:
        for name in ("old", "new"):
            imgbuild("convert", name, "--sqsh", disk / "a.sqsh", "--sif", disk / "a.sif")
        with (disk / "other").open("w") as other:
            os.fsync(other.fileno())  # Commits the renames to the journal, as happens every five seconds.
            fcntl.ioctl(other, SHUT_DOWN, struct.pack("I", WITHOUT_FLUSHING))
    # While another test's mount namespace holds the dead filesystem, mounting the same file would give that again.
    with mount("mount", "-o", "loop", shutil.copy("disk", "after")) as disk:
        assert all((disk / name).read_bytes() == Path(name).read_bytes() for name in ("a.sqsh", "a.sif"))


def test_a_replaced_output_keeps_its_mode_and_group():
    group = grp.getgrnam("daemon").gr_gid if os.geteuid() == 0 else max([os.getegid(), *os.getgroups()])
    for name in ("a.sqsh", "a.sif"):
        os.chown(write(name, "old", 0o640), -1, group)
    imgbuild("convert", "new", *BOTH)
    for status in map(os.stat, ("a.sqsh", "a.sif")):
        assert (stat.S_IMODE(status.st_mode), status.st_gid) == (0o640, group) and status.st_size > 3_000_000


@pytest.mark.testbed
def test_a_group_that_cannot_be_kept_gives_ours_nothing():
    write("a.sqsh", "old", 0o664)
    imgbuild("convert", "new", "--sqsh", "a.sqsh", user=True)
    assert stat.S_IMODE(Path("a.sqsh").stat().st_mode) == 0o644


@pytest.mark.parametrize(("rival", "status"), [("old", 1), ("new", 0)])
def test_of_two_conversions_onto_the_same_names_the_loser_says_so(rival, status):
    hook = f"""
replace = os.replace
def between_the_two(source, target):
    if str(target).endswith("a.sif"):
        subprocess.run({[*imgbuild_command(), "convert", rival, *BOTH]}, check=True)
    replace(source, target)
os.replace = between_the_two
"""
    said = with_hook(hook, "convert", "new", *BOTH, env={"IMGBUILD_THREADS": 1}, status=status).stderr
    assert ("another process has replaced a.sqsh" in said) == bool(status)
    imgbuild("convert", "new", *BOTH)
    assert run("unsquashfs", "-cat", "a.sqsh", "which").stdout == "new"
    assert Path("a.sif").read_bytes().endswith(Path("a.sqsh").read_bytes())


@pytest.mark.testbed
@pytest.mark.parametrize(("moment", "leftovers"), [("replace", 1), ("fsync", 2)])
@pytest.mark.parametrize("then", ["convert", "prune"])
def test_the_next_run_removes_what_a_killed_one_has_left(moment, leftovers, then):
    with like_nfs() as nfs:
        words, env = (
            ["convert", "new", "--sqsh", nfs / "a.sqsh", "--sif", nfs / "a.sif"],
            {"IMGBUILD_CACHE": nfs / "cache"},
        )
        with_hook(f"os.{moment} = lambda *_: os.kill(os.getpid(), 9)", *words, env=env, status=-9)
        assert len([path for path in nfs.rglob(".*") if path.stat().st_size > 3_000_000]) == leftovers
        imgbuild(*(words if then == "convert" else ["cache", "prune"]), env=env)
        assert not list((nfs if then == "convert" else nfs / "cache").rglob(".*"))
