"""Pushing to a real registry."""

import base64
import hashlib
import json
from pathlib import Path

import pytest
import requests

from testbed.machine import imgbuild, imgbuild_json, run, write
from testbed.services import free_port, web_server

pytestmark = pytest.mark.usefixtures("work")
each_engine = pytest.mark.parametrize("engine", ["docker", "podman", "buildah", "builtin"])


@pytest.fixture(autouse=True)
def recipe(work, busybox):
    write("imgbuild.yaml", f"name: pushed\nbase: {busybox}\nvars: {{v: 1}}\nsteps: [run: 'echo ${{{{ vars.v }}}} >/v']")


def remote_digest(image, *options):
    return json.loads(run("skopeo", "inspect", "--tls-verify=false", *options, f"docker://{image}").stdout)["Digest"]


@pytest.mark.parametrize("engine", ["docker", pytest.param("podman", marks=pytest.mark.heavy), "buildah", "builtin"])
def test_push_sends_what_was_built_last(registry, engine):
    options = ["--engine", engine, "--tag-suffix", f"-{engine}"]
    remote = [*options, "--image", f"{registry}/pushed"]
    assert "not built yet" in imgbuild("push", *remote, status=1).stderr
    digests = set()
    for version in (1, 2):
        imgbuild("build", *options, "--set", f"v={engine}{version}")
        [pushed] = imgbuild_json("push", *remote, "--set", f"v={engine}{version}")
        assert pushed["digest"] == remote_digest(f"{registry}/pushed:latest-{engine}")
        digests.add(pushed["digest"])
    assert len(digests) == 2


def test_an_image_that_is_older_than_its_recipe_is_not_pushed(registry):
    options = ["--engine", "docker", "--tag-suffix", "-stale"]
    imgbuild("build", *options)
    assert "warning" not in imgbuild("push", *options, "--image", f"{registry}/pushed").stderr
    write("imgbuild.yaml", Path("imgbuild.yaml").read_text().replace("v: 1", "v: 2"))
    said = imgbuild("push", *options, "--image", f"{registry}/never", status=1).stderr
    assert "not what a build would make now" in said and "imgbuild build --variant latest" in said
    assert requests.get(f"http://{registry}/v2/never/tags/list", timeout=10).status_code == 404


@each_engine
def test_a_refused_push_fails_and_credentials_mend_it(private_registry, engine, work):
    options = ["build", "--engine", engine, "--image", f"{private_registry}/pushed", "--push"]
    assert "cannot push" in imgbuild(*options, status=1).stderr
    credentials = {"auths": {private_registry: {"auth": base64.b64encode(b"ada:secret-word").decode()}}}
    write("credentials/config.json", json.dumps(credentials))
    [built] = imgbuild_json(*options, env={"DOCKER_CONFIG": work / "credentials"})
    assert built["digest"] == remote_digest(built["image"], "--creds", "ada:secret-word")


def test_an_absent_registry_is_found_before_the_build():
    done = imgbuild("build", "--image", f"127.0.0.1:{free_port()}/pushed", "--push", status=1)
    assert "Connection refused" in done.stderr and "Building" not in done.stderr


def test_a_registry_that_serves_something_else_fails_the_push(registry):
    def stale(request):
        if request.command in ("GET", "HEAD") and "/manifests/" in request.path:
            old = b'{"an": "old copy"}'
            return 200, {"Docker-Content-Digest": f"sha256:{hashlib.sha256(old).hexdigest()}"}, old
        headers = {name: value for name, value in request.headers.items() if name != "Transfer-Encoding"}
        answer = requests.request(
            request.command, f"http://{registry}{request.path}", headers=headers, data=request.body
        )
        return answer.status_code, answer.headers, answer.content

    imgbuild("build", "--engine", "docker", "--image", f"{registry}/stale", "--push")
    with web_server(stale) as proxy:
        failed = imgbuild("build", "--engine", "docker", "--image", f"{proxy.address}/stale", "--push", status=1)
    assert "serves another image" in failed.stderr
