"""What an image says about itself: labels, its record and its SBOM."""

import json
from pathlib import Path

import pytest

from testbed.machine import imgbuild, imgbuild_json, run, write
from testbed.published import OCI, remote
from testbed.runtimes import docker_config, docker_run

pytestmark = pytest.mark.usefixtures("work")
DOCKER = ("--engine", "docker")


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
    assert (record["format"], record["base"], record["steps"][1]) == (2, remote_busybox, {"run": {}})


def test_syft_lists_the_packages(debian):
    write("imgbuild.yaml", f"name: listed\nbase: {debian}")
    assert "syft is not" in imgbuild("build", *DOCKER, "--sbom", env={"PATH": "/usr/bin"}, status=1).stderr
    for options, key in (([], "components"), (["--sbom-format", "spdx"], "packages")):
        [built] = imgbuild_json("build", *DOCKER, "--sbom", *options)
        assert "coreutils" in {item["name"] for item in json.loads(Path(built["sbom"]).read_text())[key]}
