"""Matrices, bake files, and builds of several variants or platforms."""

import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from testbed.layouts import add_blob, add_image, write_index
from testbed.machine import imgbuild, imgbuild_command, imgbuild_json, new_directory, run, spawn, write
from testbed.published import WITH_REMOTE_CACHE, each_engine, matrix, move, remote, unique
from testbed.runtimes import docker_run
from testbed.services import docker_daemon, wait_until, web_server

pytestmark = pytest.mark.usefixtures("work")
DOCKER = ("--engine", "docker")


def test_changed_lists_exactly_the_variants_whose_inputs_differ(busybox, registry):
    move(base := f"{registry}/base-{unique()}:1", busybox, registry, "touch /one")
    variants = "{a: {steps: [use: tool]}, b: {}, c: {steps: [use: outer]}}"
    write("imgbuild.yaml", f"name: app\nbase: {base}\nvariants: {variants}")
    write("blocks/tool.yaml", "steps: [copy: {from: tool.sh, to: /}]")
    write("blocks/outer.yaml", "steps: [use: tool]")
    write("blocks/tool.sh", "1")
    changed = ["--changed", "--image", image := f"{registry}/app-{unique()}"]
    assert matrix() == matrix(*changed) == ["a", "b", "c"]
    imgbuild("build", "--all", "--push", "--image", image, "--jobs", "3", *DOCKER)
    write("imgbuild.yaml", "# A comment moves every line.\n" + Path("imgbuild.yaml").read_text())
    assert matrix(*changed) == []
    write("blocks/outer.yaml", "steps: [use: tool, run: 'true']")
    assert matrix(*changed) == ["c"]
    write("blocks/tool.sh", "2")
    assert matrix(*changed) == ["a", "c"]
    imgbuild("lock", "--bases-only")
    move(base, busybox, registry, "touch /two")
    assert matrix(*changed) == ["a", "c"]
    Path("imgbuild.lock").unlink()
    assert matrix(*changed) == ["a", "b", "c"]
    assert "needs --image" in imgbuild("matrix", "--changed", status=2).stderr
    assert "Connection refused" in imgbuild("matrix", "--changed", "--image", "127.0.0.1:1/app", status=1).stderr


def test_variants_with_a_licence_are_opt_in():
    accepted = {"IMGBUILD_SET": "hpcx.accept_licence=true"}
    assert "hpcx" not in matrix() and "hpcx" in matrix(env=accepted) and matrix("--variant", "hpcx*") == []
    imgbuild("build", "--variant", "mpich", "--dry-run", env=accepted)


def test_buildx_takes_the_bake_file(remote_busybox, registry):
    write(
        "imgbuild.yaml",
        f"name: app\nbase: {remote_busybox}\nvariants: {{a.1: {{steps: [run: 'echo 1 >/a']}}, b: {{}}}}",
    )
    naming = ["--image", image := f"{registry}/baked-{unique()}"]
    options = ["--platform", "amd64,arm64", "--cache-to", f"{registry}/cache", "--output", "a ${b}"]
    write("wide.json", imgbuild("matrix", "--format", "bake", *naming, *options).stdout)
    targets = json.loads(run("docker", "buildx", "bake", "--file", "wide.json", "--print").stdout)["target"]
    assert [target["tags"] for target in targets.values()] == [[f"{image}:a.1"], [f"{image}:b"]]
    assert targets["b"]["platforms"] == ["linux/amd64", "linux/arm64"] and Path("a ${b}/b/Dockerfile").exists()
    write("docker-bake.json", imgbuild("matrix", "--format", "bake", "--network", "host", *naming).stdout)
    run("docker", "buildx", "bake", "--allow", "network.host", "a_1")
    run("docker", "push", f"{image}:a.1")
    assert docker_run(f"{image}:a.1", "cat", "/a").stdout == "1\n" and matrix("--changed", *naming) == ["b"]


@each_engine
def test_variants_run_side_by_side_share_their_steps_and_survive_a_failure(busybox, engine):
    meeting = threading.Barrier(2, timeout=60)

    def respond(request):
        if request.path == "/meet":
            meeting.wait()
        return 200, {}, b""

    with web_server(respond) as server:
        visit = f"wget -O- http://{server.address}"
        write("blocks/tool.yaml", f"build: [run: '{visit}/stage >/tool']\noutputs: [/tool]")
        own = {name: {"steps": [{"run": f"{visit}/meet # {name}"}, {"use": "tool"}]} for name in "ab"}
        variants = {"broken": {"steps": [{"run": "exit 7"}]}, **own}
        recipe = {"name": "side", "base": busybox, "steps": [{"run": f"{visit}/shared"}], "variants": variants}
        write("imgbuild.yaml", json.dumps(recipe))
        options = ["--all", "--jobs", "3", "--engine", engine, "--network", "host", "--summary", "summary.md"]
        done = imgbuild("build", *options, status=1, env={"no_proxy": "127.0.0.1", "BUILDAH_ISOLATION": "chroot"})
    assert sorted(server.seen) == ["/meet", "/meet", "/shared", "/stage"]
    rows = [line.split()[:3] for line in done.stdout.splitlines()[-3:]]
    assert rows == [[name, "linux/amd64", "FAILED" if name == "broken" else "built"] for name in variants]
    assert (
        "1 of 3 variants failed: broken" in done.stderr
        and "| broken | linux/amd64 | FAILED |" in Path("summary.md").read_text()
    )


def test_an_interrupt_ends_every_build(busybox):
    mark = f"sleep 9{os.getpid()}"
    write(
        "imgbuild.yaml",
        f"name: long\nbase: {busybox}\nvariants: {{a: {{steps: [run: {mark}1]}}, b: {{steps: [run: {mark}2]}}}}",
    )
    with spawn(*imgbuild_command(), "build", "--all", "--jobs", "2", *DOCKER, stderr=subprocess.PIPE) as process:
        wait_until(lambda: len(run("pgrep", "-f", f"^{mark}", status=None).stdout.split()) == 2, "both steps")
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=60)[1] and process.returncode == 130
    wait_until(lambda: not run("pgrep", "-f", f"^{mark}", status=None).stdout, "the steps to end")


@pytest.mark.parametrize("engine", WITH_REMOTE_CACHE)
def test_a_registry_serves_as_the_cache_of_another_machine(remote_busybox, registry, engine, work):
    write(
        "imgbuild.yaml",
        f"name: cached\nbase: {remote_busybox}\nsteps: [run: 'head -c 9 /dev/urandom >/{unique()}.random']",
    )
    cache, options = f"{registry}/cache-{unique()}", ["--engine", engine, "--format", "sqsh"]

    def made(*more, **env):
        [built] = imgbuild_json("build", *options, *more, env=env)
        return run("unsquashfs", "-cat", built["sqsh"], "*.random", text=False).stdout

    first = made("--cache-to", cache)
    if engine == "docker":
        with docker_daemon(new_directory("d")) as elsewhere:
            assert made("--cache-from", cache, **elsewhere) == first
    else:
        storage = f'[storage]\ndriver = "vfs"\ngraphroot = "{work}/graph"\nrunroot = "{work}/run"\n'
        assert made("--cache-from", cache, CONTAINERS_STORAGE_CONF=write(work / "storage.conf", storage)) == first


@each_engine
def test_several_platforms_are_pushed_as_one_index(busybox_root, registry, engine):
    """The base for arm64 is a stand-in: it says so in its config, and holds this machine's programs."""
    root, base = run("tar", "-C", busybox_root, "-cf", "-", ".", text=False).stdout, f"{registry}/two-{engine}:1"
    entries = [
        add_image("image", [root, [f"for={name}"]], {"Env": ["PATH=/bin:/usr/bin"]}, architecture=name)
        | {"platform": {"os": "linux", "architecture": name}}
        for name in ("amd64", "arm64")
    ]
    write_index("image", add_blob("image", {"schemaVersion": 2, "manifests": entries}, "index.v1+json"))
    run("skopeo", "copy", "--all", "--format", "v2s2", "--dest-tls-verify=false", "oci:image", f"docker://{base}")
    write("imgbuild.yaml", f"name: two\nbase: {base}\nsteps: [run: 'echo ${{{{ arch }}}} >>/for']")
    naming = ["--image", image := f"{registry}/two-{unique()}", "--platform", "linux/amd64,linux/arm64"]
    built = imgbuild_json("build", *naming, "--push", "--format", "sif", "--engine", engine)
    assert {found["digest"] for found in built} == {remote(image)["Digest"]}
    assert [found["artifacts"] for found in built] == [[f"{image}:latest-{name}-sif"] for name in ("amd64", "arm64")]
    for name in ("amd64", "arm64"):
        imgbuild("convert", f"docker://{image}", "--platform", name, "--sqsh", "a.sqsh")
        assert run("unsquashfs", "-cat", "a.sqsh", "for").stdout == f"{name}{name}\n"
    run("docker", "pull", image)
    assert docker_run(image, "cat", "/for").stdout == "amd64amd64\n" and matrix("--changed", *naming) == []
