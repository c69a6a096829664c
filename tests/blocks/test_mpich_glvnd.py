"""The bundled mpich-glvnd, from its recipe to two MPI ranks and a rendered picture on every runtime."""

import functools
import json
import re
import shutil
from pathlib import Path

import pytest

from imgbuild.system.hosts import certificate_bundle
from testbed.bases import derive, docker_build
from testbed.catalog import leftovers
from testbed.machine import CHECKOUT, imgbuild, imgbuild_command, imgbuild_json, new_directory, run
from testbed.runtimes import apptainer, docker_run, enroot_container, mounted, needs_enroot


def selftests_pass(start):
    assert sorted(start("mpiexec", "-n", "2", "mpi-selftest").stdout.splitlines()) == ["rank 0 of 2", "rank 1 of 2"]
    return start("gl-selftest").stdout.startswith("renderer: ")


@pytest.fixture(scope="module", params=["docker", pytest.param("buildah", marks=pytest.mark.heavy)])
def job(request, debian, registry):
    directory = new_directory("main")
    command = [
        "build",
        "--variant",
        "mpich-glvnd",
        "--bootstrap",
        "--image",
        f"{registry}/hpc-{request.param}",
        "--push",
    ]
    command += ["--format", "sqsh,sif", "--output", directory, "--engine", request.param]
    [built] = imgbuild_json(*command, cwd=directory)
    return command, built


def test_docker_runs_what_was_pushed(job):
    _, built = job
    image = f"{built['image']}@{built['digest']}"
    run("docker", "pull", image)
    assert selftests_pass(lambda *command: docker_run(image, *command))
    assert "software rendering" in docker_run(image, "gl-selftest", "--gpu", status=1).stderr


@pytest.mark.parametrize("user", [False, True])
def test_apptainer_runs_the_sif(job, user):
    assert selftests_pass(lambda *command: apptainer("exec", job[1]["sif"], *command, user=user))


@needs_enroot
def test_enroot_runs_the_sqsh(job):
    with enroot_container(job[1]["sqsh"]) as start:
        assert selftests_pass(start)


def test_software_rendering_fails_the_selftest_where_a_gpu_is_present(job):
    # Any device that opens stands in for the GPU.
    image = f"{job[1]['image']}@{job[1]['digest']}"
    run("docker", "pull", image)
    start = functools.partial(docker_run, image, options=["--device=/dev/null:/dev/nvidia0"])
    assert "software rendering" in start("gl-selftest", status=1).stderr and start("gl-selftest", "--any")


def test_no_compiler_or_package_list_is_left(job):
    with mounted(job[1]["sqsh"]) as root:
        assert (root / "usr/share/glvnd/egl_vendor.d/10_nvidia.json").is_file()
    assert leftovers(job[1]["sqsh"]) == []


def test_doctor_says_only_how_to_start_its_mpi(job):
    for source in (f"docker://{job[1]['image']}", job[1]["sqsh"], job[1]["sif"]):
        [finding] = imgbuild_json("doctor", source)["findings"]
        assert finding["severity"] == "note" and "--mpi=pmi2" in finding["message"] and "has UCX" in finding["message"]


def test_the_same_build_again_rebuilds_and_recompresses_nothing(job):
    command, built = job
    again = imgbuild(*command, "--json")
    assert json.loads(again.stdout)[0]["digest"] == built["digest"]
    assert "Up to date" in again.stderr and "Compressing" not in again.stderr and "Exporting" not in again.stderr


@pytest.mark.heavy
def test_the_committed_dockerfile_builds_without_imgbuild(debian):
    # Behind a proxy, pip and conda need this machine's certificates.
    certificates = {"host.pem": Path(certificate_bundle()).read_bytes()}
    text = f"FROM {debian}\nCOPY host.pem /\nENV PIP_CERT=/host.pem SSL_CERT_FILE=/host.pem"
    base = derive("trusting", text, certificates)
    options = ["--file", CHECKOUT / "images/mpich-glvnd/Dockerfile", "--build-arg", f"BASE={base}"]
    image = docker_build(CHECKOUT / "images", "localhost/hpc:plain", *options)
    assert selftests_pass(lambda *command: docker_run(image, *command))


@pytest.mark.heavy
def test_the_committed_definition_file_builds_without_imgbuild(remote_debian, work):
    # Its base is on Docker Hub, so the bootstrapped one takes its place.
    definition = shutil.copytree(CHECKOUT / "images", work / "images") / "mpich-glvnd/Singularity.def"
    definition.write_text(re.sub(r"(?m)^From: .*", f"From: {remote_debian}", definition.read_text()))
    run("chmod", "-R", "a+rX", "images")
    sif = work / "hpc.sif"
    certificates = shutil.copy(certificate_bundle(), work / "certificates.pem")
    proxy = {f"APPTAINERENV_{name}": certificates for name in ("PIP_CERT", "SSL_CERT_FILE")}
    words = ["apptainer", "build", "--fakeroot", "--no-https", sif, "mpich-glvnd/Singularity.def"]
    run(*words, cwd="images", user=True, env=proxy)
    assert selftests_pass(lambda *command: apptainer("exec", sif, *command))


@pytest.mark.heavy
@pytest.mark.parametrize("variant", ["mpich-glvnd", "mpich-osmesa"])
def test_a_bundled_variant_agrees_on_every_route(debian, cluster, variant, work):
    imgbuild("build", "--variant", variant, "--bootstrap", "--engine", "docker")
    table = run(*cluster(), *imgbuild_command(), "verify", "--variant", variant).stdout
    assert " 0 differ" in table
