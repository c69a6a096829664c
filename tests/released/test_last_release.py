"""What the release at e3339ff stores, written by that release itself, which comes from this checkout's history."""

import json
import os
import time
from pathlib import Path

import pytest

from testbed.machine import CHECKOUT, imgbuild, imgbuild_command, imgbuild_json, new_directory, run, write
from testbed.runtimes import docker_run
from testbed.slurm import wait_for_queue
from testbed.ssh import HOST, LoginNode

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("work")]


@pytest.fixture(scope="module")
def released(machine):
    source = new_directory("released")
    run("sh", "-c", 'git -c safe.directory="$0" -C "$0" archive e3339ff | tar -x -C "$1"', CHECKOUT, source)
    own = {"PYTHONPATH": source / "builder", "IMGBUILD_CACHE": source / "cache"}
    return lambda *argv, env=None: run(*imgbuild_command(), *argv, env=own | (env or {}), timeout=1800).stdout


def test_its_queued_job_still_runs_and_its_files_are_pruned_in_time(released, cluster, small):
    login = LoginNode(cluster)
    write("data/f", "staged")
    argv = ["submit", small["sif"], "--host", HOST, "--json"]
    old = json.loads(released(*argv, "--stage=data", "--hold", "--", "cat", "/dataset/f", env=login.env))
    stored = [Path(old["image"]), *login.home.glob("imgbuild/data/*")]

    def submit_another():
        for path in stored:
            os.utime(path, (time.time() - 40 * 86400,) * 2)
        imgbuild(
            "submit",
            small["sqsh"],
            *argv[2:],
            "--runtime=apptainer",
            "--keep=0",
            "--follow",
            "--",
            "true",
            env=login.env,
        )

    submit_another()
    run(*cluster(), "scontrol", "release", old["job"])
    wait_for_queue(cluster)
    assert "staged" in Path(old["log"]).read_text()
    submit_another()
    assert len(stored) == 2 and not any(path.exists() for path in stored) and Path(old["results"]).is_dir()


def test_libmpich_dev_gives_one_mpi_under_its_lock_and_under_a_new_one(released, debian):
    run("cp", "-r", f"{CHECKOUT}/examples/mpi-cmake/.", ".")
    options = [f"--base={debian}", "--engine=docker"]

    def libraries():
        [built] = imgbuild_json("build", "--locked", *options, timeout=1800)
        script = "find / -xdev -type f -name 'libmpi*.so.12*' ! -name '*fort*' ! -name '*cxx*'; ldd /usr/local/bin/pi"
        return docker_run(built["image"], "sh", "-c", script).stdout

    released("lock", *options)
    found = libraries()
    assert "/opt/mpi/" not in found and "libmpich.so.12 => /" in found
    imgbuild("lock", *options, timeout=1800)
    found = libraries()
    assert "libmpich" not in found and "libmpi.so.12 => /opt/mpi/mpich/lib/" in found
