"""Lock files, matrices, bake files, builds side by side, and the workflow."""

import json
import os
import re
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import yaml

from testbed.bases import derive, publish
from testbed.layouts import add_blob, add_image, write_index
from testbed.machine import CHECKOUT, imgbuild, imgbuild_command, imgbuild_json, new_directory, run, spawn, write
from testbed.registries import PASSWORD
from testbed.runtimes import docker_config, docker_run
from testbed.services import docker_daemon, wait_until, web_server

pytestmark = pytest.mark.usefixtures("work")
OCI = "org.opencontainers.image."
DOCKER = ("--engine", "docker")
each_engine = pytest.mark.parametrize("engine", ["docker", pytest.param("buildah", marks=pytest.mark.heavy)])
LOCK_VERSION_1 = """{"version": 1, "variants": {"app:latest": {"linux/amd64": {
  "bases": {"debian:trixie-slim": "sha256:1111111111111111111111111111111111111111111111111111111111111111"},
  "inputs": "sha256:f8bb8c408b5d10bdd19067e67a062f9e3046f6479e9809c7548b115f94c48980",
  "environment": {"TOOL": "$ORIGIN/\\"x\\"", "LINES": "a\\nb"}}}}}"""
EVERY_STEP = f"""
name: app
base: debian:trixie-slim
stages: {{s: {{steps: [run: make]}}}}
steps:
  - packages: [git]
  - fetch: {{url: "http://127.0.0.1:1/a", sha256: "{"0" * 64}", to: /a}}
  - workdir: /w
  - copy: {{from: data, to: data}}
  - copy: {{stage: s, from: /x, to: /y}}
  - file: {{path: f, content: text}}
  - env: {{A: 1, PATH: {{prepend: /w}}}}
  - alias: {{go: /w/go}}
  - user: 1000
  - labels: {{a: b}}
checks: [go]
"""


def unique():
    return os.urandom(4).hex()


def remote(image, *options):
    return json.loads(run("skopeo", "inspect", "--tls-verify=false", *options, f"docker://{image}").stdout)


def move(tag, busybox, registry, text):
    """Point a tag in the registry at a new image."""
    made = publish(derive(f"moving-{unique()}", f"FROM {busybox}\nRUN {text}"), registry)
    run("skopeo", "copy", "--src-tls-verify=false", "--dest-tls-verify=false", f"docker://{made}", f"docker://{tag}")


def matrix(*options, **more):
    [line] = imgbuild("matrix", *options, **more).stdout.splitlines()
    return [entry["variant"] for entry in json.loads(line)["include"]]


@each_engine
def test_a_lock_pins_the_base_and_gives_generated_files_their_env(busybox, registry, engine, monkeypatch):
    monkeypatch.setenv("IMGBUILD_ENGINE", engine)
    move(base := f"{registry}/base-{unique()}:1", busybox, registry, "echo export AGE=old >/root/.profile")
    write("imgbuild.yaml", f"name: pinned\nbase: {base}\nsteps: [copy: {{from: ., to: /src}}]")
    write(".dockerignore", "images")
    assert "there is no imgbuild.lock" in imgbuild("build", "--locked", status=1).stderr
    [entry], first = imgbuild_json("lock"), remote(base)["Digest"]
    assert (entry["bases"], entry["environment"]) == ({base: first}, {"AGE": "old"})
    imgbuild("generate", "--locked")
    assert all(text in Path("images/latest/Dockerfile").read_text() for text in (f"{base}@{first}", 'ENV AGE="old"'))
    assert first in Path("images/latest/Singularity.def").read_text()

    move(base, busybox, registry, "echo export AGE=new >/root/.profile")
    [built] = imgbuild_json("build", "--locked", "--pull", "--push", "--image", f"{registry}/pinned")
    pushed = remote(built["image"])
    assert "AGE=old" in pushed["Env"] and pushed["Labels"][f"{OCI}base.digest"] == first
    write("imgbuild.lock", Path("imgbuild.lock").read_text().replace('"old"', '"other"'))
    assert "now differ in AGE" in imgbuild("build", "--locked", status=1).stderr
    write("new-file", "")
    assert "has changed since" in imgbuild("build", "--locked", status=1).stderr
    assert "warning: imgbuild.lock is stale" in imgbuild("generate").stderr
    assert imgbuild_json("lock", "--bases-only")[0]["bases"][base] == remote(base)["Digest"] != first
    imgbuild("generate", "--locked")
    assert "now has the base" in imgbuild("generate", "--locked", "--base", busybox, status=1).stderr


def test_a_lock_of_version_1_stays_valid_and_other_versions_are_refused():
    write("imgbuild.yaml", EVERY_STEP)
    write("data/one", "1")
    write("imgbuild.lock", LOCK_VERSION_1)
    imgbuild("generate", "--locked", "--platform", "amd64")
    text = Path("images/latest/Dockerfile").read_text()
    assert r'ENV TOOL="\$ORIGIN/\"x\""' in text and "Apptainer: LINES" in text and "@sha256:1111" in text
    for wrong, words in (('{"version": 2}', "format version 2"), ("<<<<<<<", "imgbuild.lock:1"), ("[]", "malformed")):
        write("imgbuild.lock", wrong)
        assert words in imgbuild("generate", status=2).stderr


def test_an_image_says_how_it_was_made(remote_busybox):
    write("imgbuild.yaml", f"name: told\nbase: {remote_busybox}\nsteps: [labels: {{{OCI}title: Mine}}, run: 'true']")
    identity = ["-c", "user.name=a", "-c", "user.email=a@localhost"]
    for words in (
        ["init"],
        ["commit", "--allow-empty", "-m", "a"],
        ["remote", "add", "origin", "https://a:token@h/r.git"],
    ):
        run("git", *identity, *words)
    [built] = imgbuild_json("build", *DOCKER, "--tag-suffix=-v1")
    labels = {name.removeprefix(OCI): text for name, text in docker_config(built["image"])["Labels"].items()}
    assert (labels["title"], labels["version"], labels["source"]) == ("Mine", "latest-v1", "https://h/r")
    assert (labels["base.name"], labels["base.digest"]) == (remote_busybox, remote(remote_busybox)["Digest"])
    assert labels["revision"] == run("git", "rev-parse", "HEAD").stdout.strip() and labels["created"].endswith("Z")
    record = json.loads(docker_run(built["image"], "cat", "/.imgbuild/recipe.json").stdout)
    assert (record["format"], record["base"], record["steps"][1]) == (1, remote_busybox, {"run": "true"})


def test_syft_lists_the_packages(debian):
    write("imgbuild.yaml", f"name: listed\nbase: {debian}")
    assert "syft is not" in imgbuild("build", *DOCKER, "--sbom", env={"PATH": "/usr/bin"}, status=1).stderr
    for options, key in (([], "components"), (["--sbom-format", "spdx"], "packages")):
        [built] = imgbuild_json("build", *DOCKER, "--sbom", *options)
        assert "coreutils" in {item["name"] for item in json.loads(Path(built["sbom"]).read_text())[key]}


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


@each_engine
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


def test_the_workflow_is_valid_and_this_repository_has_the_same():
    write("imgbuild.yaml", "mine")
    imgbuild("init", "--github")
    ours, theirs = CHECKOUT / ".github/workflows/images.yml", Path(".github/workflows/images.yml")
    run("actionlint", theirs, *ours.parent.iterdir())
    assert ours.read_text().replace(" || '.'", "") == theirs.read_text() and Path("imgbuild.yaml").read_text() == "mine"
    assert "exists already" in imgbuild("init", "--github", status=2).stderr
    for job in (job for name, job in yaml.safe_load(theirs.read_text())["jobs"].items() if name.startswith("try")):
        assert not re.search(r"secrets\.|id-token|\bpush\b", json.dumps(job))


def test_the_workflows_own_commands_publish_what_has_changed(busybox, password_registry, authority, work):
    write("imgbuild.yaml", f"name: app\nbase: {busybox}\nvariants: {{a: {{}}}}\nchecks: ['true']")
    imgbuild("init", "--github")
    workflow, image = (
        yaml.safe_load(Path(".github/workflows/images.yml").read_text()),
        f"{password_registry}/{unique()}",
    )
    known = {"vars.IMGBUILD_IMAGE": image, "secrets.IMGBUILD_USERNAME": "ada", "secrets.IMGBUILD_PASSWORD": PASSWORD}
    write("bin/imgbuild", f'#!/bin/sh\nexec {" ".join(imgbuild_command())} "$@"\n', 0o755)

    def job(name, **given):
        """Runs the steps that call imgbuild, as a runner would. Gives the matrix, if the job makes one."""
        runner = {"GITHUB_OUTPUT": write("output", ""), "GITHUB_STEP_SUMMARY": "summary.md"}
        runner |= {"PATH": f"{work}/bin:{os.environ['PATH']}", "SSL_CERT_FILE": authority.certificate}
        for step in (step for step in workflow["jobs"][name]["steps"] if "imgbuild " in step.get("run", "")):
            env = workflow["env"] | workflow["jobs"][name].get("env", {}) | step.get("env", {})
            values = {key: (known | given).get(text.strip("${ }"), "") for key, text in env.items()}
            run("bash", "-e", "-c", step["run"], env=runner | values)
        return json.loads(Path("output").read_text().removeprefix("matrix=") or "null")

    for plan, build in (("try-plan", "try"), ("plan", "publish")):
        assert job(plan) == {"include": [{"variant": "a"}]}
        job(build, **{"matrix.variant": "a"})
    assert job("plan") == {"include": []} and f"{image}:a@sha256:" in Path("summary.md").read_text()
    assert remote(f"{image}:a-sif", "--raw", "--creds", f"ada:{PASSWORD}")["layers"][0]["mediaType"].endswith(".sif")
