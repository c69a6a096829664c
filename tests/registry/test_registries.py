"""Credentials, TLS and unreliable networks, against real registries. Neither Docker Hub nor ACR is reached."""

import collections
import json
import os
import shutil
import time
from pathlib import Path

import pytest

from imgbuild.system import web
from testbed.layouts import entry, layout, manifest_of, tar
from testbed.machine import imgbuild, imgbuild_json, new_directory, run, write
from testbed.registries import ACR_USER, PASSWORD, READ_ONLY, REFRESH_TOKEN, basic, in_front_of
from testbed.runtimes import apptainer, docker_run, enroot_container, needs_enroot
from testbed.services import web_server

pytestmark = pytest.mark.usefixtures("work")
ADA = {"IMGBUILD_USERNAME": "ada", "IMGBUILD_PASSWORD": PASSWORD}


@pytest.fixture(scope="module")
def built(busybox):
    directory = new_directory("published")
    recipe = write(directory / "imgbuild.yaml", f"name: app\nbase: {busybox}\nsteps: [run: 'echo hello >/v']")
    imgbuild("build", "--recipe", recipe, "--engine", "docker")
    return recipe


@pytest.fixture(autouse=True)
def trusted(work, authority, monkeypatch, built):
    for name, value in {"SSL_CERT_FILE": authority.certificate, "IMGBUILD_RECIPE": built}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("IMGBUILD_ENGINE", "docker")


@pytest.fixture(params=["password_registry", "token_registry"])
def secured(request):
    return request.getfixturevalue(request.param)


def fresh(host):
    return f"{host}/team/app-{os.urandom(4).hex()}"


def push(repository, *options, env=ADA, **more):
    done = imgbuild("push", "--image", repository, *options, env={"IMGBUILD_CACHE": "cache", **env}, **more)
    assert not any(secret in done.stdout + done.stderr for secret in (PASSWORD, REFRESH_TOKEN, basic(PASSWORD)))
    return done


def pulled_text(repository, env=ADA):
    shutil.rmtree("cold", ignore_errors=True)
    imgbuild("convert", f"docker://{repository}", "--sqsh", "a.sqsh", env={"IMGBUILD_CACHE": "cold", **env})
    return run("unsquashfs", "-cat", "a.sqsh", "v").stdout


def docker_credentials(config):
    return {"DOCKER_CONFIG": write("credentials/config.json", json.dumps(config)).parent.absolute()}


def test_real_clients_take_the_image_and_its_files(secured):
    name = f"{fresh(secured)}:latest"
    [pushed] = json.loads(push(name.removesuffix(":latest"), "--format", "sqsh,sif", "--json").stdout)
    assert pushed["artifacts"] == [f"{name}-sqsh", f"{name}-sif"] and pulled_text(name) == "hello\n"
    credentials = docker_credentials({"auths": {secured: {"auth": basic(PASSWORD)}}})
    run("docker", "rmi", name)
    run("docker", "pull", f"{name}@{pushed['digest']}", env=credentials)
    assert docker_run(f"{name}@{pushed['digest']}", "cat", "/v").stdout == "hello\n"
    for source, file in ((f"docker://{name}", "docker.sif"), (f"oras://{name}-sif", "oras.sif")):
        run("apptainer", "pull", "--disable-cache", "--authfile", "credentials/config.json", file, source)
        assert apptainer("exec", file, "cat", "/v").stdout == "hello\n"
    for kind in ("sqsh", "sif"):
        imgbuild("convert", f"docker://{name}-{kind}", f"--{kind}", "fetched", env=ADA)
        assert Path("fetched").read_bytes() == Path(pushed[kind]).read_bytes()
    assert Path("oras.sif").read_bytes() == Path(pushed["sif"]).read_bytes()
    assert not imgbuild_json("convert", f"oras://{name}-sif", "--sif", "fetched", env=ADA)["written"]
    imgbuild("convert", f"oras://{name}-sif", "--sqsh", "from-sif.sqsh", env=ADA)
    assert run("unsquashfs", "-cat", "from-sif.sqsh", "v").stdout == "hello\n"
    remote_id = run("docker", "inspect", "--format={{.Id}}", f"{name}@{pushed['digest']}").stdout.strip()
    assert remote_id in run("apptainer", "inspect", "oras.sif").stdout


@needs_enroot
def test_enroot_imports_what_was_pushed(registry):
    push(repository := fresh(registry))
    source = f"docker://{repository.replace('/', '#', 1)}:latest"
    run("enroot", "import", "--output", "a.sqsh", source, env={"ENROOT_ALLOW_HTTP": "y"})
    with enroot_container(Path("a.sqsh").absolute(), user=False) as start:
        assert start("cat", "/v").stdout == "hello\n"


def test_a_wrong_password_stops_the_build_before_it_starts(secured):
    env = ADA | {"IMGBUILD_PASSWORD": "not-this-word"}
    said = imgbuild("build", "--push", "--image", fresh(secured), env=env, status=1).stderr
    assert (
        "the credentials from IMGBUILD_USERNAME are wrong" in said and "Building" not in said and "not-this" not in said
    )
    assert "there are no credentials" in push(fresh(secured), env={}, status=1).stderr


def test_a_read_only_token_pulls_and_cannot_push(token_registry):
    push(repository := fresh(token_registry))
    reader = ADA | {"IMGBUILD_PASSWORD": READ_ONLY}
    assert pulled_text(repository, reader) == "hello\n"
    said = imgbuild("build", "--push", "--image", repository, env=reader, status=1).stderr
    assert "may not push" in said and "Building" not in said


@pytest.mark.parametrize("way", ["identity token", "helper", "store", "podman"])
def test_stored_credentials_of_every_kind_are_used(token_registry, work, way):
    answer = (
        {"Username": "<token>", "Secret": REFRESH_TOKEN} if way == "store" else {"Username": "ada", "Secret": PASSWORD}
    )
    write("bin/docker-credential-test", f"#!/bin/sh\ncat >/dev/null; echo '{json.dumps(answer)}'\n", 0o755)
    wrong = {token_registry: {"auth": basic("wrong")}}
    config = {
        "identity token": {"auths": {token_registry: {"auth": basic("", ACR_USER), "identitytoken": REFRESH_TOKEN}}},
        "helper": {"credHelpers": {token_registry: "test"}, "credsStore": "absent", "auths": wrong},
        "store": {"credsStore": "test", "auths": {token_registry: {}}},
        "podman": {"auths": wrong | {f"{token_registry}/team": {"auth": basic(PASSWORD)}}},
    }[way]
    env = {"PATH": f"{work}/bin:{os.environ['PATH']}"}
    if way == "podman":
        env["XDG_RUNTIME_DIR"] = write("run/containers/auth.json", json.dumps(config)).parents[1].absolute()
    else:
        env |= docker_credentials(config)
    push(repository := fresh(token_registry), env=env)
    assert pulled_text(repository, env) == "hello\n"


def test_a_helper_that_fails_is_named_without_what_it_printed(token_registry, work):
    write("bin/docker-credential-test", f"#!/bin/sh\necho {PASSWORD}; exit 1\n", 0o755)
    env = {"PATH": f"{work}/bin:{os.environ['PATH']}", **docker_credentials({"credsStore": "test"})}
    assert "credential helper failed" in push(fresh(token_registry), env=env, status=1).stderr


def test_tls_is_checked_unless_the_user_says_otherwise(password_registry, authority, work):
    repository, untrusting = fresh(password_registry), ADA | {"SSL_CERT_FILE": None, "XDG_CONFIG_HOME": work}
    assert "certificate" in push(repository, env=untrusting, status=1).stderr
    assert "Warning" not in push(repository, "--insecure", env=untrusting).stderr
    base = ["build", "--engine", "buildah", "--base", f"{repository}:latest"]
    assert "certificate" in imgbuild(*base, env=untrusting, status=1).stderr
    write(f"containers/certs.d/{password_registry}/ca.crt", authority.certificate.read_bytes())
    assert pulled_text(repository, untrusting) == "hello\n"


@pytest.mark.parametrize("engine", ["docker", "buildah"])
def test_the_password_pulls_a_base_only_from_the_registry_that_was_named(password_registry, registry, engine):
    push(base := fresh(password_registry))
    run("docker", "rmi", base)
    write("imgbuild.yaml", f"name: private\nbase: {base}\nsteps: [run: 'env >/env']")
    words = ["build", "--recipe", "imgbuild.yaml", "--engine", engine]
    assert "cannot pull the base" in imgbuild(*words, "--image", fresh(registry), env=ADA, status=1).stderr
    [made] = imgbuild_json(*words, "--image", fresh(password_registry), "--format", "sqsh", env=ADA)
    assert PASSWORD not in run("unsquashfs", "-cat", made["sqsh"], "env").stdout


def test_a_busy_registry_is_waited_for(secured, authority):
    asked = collections.defaultdict(list)

    def busy(request, forward):
        kind = request.command, "/manifests/" in request.path
        asked[kind].append(time.monotonic())
        return (
            (429, {"Retry-After": 1}, b"")
            if kind in [("PUT", True), ("GET", False)] and not asked[kind][1:]
            else forward()
        )

    with in_front_of(secured, authority, busy) as proxy:
        assert "429 Too Many Requests; trying again in 1 s" in push(repository := fresh(proxy.address)).stderr
        assert pulled_text(repository) == "hello\n"
    assert all(asked[kind][1] - asked[kind][0] >= 1 for kind in [("PUT", True), ("GET", False)])


def test_pauses_grow_are_capped_and_end(monkeypatch):
    monkeypatch.setattr(web.threads, "sleep", (pauses := []).append)

    def pauses_for(*waits):
        pauses.clear()
        asked = iter(waits)
        with web_server(lambda request: (429, {"Retry-After": next(asked)}, b"")) as server, web.Session() as session:
            answer = web.Patience(print).request(lambda: session.send_once("GET", f"http://{server.address}/"))
        assert answer.status_code == 429 and not list(asked)
        return pauses

    assert pauses_for("soon", "Fri, 31 Dec 2100 23:59:59 GMT", "0", "1", "9", "1") == [0.5, 60, 2, 4, 9]
    assert pauses_for("86400", "86400") == [60]


def test_a_dropped_connection_is_taken_up_again(secured, authority):
    dropped, ranges = set(), []

    def flaky(request, forward):
        ranges.extend(filter(None, [request.headers.get("Range")]))
        status, headers, body = answer = forward() if request.command != "PUT" or "PUT" in dropped else (0, {}, b"")
        if request.command in dropped or max(len(request.body), len(body)) < 100_000:
            return answer if status else forward()
        dropped.add(request.command)
        request.close_connection = True
        return (status, headers, body[: len(body) * 9 // 10]) if status else None

    with in_front_of(secured, authority, flaky) as proxy:
        assert "trying again" in push(repository := fresh(proxy.address)).stderr
        assert pulled_text(repository) == "hello\n"
    assert dropped == {"PUT", "GET"} and ranges


def test_a_token_that_expires_midway_is_renewed(token_registry, authority):
    uses = collections.Counter()

    def expiring(request, forward):
        uses[token := request.headers.get("Authorization")] += 1
        return forward(Authorization=token if uses[token] <= 5 else None)

    with in_front_of(token_registry, authority, expiring) as proxy:
        push(repository := fresh(proxy.address))
        assert len(uses) > 4 and pulled_text(repository) == "hello\n"


def test_another_port_gets_the_data_and_never_the_credentials(secured, authority):
    held, received = {}, []

    def redirecting(request, forward):
        status, headers, body = forward()
        if status == 202 and request.command == "POST":
            held["credentials"] = request.headers["Authorization"]
            headers["Location"] = f"https://{elsewhere.address}{headers['Location']}"
        elif status == 200 and request.command == "GET" and "/blobs/" in request.path:
            held[request.path] = body
            return 307, {"Location": f"https://{elsewhere.address}{request.path}"}, b""
        return status, headers, body

    def stores(request, forward):
        received.append(request.headers.get("Authorization"))
        return (200, {}, held[request.path]) if request.command == "GET" else forward(Authorization=held["credentials"])

    with in_front_of(secured, authority, stores) as elsewhere, in_front_of(secured, authority, redirecting) as proxy:
        push(repository := fresh(proxy.address))
        assert pulled_text(repository) == "hello\n"
    assert {request.split()[0] for request in elsewhere.requests} >= {"PUT", "GET"} and set(received) == {None}


def test_blobs_that_the_registry_has_are_neither_exported_nor_sent(token_registry, authority):
    with in_front_of(token_registry, authority) as proxy:
        first = push(repository := fresh(proxy.address), "--json")
        mounted = push(fresh(proxy.address))
        shutil.rmtree("cache")
        proxy.requests.clear()
        again = push(repository, "--json")
    assert (
        "Exporting" in first.stderr and json.loads(first.stdout)[0]["digest"] == json.loads(again.stdout)[0]["digest"]
    )
    assert all("Uploaded 0 of" in done.stderr and "Exporting" not in done.stderr for done in (mounted, again))
    assert not [request for request in proxy.requests if request.startswith("PUT") and "/blobs/" in request]


def test_a_push_keeps_the_history_and_every_setting(registry):
    push(repository := fresh(registry))
    remote = json.loads(run("skopeo", "inspect", "--config", "--tls-verify=false", f"docker://{repository}").stdout)
    [local] = json.loads(run("docker", "inspect", repository).stdout)
    assert remote["rootfs"]["diff_ids"] == local["RootFS"]["Layers"]
    assert all(remote["config"][key] == local["Config"][key] for key in ("Env", "Cmd", "Labels", "User"))
    with_layers = [step.get("created_by", "") for step in remote["history"] if not step.get("empty_layer")]
    assert len(with_layers) == len(local["RootFS"]["Layers"]) and "echo hello" in with_layers[1]


@pytest.mark.parametrize("compression", ["+gzip", "+zstd"])
def test_adapt_mounts_the_layers_of_its_source(token_registry, authority, busybox_root, compression):
    root = run("tar", "-C", busybox_root, "-cf", "-", ".", text=False).stdout
    layout("image", [root, tar([entry("v=hello\n")])], compression=compression)
    with in_front_of(token_registry, authority) as proxy:
        source, target = fresh(proxy.address), fresh(proxy.address)
        direct = source.replace(proxy.address, token_registry)
        run(
            "skopeo", "copy", "--preserve-digests", "--dest-creds", f"ada:{PASSWORD}", "oci:image", f"docker://{direct}"
        )
        said = imgbuild("adapt", f"docker://{source}", "--tag", target, "--push", env=ADA).stderr
        raw = run(
            "skopeo",
            "inspect",
            "--raw",
            "--creds",
            f"ada:{PASSWORD}",
            f"docker://{target.replace(proxy.address, token_registry)}",
        ).stdout
        assert pulled_text(target) == "hello\n"
    *kept, _ = (layer["digest"] for layer in json.loads(raw)["layers"])
    assert kept == [layer["digest"] for layer in manifest_of("image")["layers"]] and "Uploaded 1 of 3" in said
    assert all(any(f"mount={digest}" in request for request in proxy.requests) for digest in kept)
