"""A vendor's image on a hostile cluster: `doctor` names each trap, `verify` falls into it, and `adapt` removes it."""

import json
import shutil

import pytest

from testbed.catalog import complaints
from testbed.machine import imgbuild, imgbuild_command, new_directory, run, write
from testbed.runtimes import apptainer, docker_config, docker_run
from testbed.slurm import PLUGIN
from testbed.traps import glvnd

pytestmark = pytest.mark.usefixtures("work")
ADAPTED = "localhost/adapted/hostile:1"
TRAPS = "entrypoint bashrc-env path-reset closed-files home-packages volume cuda-cache gpu-vars vulkan-icd host-glvnd"


@pytest.fixture(scope="module")
def adapted(vendors_image, dockerd):
    sif = new_directory("adapted") / "a.sif"
    imgbuild("adapt", vendors_image, "--tag", ADAPTED, "--engine", "docker", "--sif", sif)
    return sif


def test_verify_fails_before_the_repair(vendors_image, dockerd):
    assert complaints(vendors_image) == {*TRAPS.split(), "credentials"}
    [verdict] = json.loads(imgbuild("verify", vendors_image, "--json", status=1).stdout)
    found = {row["route"]: {(f["kind"], f["name"]) for f in row["findings"]} for row in verdict["routes"]}
    assert {("files", "/opt/aligner"), ("files", "/var/lib/owned")} <= found["docker run, other user"]
    assert ("host", "python3") in found["docker run, read-only"]
    lost = {("environment", name) for name in ("SPARK_HOME", "_JAVA_OPTIONS", "__GLX_VENDOR_LIBRARY_NAME")}
    assert {*lost, ("host", "python3"), ("host", "glvnd")} <= found["apptainer exec"]
    assert found["GPU settings"] == {("gpu", "gpu-vars"), ("gpu", "vulkan-icd")}
    assert not shutil.which("enroot") or ("host", "CC") in found["enroot start"]
    assert "job, apptainer" in verdict["not_tried"]


def test_verify_passes_after_it_and_says_what_it_did_not_try(adapted, cluster):
    assert complaints(f"docker-daemon:{ADAPTED}") == {"credentials"}
    lines = run(*cluster(), *imgbuild_command(), "verify", f"docker-daemon:{ADAPTED}").stdout.splitlines()
    assert lines[-1].startswith("Not tried: ") and "a GPU" in lines[-1] and "job, apptainer" not in lines[-1]
    assert ("job, pyxis" in lines[-1]) == (PLUGIN is None)
    assert "graphics" in "".join(docker_config(ADAPTED)["Env"])


def test_an_adapted_image_is_compared_with_its_original(handmade):
    wrapper = handmade({"start": '#!/bin/sh\nexport SPARK_HOME=/opt/spark\nexec "$@"\n'}, {"Entrypoint": ["/start"]})
    imgbuild("adapt", wrapper, "--entrypoint", "strip", "--sif", "a.sif")
    assert "SPARK_HOME is not set" in imgbuild("verify", "a.sif", status=1).stdout


def test_another_user_runs_its_programs_and_writes_but_reads_no_credential(adapted):
    script = "align; echo more >>/var/lib/aligner/index; touch /var/lib/owned/f; ! cat /opt/aligner/.netrc"
    assert docker_run(ADAPTED, "sh", "-ec", script, options=["--user", "1457"]).stdout == "aligned\n"


def test_the_images_packages_win_unless_the_user_says_otherwise(adapted, work):
    version = run("/usr/bin/python3", "-c", "import sys; print('%d.%d' % sys.version_info[:2])").stdout.strip()
    write(f"home/.local/lib/python{version}/site-packages/numpy.py", "V = 'user'")
    show, home = ["python3", "-c", "import numpy; print(numpy.V)"], ["--home", work / "home"]
    assert apptainer("exec", adapted, *show, options=home).stdout == "image\n"
    assert apptainer("exec", adapted, *show, options=[*home, "--env", "PYTHONNOUSERSITE="]).stdout == "user\n"


def test_the_images_glvnd_comes_first_and_the_vendors_library_is_still_found(vendors_image, adapted, work):
    write("host/libGLdispatch.so.0", glvnd(b"GLIBC_9."))
    write("host/libEGL_nvidia.so.0", glvnd())
    imgbuild("convert", vendors_image, "--sif", "before.sif")
    load = ["sh", "-c", "LD_PRELOAD='libGLdispatch.so.0 libEGL_nvidia.so.0' /bin/bash -c 'cat /proc/$$/maps; :'"]
    nv = [f"--bind={path}:/.singularity.d/libs/{path.name}" for path in (work / "host").iterdir()]
    assert "GLIBC_9" in apptainer("exec", "before.sif", *load, options=nv, status=1).stderr
    maps = apptainer("exec", adapted, *load, options=nv).stdout
    assert "/usr/lib/libGLdispatch.so.0" in maps and "/.singularity.d/libs/libEGL_nvidia.so.0" in maps


def test_a_recipe_on_that_base_repairs_it_too(vendors_image, dockerd):
    imgbuild("convert", vendors_image, "--tag", "localhost/hostile:1", "--engine", "docker")
    steps = "[use: cluster-defaults, use: vulkan-icd, use: nvidia, file: {path: /bin/Rscript, content: '', mode: 0755}]"
    write("imgbuild.yaml", f"name: hostile\nbase: localhost/hostile:1\nentrypoint: bake\nsteps: {steps}")
    imgbuild("build", "--engine", "docker")
    expected = {"SPARK_HOME=/opt/spark", "_JAVA_OPTIONS=-Xmx1g", "PYTHONNOUSERSITE=1", "R_LIBS_USER=/nonexistent"}
    assert expected <= set(docker_config("localhost/hostile:latest")["Env"])
    assert complaints("docker-daemon:localhost/hostile:latest") == {"credentials"}
