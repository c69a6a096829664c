"""Lock files: what they pin, and when they are stale."""

from pathlib import Path

import pytest

from testbed.machine import imgbuild, imgbuild_json, write
from testbed.published import OCI, each_engine, move, remote, unique
from testbed.services import web_server

pytestmark = pytest.mark.usefixtures("work")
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
    assert "imgbuild.lock pins no packages" in imgbuild("generate", "--locked", "--platform", "amd64").stderr
    text = Path("images/latest/Dockerfile").read_text()
    assert r'ENV TOOL="\$ORIGIN/\"x\""' in text and "Apptainer: LINES" in text and "@sha256:1111" in text
    for wrong, words in (('{"version": 5}', "format version 5"), ("<<<<<<<", "imgbuild.lock:1"), ("[]", "malformed")):
        write("imgbuild.lock", wrong)
        assert words in imgbuild("generate", status=2).stderr


def test_two_locks_at_once_both_stay_and_a_large_file_is_read():
    def respond(request):
        if "/a/" in request.path and not Path("imgbuild.lock").exists():
            imgbuild("lock", "--bases-only", "--variant=b")
            write("imgbuild.lock", Path("imgbuild.lock").read_text() + " " * (2 << 20))
        return 200, {"Docker-Content-Digest": f"sha256:{'1' * 64}"}, b""

    with web_server(respond) as server:
        variants = ", ".join(f"{name}: {{base: '{server.address}/{name}:1'}}" for name in "ab")
        write("imgbuild.yaml", f"name: app\nbase: localhost/unused\nvariants: {{{variants}}}")
        assert {entry["variant"] for entry in imgbuild_json("lock", "--bases-only", "--variant=a")} == {"a", "b"}
