"""A limit of the machine gives less parallel work, or one error that names it."""

import os
import random
import re
from pathlib import Path

import pytest

from testbed.layouts import entry, layout
from testbed.machine import LOGIN_USER, imgbuild, imgbuild_command, new_directory, run, user_variables, write

pytestmark = pytest.mark.usefixtures("work")
CONVERT = ("convert", "image", "--sqsh", "a.sqsh", "--sif", "a.sif")


def assert_works_or_names(done, limit):
    assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr
    assert not done.returncode or limit in done.stderr, done.stderr


def small_image():
    return layout("image", [[entry("noise", random.Random(1).randbytes(3_000_000))], ["a=1"]])


@pytest.mark.heavy
def test_under_ulimit_v_doctor_works_or_names_the_limit():
    layout("image", [["bin/sh=", *(f"d{n // 500}/file-{n}={n}" for n in range(150_000))]])
    statuses = []
    for megabytes in (300, 120, 100, 85, 70, 55):
        limited = ["prlimit", f"--as={megabytes << 20}", *imgbuild_command(), "doctor", "image", "--json"]
        statuses.append((done := run(*limited, env={"IMGBUILD_CACHE": new_directory("cache")}, status=None)).returncode)
        assert_works_or_names(done, f"`ulimit -v` allows {megabytes * 1024:,} kB")
    assert (statuses[0], statuses[-1]) == (0, 1)


def test_under_ulimit_u_a_conversion_works_and_a_build_names_the_limit(remote_busybox):
    small_image()
    write(
        "imgbuild.yaml", f"name: app\nbase: {remote_busybox}\nsteps: [run: 'true | true | true | true # {os.getpid()}']"
    )
    limited = ["prlimit", "--nproc=4", *imgbuild_command(LOGIN_USER)]
    run(*limited, *CONVERT, user=LOGIN_USER)
    run(*limited, "convert", f"docker://{remote_busybox}", "--sif", "b.sif", user=LOGIN_USER)
    for count in (1, 2, 4):
        limited[1] = f"--nproc={count}"
        done = run(*limited, "build", "--engine", "builtin", user=LOGIN_USER, status=None)
        assert_works_or_names(done, f"`ulimit -u` allows {count} ")


def test_threads_that_cannot_start_leave_the_work_to_the_others():
    """As when the user's other processes have used up a generous limit."""
    small_image()
    imgbuild("convert", "image", "--sqsh", "reference.sqsh")
    for allowed in (0, 1, 3):
        code = f"""
import itertools, threading
start, count = threading.Thread.start, itertools.count()
def refusing(thread):
    if next(count) >= {allowed}:
        raise RuntimeError("can't start new thread")
    start(thread)
threading.Thread.start = refusing
from imgbuild.cli import main
main()"""
        run(imgbuild_command()[0], "-c", code, *CONVERT, env={"IMGBUILD_CACHE": new_directory("cache")})
        assert Path("a.sqsh").read_bytes() == Path("reference.sqsh").read_bytes()


def test_without_a_home_and_a_passwd_entry_only_the_cache_needs_a_place(remote_busybox):
    write("imgbuild.yaml", f"name: app\nbase: {remote_busybox}\nsteps: [copy: {{from: ., to: /app/}}]")
    nobody = ["setpriv", "--reuid=45678", "--regid=45678", "--clear-groups", "env", "-u", "HOME", "-u", "USER"]
    nobody += ["-u", "XDG_RUNTIME_DIR", "PYTHONDONTWRITEBYTECODE=1", *imgbuild_command(LOGIN_USER)]
    env = user_variables(LOGIN_USER) | {"IMGBUILD_CACHE": None}
    run(*nobody, "generate", env=env)
    for words in (["build", "--format", "sif"], ["doctor", f"docker://{remote_busybox}"], ["cache"]):
        said = run(*nobody, *words, env=env, status=1).stderr
        assert "HOME is not set" in said and "IMGBUILD_CACHE" in said and "Traceback" not in said
    run(*nobody, "build", "--format", "sif", env=env | {"IMGBUILD_CACHE": new_directory("cache")})


@pytest.mark.parametrize("full", ["IMGBUILD_CACHE", "IMGBUILD_SCRATCH", "--output"])
def test_a_full_disk_is_named_with_the_setting_that_moves_it(remote_busybox, tmpfs, work, full):
    write("imgbuild.yaml", f"name: app\nbase: {remote_busybox}\nsteps: [run: head -c 9000000 /dev/urandom >/noise]")
    for size in ("300k", "6m"):
        tmpfs(f"small-{size}", size)
        settings = {name: new_directory("roomy") for name in ("IMGBUILD_CACHE", "IMGBUILD_SCRATCH", "--output")}
        settings[full] = work / f"small-{size}"
        options = ["--engine", "builtin", "--format", "sqsh,sif", "--output", settings.pop("--output")]
        error = re.split(
            "error: |imgbuild.yaml:3:9: ", imgbuild("build", *options, env=settings, status=1).stderr, maxsplit=1
        )[1]
        assert f"{work}/small-{size}" in error and full in error, error
