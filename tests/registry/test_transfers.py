"""Pulls, pushes and downloads over links that are slow, that break and that stall."""

import hashlib
import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests

from imgbuild.errors import Error
from imgbuild.oci.reference import parse_reference
from imgbuild.progress import SILENT
from imgbuild.registry import upload as uploading
from imgbuild.registry.artifact import File, push_artifacts
from imgbuild.registry.credentials import Access
from testbed.layouts import entry
from testbed.machine import imgbuild, imgbuild_command, imgbuild_json, new_directory, run, spawn, write
from testbed.network import IMPATIENT, Fault, Relay, upload
from testbed.published import unique
from testbed.services import docker_registry, wait_until, web_server

MB = 1_000_000
BIG = 30 * MB
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def noise(seed, size):
    return entry(f"noise{seed}", random.Random(seed).randbytes(size))


@pytest.fixture(scope="module")
def image(registry, busybox_root):
    """BusyBox, a large layer and three small ones, as `big:1` in the registry and as localhost/big:latest."""
    root = run("tar", "-C", busybox_root, "-cf", "-", ".", text=False).stdout
    directory = upload([root, [noise(0, BIG)], *([noise(n, MB)] for n in (1, 2, 3))], f"{registry}/big:1")
    cache = {"IMGBUILD_CACHE": new_directory("cache")}
    imgbuild("convert", f"docker://{registry}/big:1", "--sqsh", directory / "a.sqsh", env=cache)
    recipe = write(new_directory("big") / "imgbuild.yaml", f"name: big\nbase: {registry}/big:1\nbake: false\n")
    imgbuild("build", "--recipe", recipe, "--engine", "builtin", env=cache)
    return SimpleNamespace(sqsh=(directory / "a.sqsh").read_bytes(), recipe=recipe, cache=cache)


@pytest.fixture(autouse=True)
def own_cache(work, monkeypatch):
    monkeypatch.setenv("IMGBUILD_CACHE", str(work / "cache"))


@pytest.fixture
def empty_registry(machine):
    with docker_registry() as address:
        yield address


def pull(relay, command=IMPATIENT):
    return [*command, "convert", f"docker://{relay.address}/big:1", "--sqsh", "a.sqsh"]


def push(image, address, *options, command=IMPATIENT):
    words = ["push", "--recipe", image.recipe, "--engine", "builtin", "--image", f"{address}/{unique()}", "--json"]
    return ["env", f"IMGBUILD_CACHE={image.cache['IMGBUILD_CACHE']}", *command, *words, *options]


def assert_whole(pushed, registry):
    """skopeo checks every blob's digest."""
    [built] = json.loads(pushed.stdout)
    path = built["image"].partition("/")[2].partition(":")[0]
    run("skopeo", "copy", "--src-tls-verify=false", f"docker://{registry}/{path}@{built['digest']}", "dir:copy")
    assert max(file.stat().st_size for file in Path("copy").iterdir()) > BIG


def test_layers_and_ranges_come_side_by_side_and_give_the_same_bytes(image, registry):
    with Relay(registry, rate=20 * MB) as relay:
        run(*pull(relay))
    assert Path("a.sqsh").read_bytes() == image.sqsh and relay.most_at_once > 6
    assert relay.carried["down"] < BIG + 6 * MB and not list(Path("cache/partial").iterdir())
    with Relay(registry) as relay:
        run(*pull(relay), env={"IMGBUILD_THREADS": 1, "IMGBUILD_CACHE": "other"})
    assert Path("a.sqsh").read_bytes() == image.sqsh and relay.most_at_once <= 2  # One is the attempt at TLS.


@pytest.mark.parametrize("seed", range(6))
def test_any_faults_give_the_right_digest_or_a_clear_error(image, registry, empty_registry, seed):
    generator, outcomes = random.Random(seed), []
    for target, command in ((registry, pull), (empty_registry, lambda relay: push(image, relay.address))):
        with Relay(target) as relay:

            def fault(relay=relay):
                if generator.random() < 0.08:
                    relay.faults.append("refused")  # Before the first answer, this alone ends the command.
                    relay.refuse_for(0.1)
                kind = generator.choices(["cut", "reset", "stall", None], [3, 2, 1, 4 if seed else 0])[0]
                return kind and Fault(kind, int(generator.choice([1500, 200_000, 3 * MB, 9 * MB]) * generator.random()))

            relay.fault = fault
            outcomes.append(done := run(*command(relay), status=None))
        assert relay.faults and "Traceback" not in done.stderr
        assert done.returncode == 0 or (done.returncode == 1 and done.stderr.count("error: ") == 1), done.stderr
    pulled, pushed = outcomes
    assert not Path("a.sqsh").exists() if pulled.returncode else Path("a.sqsh").read_bytes() == image.sqsh
    if not pushed.returncode:
        assert_whole(pushed, empty_registry)
    with Relay(registry) as relay:  # Whatever was left in the cache does no harm.
        run(*pull(relay))
    assert Path("a.sqsh").read_bytes() == image.sqsh


@pytest.mark.parametrize("kind", ["cut", "reset", "stall"])
def test_a_pull_goes_on_after_faults_and_a_refused_reconnection(image, registry, kind):
    with Relay(registry) as relay:

        def fault():
            if len(relay.faults) == 2:
                relay.refuse_for(0.1)
            return Fault(kind, 1500_000) if len(relay.faults) < 4 else None

        relay.fault = fault
        run(*pull(relay))
    assert Path("a.sqsh").read_bytes() == image.sqsh and len(relay.faults) >= 4
    assert relay.carried["down"] < BIG + 6 * MB + len(relay.faults) * 1500_000


@pytest.mark.parametrize("end", ["outage", "kill", "damage"])
def test_a_large_download_goes_on_in_the_next_run(image, registry, end):
    def kept():
        return sum(path.stat().st_size for path in Path("cache/partial").glob(".*"))

    with Relay(registry, fault=lambda: Fault("stall", 25 * MB)) as relay:
        command = pull(relay, IMPATIENT if end == "outage" else imgbuild_command())
        with spawn(*command, env={"IMGBUILD_THREADS": 1}, **QUIET) as process:
            assert relay.stalled.wait(60)
            relay.fault = lambda: Fault("cut", 0)
            if end != "outage":
                wait_until(lambda: kept() > 22 * MB, "the download")
                process.kill()
            assert process.wait(60) != 0
    assert imgbuild_json("cache")["parts"]["partial"]["size"] == kept() > 22 * MB
    if end == "damage":
        with next(Path("cache/partial").iterdir()).open("r+b") as file:
            os.pwrite(file.fileno(), b"wrong", 5 * MB)
    with Relay(registry) as relay:
        assert "going on from byte" in run(*pull(relay)).stderr
    assert Path("a.sqsh").read_bytes() == image.sqsh and not kept()
    assert (relay.carried["down"] < 12 * MB) == (end != "damage")


def test_a_published_file_goes_on_in_the_next_run(image, registry):
    [built] = json.loads(run(*push(image, registry, "--format", "sqsh")).stdout)
    name = built["artifacts"][0].partition("/")[2]
    write("b.sqsh", "old", 0o640)
    with Relay(registry) as relay:
        command = [*IMPATIENT, "convert", f"docker://{relay.address}/{name}", "--sqsh", "b.sqsh"]
        relay.fault = lambda: Fault("cut", 0 if relay.faults else 20 * MB)
        run(*command, env={"IMGBUILD_THREADS": 1}, status=1)
        assert Path("b.sqsh").read_text() == "old"
        relay.fault = lambda: None
        run(*command)
    assert Path("b.sqsh").read_bytes() == Path(built["sqsh"]).read_bytes() and not list(Path().glob(".imgbuild*"))
    assert relay.carried["down"] < BIG + 6 * MB and Path("b.sqsh").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("server", ["ranges", "no ranges", "one request"])
def test_a_fetch_survives_cuts_on_any_server(busybox, server):
    data, cuts = random.Random(1).randbytes(12 * MB), [5 * MB, 7 * MB] if server != "one request" else []

    def respond(request):
        start, _, last = request.headers.get("Range", "").removeprefix("bytes=").partition("-")
        if start and server == "one request":  # Such as a link that works once.
            return 403, {}, b""
        status, headers, body = 200, {"Accept-Ranges": "none" if server == "no ranges" else "bytes"}, data
        if start and server == "ranges":
            status, body = 206, data[int(start) : int(last or len(data)) + 1]
            headers["Content-Range"] = f"bytes {start}-{int(start) + len(body) - 1}/{len(data)}"
        if cuts:
            request.close_connection = True
            return status, headers | {"Content-Length": len(body)}, body[: min(cuts.pop(), len(body) // 2)]
        return status, headers, body

    with web_server(respond) as web:
        step = {"url": f"http://{web.address}/data", "sha256": hashlib.sha256(data).hexdigest(), "to": "/data"}
        write("imgbuild.yaml", f"name: app\nbase: {busybox}\nsteps: [fetch: {json.dumps(step)}]")
        run(*IMPATIENT, "build", "--engine", "docker", "--format", "sqsh")
    assert run("unsquashfs", "-cat", "out/app-latest.sqsh", "data", text=False).stdout == data and not cuts
    assert len(web.seen) > 3 or server != "ranges"


def test_an_upload_passes_a_link_that_cuts_every_long_connection(image, empty_registry):
    with Relay(empty_registry, fault=lambda: Fault("cut", 20 * MB)) as relay:
        assert_whole(run(*push(image, relay.address)), empty_registry)
    assert relay.carried["up"] < BIG + 6 * MB


def test_an_upload_that_the_registry_has_dropped_starts_again(image, empty_registry):
    with Relay(empty_registry) as relay:
        relay.fault = lambda: None if relay.faults else Fault("cut", 12 * MB)
        assert_whole(run(*push(image, relay.address)), empty_registry)
    assert relay.faults


def in_front_of(registry, meddle):
    def respond(request):
        def forward(method=request.command, path=request.path, body=request.body):
            headers = {name: value for name, value in request.headers.items() if name != "Content-Length"}
            with requests.Session() as session:
                session.trust_env = False
                answer = session.request(method, f"http://{registry}{path}", headers=headers, data=body)
            return (
                answer.status_code,
                {k: v for k, v in answer.headers.items() if k != "Transfer-Encoding"},
                answer.content,
            )

        return meddle(request, forward)

    return web_server(respond)


def test_an_upload_goes_on_from_the_byte_that_the_registry_has(image, empty_registry):
    """Docker's registry 2 cannot, so a stand-in that follows the OCI specification receives the chunks."""
    held, sizes = {}, []

    def resuming(request, forward):
        upload = request.path.partition("&digest")[0]
        if request.command == "PATCH":
            data = held.setdefault(upload, bytearray())
            assert request.headers["Content-Range"] == f"{len(data)}-{len(data) + len(request.body) - 1}"
            sizes.append(len(request.body) // 2 if len(sizes) in (1, 2) else len(request.body))
            data += request.body[: sizes[-1]]
            return None if sizes[-1] < len(request.body) else (202, {"Location": upload}, b"")
        if upload in held:
            status = (204, {"Location": upload, "Range": f"0-{len(held[upload]) - 1}"}, b"")
            return status if request.command == "GET" else forward(body=bytes(held[upload]))
        return forward()

    with in_front_of(empty_registry, resuming) as front:
        assert_whole(run(*push(image, front.address)), empty_registry)
    assert len(held) == 1 and sum(sizes) < BIG + MB and len(sizes) > 3


@pytest.mark.parametrize("fault", ["takes no chunks", "loses the last answer"])
def test_an_upload_gets_past_a_registry_that(image, empty_registry, fault):
    met = []

    def meddle(request, forward):
        if fault == "takes no chunks" and request.command == "PATCH":
            met.append(request.path)
            return 405, {}, b""
        answer = forward()
        is_commit = request.command == "PUT" and "digest=" in request.path and not request.body
        return met.append(request.path) if fault != "takes no chunks" and is_commit else answer

    with in_front_of(empty_registry, meddle) as front:
        assert_whole(run(*push(image, front.address)), empty_registry)
    assert len(met) == 1


def test_a_push_is_confirmed_by_head_and_counts_as_no_pull(image, empty_registry):
    asked, stated = [], {}

    def meddle(request, forward):
        status, headers, body = forward()
        if "/manifests/" in request.path and request.command != "PUT" and status == 200:
            asked.append(request.command)
            return status, headers | stated, b" " * len(body) if stated else body
        return status, headers, body

    with in_front_of(empty_registry, meddle) as front:
        run(*push(image, front.address, "--format", "sif"))
        assert asked == ["HEAD", "HEAD"]
        stated["Docker-Content-Digest"] = f"sha256:{'0' * 64}"
        assert "serves another image" in run(*push(image, front.address), status=1).stderr


@pytest.mark.parametrize("takes", ["vnd.oci.empty", "vnd.unknown.config", "nothing"])
def test_files_are_published_to_a_registry_that_refuses_their_media_types(image, empty_registry, takes):
    def like_gitlab(request, forward):
        if request.command == "PUT" and "/manifests/" in request.path:
            kind = json.loads(request.body)["config"]["mediaType"]
            if "docker" not in kind and takes not in kind:
                error = {
                    "code": "MANIFEST_INVALID",
                    "message": "manifest invalid",
                    "detail": f"unknown media type: {kind}",
                }
                return 400, {}, json.dumps({"errors": [error]}).encode()
        return forward()

    with in_front_of(empty_registry, like_gitlab) as front:
        done = run(*push(image, front.address, "--format", "sqsh,sif"), status=1 if takes == "nothing" else 0)
        assert "manifest invalid: unknown media type: application/vnd.imgbuild.sqsh" in done.stderr
        for built in json.loads(done.stdout or "[]"):
            assert (
                built["generic_artifacts"] == built["artifacts"] and "`apptainer pull oras://` does not" in done.stderr
            )
            for kind, name in zip(("sqsh", "sif"), built["artifacts"], strict=True):
                imgbuild("convert", f"docker://{name}", f"--{kind}", "fetched")
                assert Path("fetched").read_bytes() == Path(built[kind]).read_bytes()


def test_a_known_size_limit_is_named_before_the_upload(monkeypatch):
    with web_server(lambda request: (500, {}, b"")) as server:
        monkeypatch.setitem(uploading.MAX_BLOB, server.address, uploading.MAX_BLOB["ghcr.io"])
        os.truncate(path := write("huge.sif", ""), 11 << 30)
        uploader = uploading.Uploader(parse_reference(f"{server.address}/app:1-sif"), Access())
        with pytest.raises(Error, match=r"at most 10 GB in one piece, and huge\.sif has 11\.8 GB"):
            push_artifacts([File(path, "sif", uploader)], SILENT)
    assert not server.seen


def test_an_image_larger_than_the_cache_is_downloaded_once(image, registry, empty_registry):
    with Relay(registry) as relay:
        words = [
            "adapt",
            f"docker://{relay.address}/big:1",
            "--sqsh",
            "a.sqsh",
            "--push",
            "--tag",
            f"{empty_registry}/a",
        ]
        said = imgbuild(*words, env={"IMGBUILD_CACHE_LIMIT": "20MB"}).stderr
    assert relay.carried["down"] < BIG + 6 * MB and said.count("more than the cache's limit of 20 MB") == 1
    assert imgbuild_json("cache")["size"] <= 20 * MB


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("direction", ["pull", "push"])
def test_a_signal_stops_a_stalled_transfer(image, registry, empty_registry, direction, number):
    with Relay(registry if direction == "pull" else empty_registry, fault=lambda: Fault("stall", 500_000)) as relay:
        real = imgbuild_command()
        command = pull(relay, real) if direction == "pull" else push(image, relay.address, command=real)
        with spawn(*command, stderr=subprocess.PIPE) as process:
            assert relay.stalled.wait(60)
            process.send_signal(number)
            assert process.wait(5) == 130 and b"Traceback" not in process.stderr.read()
    assert not list(image.cache["IMGBUILD_CACHE"].glob("tmp/*")) and not Path("a.sqsh").exists()


@pytest.mark.heavy
def test_a_stall_ends_within_three_minutes(image, registry, empty_registry):
    def stalling(after):
        return lambda: Fault("stall", after)

    real, deadline = imgbuild_command(), time.monotonic() + 180
    with (
        Relay(registry, fault=stalling(0)) as silent,
        Relay(registry) as down,
        Relay(empty_registry, fault=stalling(500_000)) as up,
    ):
        down.fault = lambda: Fault("stall", 0 if down.faults else 500_000)
        commands = [pull(silent, real), pull(down, real), push(image, up.address, command=real)]
        for process in [spawn(*command, stderr=subprocess.PIPE) for command in commands]:
            with process:
                said = process.communicate(timeout=deadline - time.monotonic())[1].decode()
                assert process.returncode == 1 and said.rstrip().endswith("with no byte moving"), said
