"""`job` and `run` with an image that nobody has adapted."""

import os
import re
from pathlib import Path

import pytest

from testbed.machine import USER, imgbuild, imgbuild_json, new_directory, run, write
from testbed.runtimes import docker_run, needs_enroot
from testbed.slurm import RUNTIMES, needs_pyxis, submit
from testbed.traps import glvnd

pytestmark = pytest.mark.usefixtures("work")
HOSTS = {
    "SSL_CERT_FILE": "/etc/pki/tls/cert.pem",
    "R_LIBS_USER": "/data/ada/R",
    "PERL5LIB": "/data/ada/perl5",
    "PYTHONUSERBASE": "/data/ada/python",
    "JAVA_HOME": "/data/java",
    "CC": "icx",
    "LC_ALL": "de_DE.UTF-8",
    "GROMACS_DIR": "/usr/share",
    "SOLVER_PATH": "/data/a:/usr/lib",
    "EBVERSIONGCC": "13",
}
USERS = {
    "OMP_NUM_THREADS": "3",
    "HF_HOME": "/scratch/ada/hf",
    "XLA_FLAGS": "--x=/a",
    "MODEL": "https://a/lib",
    "FC": "f",
    "SPLIT": "/opt/splits/a",
    "S3_PREFIX": "/apps/run7",
}
VOLUME = "cat /var/lib/aligner/index && echo ' more' >>/var/lib/aligner/index && touch /var/lib/owned/new"


def converted(image):
    files = {kind: new_directory("vendor") / f"a.{kind}" for kind in ("sqsh", "sif")}
    imgbuild("convert", image, "--sqsh", files["sqsh"], "--sif", files["sif"])
    return files


@pytest.fixture(scope="module")
def files(vendors_image):
    return converted(vendors_image)


@pytest.mark.parametrize("kind", RUNTIMES)
def test_a_job_gets_the_users_settings_and_its_volumes_and_nothing_of_the_hosts(cluster, files, kind):
    script = imgbuild("job", files[kind], "--env", "FC", "--", "sh", "-c", f"env; {VOLUME}").stdout
    done = submit(cluster, script, user=True, env=[f"{name}={value}" for name, value in (HOSTS | USERS).items()])
    found = dict(line.split("=", 1) for line in done.output.splitlines() if "=" in line)
    assert done.status == 0 and "seeded" in done.output, done.output
    assert {name: found[name] for name in HOSTS | USERS if name in found} == USERS
    [named] = re.findall(r"not passed on.*: (.*)", done.output)
    assert {"GROMACS_DIR", "SOLVER_PATH", "JAVA_HOME"} <= set(named.split()) and not set(USERS) & set(named.split())


@pytest.mark.parametrize("kind", RUNTIMES)
def test_what_a_variable_names_on_the_cluster_is_mounted(cluster, small, kind):
    # Runtimes mount /var/tmp, where the tests' directories are, by themselves. Each node has its own /tmp.
    write(cluster.disks[0] / f"{kind}/opt", "beside")
    (home := cluster.disks[0] / kind / "hf").mkdir()
    run("chown", "-R", f"{USER}:", home.parent)
    env = [f"HF_HOME=/tmp/{kind}/hf", f"TORCH_HOME=/tmp/{kind}/new", "NCCL_CONF_FILE=/etc/debian_version"]
    script = 'touch "$HF_HOME/f" "$TORCH_HOME/f" && cat "$NCCL_CONF_FILE" && ! test -e "$HF_HOME/../opt"'
    done = submit(
        cluster, imgbuild("job", small[kind], "--nodelist=one", "--", "sh", "-c", script).stdout, user=True, env=env
    )
    assert done.status == 0 and Path("/etc/debian_version").read_text() in done.output, done.output
    assert (home / "f").exists() and (home.parent / "new/f").exists()


@needs_pyxis
def test_under_pyxis_kept_caches_start_with_the_images_files_too(cluster, files):
    done = submit(cluster, imgbuild("job", files["sqsh"], "--keep-caches", "--", "sh", "-c", VOLUME).stdout, user=True)
    assert done.status == 0 and "seeded" in done.output, done.output


def test_an_interactive_job_gets_the_same_variables(cluster, files):
    line = imgbuild("job", files["sif"], "--interactive", "--env", "FC", "--", "env").stdout
    env = [f"{name}={value}" for name, value in (HOSTS | USERS).items()]
    shown = run(*cluster(True), *env, "script", "-qec", line, os.devnull, timeout=60).stdout
    assert {name for name in HOSTS | USERS if re.search(f"(?m)^{name}=", shown)} == set(USERS)


def test_a_job_takes_the_images_glvnd(cluster, files, work):
    write("libGLdispatch.so.0", glvnd(b"GLIBC_9."))
    load = "LD_PRELOAD=libGLdispatch.so.0 /bin/bash -c 'cat /proc/$$/maps; :'"
    script = imgbuild(
        "job",
        files["sif"],
        "--bind",
        "libGLdispatch.so.0:/.singularity.d/libs/libGLdispatch.so.0",
        "--",
        "sh",
        "-c",
        load,
    ).stdout
    assert "/usr/lib/libGLdispatch.so.0" in (done := submit(cluster, script)).output, done.output


@pytest.mark.parametrize("runtime", ["docker", "apptainer", "namespace", pytest.param("enroot", marks=needs_enroot)])
def test_run_finds_what_the_image_has_in_a_volume_and_keeps_what_it_writes(vendors_image, dockerd, runtime, work):
    command = ["run", f"oci:{vendors_image}", "--runtime", runtime, "--", "sh", "-c", VOLUME]
    shown = [imgbuild(*command, env={"IMGBUILD_SCRATCH": work}).stdout for _ in range(2)]
    assert shown == ["seeded", "seeded more\n"]


@pytest.fixture(scope="module")
def with_hydra(handmade, bundled):
    """Debian's own mpiexec, without the rest of the bundled image."""
    pack = "cd /usr/bin; tar -chf - $PWD/mpiexec.hydra $PWD/hydra_pmi_proxy $(ldd mpiexec.hydra | grep -o '/[^ ]*')"
    layer = docker_run(bundled("mpich")["image"], "sh", "-c", pack, text=False).stdout
    return handmade({"bin/mpiexec": '#!/bin/sh\nexec /usr/bin/mpiexec.hydra "$@"\n'}, {}, layer)


@pytest.mark.parametrize("kind", RUNTIMES)
def test_the_images_own_mpiexec_starts_two_ranks_in_a_job(cluster, with_hydra, kind):
    script = imgbuild("job", converted(with_hydra)[kind], "--", "sh", "-c", "mpiexec -n 2 echo rank").stdout
    done = submit(cluster, script)
    assert (done.status, done.output.split().count("rank")) == (0, 2), done.output


def test_after_adapt_it_does_so_under_the_users_own_srun(cluster, with_hydra):
    imgbuild("adapt", with_hydra, "--sif", "a.sif")
    srun = [*cluster(), "srun", "apptainer", "-s", "exec", "--userns", "a.sif", "mpiexec", "-n", "2", "echo", "rank"]
    assert run(*srun, timeout=60).stdout == "rank\nrank\n"


@pytest.mark.heavy
def test_verify_tries_that_mpiexec(with_hydra, dockerd):
    [before] = imgbuild_json("verify", with_hydra, status=1)
    assert "mpiexec" in {finding["name"] for route in before["routes"] for finding in route["findings"]}
    imgbuild("adapt", with_hydra, "--tag", "localhost/adapted/hydra:1", "--engine", "docker")
    assert imgbuild_json("verify", "docker-daemon:localhost/adapted/hydra:1")[0]["ok"]


def test_run_takes_the_images_glvnd_and_an_image_beyond_the_caches_limit(vendors_image, work):
    write("libGLdispatch.so.0", glvnd(b"GLIBC_9."))
    load = "LD_PRELOAD=libGLdispatch.so.0 /bin/bash -c 'cat /proc/$$/maps; :'"
    options = ["--runtime", "apptainer", "--bind", "libGLdispatch.so.0:/.singularity.d/libs/libGLdispatch.so.0"]
    small = {"IMGBUILD_CACHE": work / "cache", "IMGBUILD_CACHE_LIMIT": "1MB", "IMGBUILD_SCRATCH": work}
    done = imgbuild("run", f"oci:{vendors_image}", *options, "--", "sh", "-c", load, env=small)
    assert "/usr/lib/libGLdispatch.so.0" in done.stdout


@pytest.mark.parametrize("kind", RUNTIMES)
def test_variables_in_lower_case_keep_their_values(cluster, small, kind):
    names = ["gpu", "image", "script", "name", "work", "home", "job_name"]
    script = imgbuild("job", small[kind], "--env=name", "--", "env").stdout
    done = submit(cluster, script, user=True, env=[f"{name}=mine" for name in names])
    assert sorted(re.findall(r"(?m)^([a-z_]+)=mine$", done.output)) == sorted(names), done.output
