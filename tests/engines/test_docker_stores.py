"""A newer Docker, with each of its image stores. In containerd's, an image's ID is not its config's digest."""

import json

import pytest

from testbed.machine import TOOLS, imgbuild, imgbuild_json, new_directory, run, write
from testbed.runtimes import docker_run
from testbed.services import docker_daemon

pytestmark = pytest.mark.usefixtures("work", "newer_docker")


@pytest.fixture(scope="module", params=["containerd", pytest.param("overlay2", marks=pytest.mark.heavy)])
def daemon(request, machine, busybox_root):
    config = json.dumps({"features": {"containerd-snapshotter": request.param == "containerd"}})
    with docker_daemon(new_directory("d"), config, TOOLS / "trixie/programs") as variables:
        store = run("docker", "info", "--format={{.DriverStatus}}", env=variables).stdout
        assert ("containerd" in store) == (request.param == "containerd")
        root = new_directory("root") / "root.tar"
        run("tar", "-C", busybox_root, "-cf", root, ".")
        # The one for arm64 is a stand-in, with this machine's programs.
        for name in ("amd64", "arm64"):
            options = [f"--platform=linux/{name}", "--change=ENV PATH=/usr/bin:/bin"]
            run("docker", "import", *options, root, f"localhost/base:{name}", env=variables)
        yield variables


@pytest.fixture
def newer_docker(daemon, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", daemon["DOCKER_HOST"])
    monkeypatch.setenv("IMGBUILD_ENGINE", "docker")
    monkeypatch.setenv("IMGBUILD_CACHE", str(new_directory("cache")))


def image_id(name):
    return run("docker", "image", "inspect", "--format={{.Id}}", name).stdout.strip()


@pytest.mark.parametrize("arch", ["amd64", "arm64"])
def test_it_builds_converts_and_pushes(registry, arch):
    steps = "[run: 'echo export A=1 >/root/.profile; echo ${{ vars.v }} >/v']"
    write("imgbuild.yaml", f"name: app\nbase: localhost/base:{arch}\nvars: {{v: 1}}\nsteps: {steps}\nchecks: [cat /v]")
    options = ["--platform", arch, "--set", "v=2"]
    imgbuild("build", "--platform", arch, "--format", "sqsh")
    [built] = imgbuild_json("build", *options, "--format", "sqsh")
    assert built["digest"] == image_id(built["image"]) and run("unsquashfs", "-cat", built["sqsh"], "v").stdout == "2\n"
    [pushed] = imgbuild_json("push", *options, "--image", f"{registry}/stores")
    imgbuild("convert", f"docker://{pushed['image']}", "--platform", arch, "--sqsh", "pulled.sqsh")
    assert "A=1" in run("unsquashfs", "-cat", "pulled.sqsh", "etc/environment").stdout


def test_an_adapted_image_is_whole_in_the_engine():
    adapted = imgbuild_json("adapt", "docker-daemon:localhost/base:amd64", "--tag", "localhost/adapted:1")
    assert adapted["digest"] == image_id("localhost/adapted:1")
    assert docker_run("localhost/adapted:1", "sh", "-c", "echo $IMGBUILD_ENV").stdout == "declared\n"
    run("docker", "save", "--output", "saved.tar", "localhost/adapted:1")
    imgbuild("convert", "saved.tar", "--sqsh", "a.sqsh", env={"IMGBUILD_CACHE": new_directory("cache")})
    assert "bin/busybox" in run("unsquashfs", "-l", "a.sqsh").stdout


def test_verify_loads_an_image_from_a_registry_and_removes_it(registry):
    imgbuild("adapt", "docker-daemon:localhost/base:amd64", "--tag", name := f"{registry}/stores:adapted", "--push")
    before = run("docker", "images", "--format={{.Repository}}:{{.Tag}}").stdout
    [verdict] = imgbuild_json("verify", f"docker://{name}")
    assert {route["route"]: route["status"] for route in verdict["routes"]}["docker exec"] == "passed"
    assert sorted(run("docker", "images", "--format={{.Repository}}:{{.Tag}}").stdout.split()) == sorted(before.split())
