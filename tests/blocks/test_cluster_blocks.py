"""The blocks cluster-defaults and osmesa."""

import os
import pwd
import shutil
import stat
from pathlib import Path

import pytest

from testbed.machine import USER, imgbuild_json, write
from testbed.runtimes import apptainer, docker_run, enroot_container, needs_enroot

WRITE_CACHE = ["sh", "-c", 'touch "$CUDA_CACHE_PATH/kernel" && echo "$CUDA_CACHE_PATH"']


@pytest.fixture
def node_tmp(work):
    """The /tmp of a node, which all its users' containers share."""
    (work / "tmp").mkdir()
    (work / "tmp").chmod(0o1777)
    return work / "tmp"


def on_host(node_tmp, path):
    return node_tmp / Path(path.strip()).relative_to("/tmp")


def test_two_users_of_one_node_each_get_a_private_cache(baked_debian, node_tmp):
    # With --fakeroot both are uid 0 inside.
    for user, uid, more in [(False, 0, []), (True, pwd.getpwnam(USER).pw_uid, ["--fakeroot"])]:
        options = ["--bind", f"{node_tmp}:/tmp", *more]
        cache = on_host(
            node_tmp, apptainer("exec", baked_debian["sif"], *WRITE_CACHE, options=options, user=user).stdout
        )
        assert (cache / "kernel").stat().st_uid == uid
        assert stat.S_IMODE(cache.parent.stat().st_mode) == 0o700
    assert len(list(node_tmp.glob("imgbuild-*/cuda/kernel"))) == 2


@needs_enroot
def test_users_who_are_remapped_to_root_do_not_share_a_cache(baked_debian, node_tmp):
    for user in (False, True):
        with enroot_container(baked_debian["sqsh"], user) as start:
            start(*WRITE_CACHE, options=["--root", "--mount", f"{node_tmp}:/tmp"])
    assert {path.stat().st_uid for path in node_tmp.glob("*/cuda/kernel")} == {0, pwd.getpwnam(USER).pw_uid}


@pytest.mark.parametrize("squat", [lambda path: path.mkdir(0o777), lambda path: path.symlink_to("/var/tmp")])
def test_a_directory_that_somebody_else_made_is_not_used(baked_debian, node_tmp, squat):
    squat(node_tmp / "imgbuild-1457")
    options = ["--user", "1457", "--volume", f"{node_tmp}:/tmp"]
    found = docker_run(baked_debian["image"], "sh", "-lc", WRITE_CACHE[2], options=options).stdout
    assert found == "/var/tmp/imgbuild-1457/cuda\n"


def test_a_cache_that_the_user_names_is_kept(baked_debian):
    options = ["--env", "CUDA_CACHE_PATH=/scratch"]
    assert apptainer("exec", baked_debian["sif"], "printenv", "CUDA_CACHE_PATH", options=options).stdout == "/scratch\n"


def test_a_user_without_a_home_or_terminal_gets_both(baked_debian):
    script = 'touch "$HOME/f" /dataset/f /tmp_log/f /final_log/f && echo "$TERM $DATA"'
    found = docker_run(baked_debian["image"], "sh", "-lc", script, options=["--user", "1457", "--env", "TERM="])
    assert found.stdout == "xterm /tmp/imgbuild-1457/home/data\n"


@pytest.mark.heavy
def test_mesa_wins_over_injected_gl_while_the_hosts_cuda_still_loads(debian, work):
    write("imgbuild.yaml", f"name: soft\nbase: {debian}\nsteps: [use: osmesa]")
    [built] = imgbuild_json("build", "--engine", "docker", "--format", "sif")
    # Stand-ins for what --nv binds from a host with NVIDIA's driver: any shared library will do.
    library = Path(os.path.realpath(next(Path("/usr/lib").glob("*/libdl.so.2"))))
    names = ["libGL.so.1", "libEGL.so.1", "libOSMesa.so.8", "libGLdispatch.so.0", "libcuda.so.1"]
    binds = [f"--bind={shutil.copy(library, work / name)}:/.singularity.d/libs/{name}" for name in names]

    def loaded(name):
        maps = apptainer("exec", built["sif"], "sh", "-c", f"LD_PRELOAD={name} cat /proc/self/maps", options=binds)
        return f"/.singularity.d/libs/{name}" in maps.stdout, name in maps.stdout

    assert [loaded(name) for name in names] == [(False, True)] * 4 + [(True, True)]
    assert "llvmpipe" in apptainer("exec", built["sif"], "gl-selftest", options=binds).stdout
