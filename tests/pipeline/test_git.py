"""`git` steps."""

import base64
from pathlib import Path

import pytest

from testbed.indexes import commit, git, repository
from testbed.machine import imgbuild, imgbuild_json, run, write
from testbed.runtimes import listing, mounted
from testbed.services import web_server

pytestmark = pytest.mark.usefixtures("work")


def checked_out(base, step, *options, **more):
    write("imgbuild.yaml", f"name: cloned\nbase: {base}\nsteps:\n  - git: {step}\n")
    done = imgbuild("build", "--engine", "builtin", "--format", "sqsh", *options, **more)
    with mounted("out/cloned-latest.sqsh") as root:
        return {name: found[1] for name, found in listing(root / "src").items()}, done.stderr


def test_a_branch_is_followed_until_a_lock_pins_it(busybox):
    source = repository({"version": "1"})
    git(source, "submodule", "--quiet", "add", repository({"part": "inner"}), "lib")
    (source / "link").symlink_to("version")
    first = commit(source, {})
    git(source, "tag", "--annotate", "--message", "One", "v1")
    step = f"{{url: {source}, ref: main, to: /src}}"
    files, _ = checked_out(busybox, step)
    assert files.pop(".gitmodules") and files == {"version": b"1", "link": "version", "lib": None, "lib/part": b"inner"}
    assert list(imgbuild_json("lock", "--bases-only")[0]["commits"].values()) == [first]
    commit(source, {"version": "2"})
    assert checked_out(busybox, step, "--locked")[0]["version"] == b"1"
    imgbuild("generate")
    assert first in Path("images/latest/Dockerfile").read_text()
    Path("imgbuild.lock").unlink()
    assert imgbuild("run", "--engine", "builtin", "--runtime", "namespace", "--", "cat", "/src/version").stdout == "2"
    files, _ = checked_out(busybox, f"{{url: {source}, ref: v1, to: /src, submodules: false}}")
    assert files["version"] == b"1" and "lib/part" not in files
    write("imgbuild.yaml", Path("imgbuild.yaml").read_text().replace("v1", "v2"))
    assert f'imgbuild.yaml:4:5: {source} has no branch or tag "v2"' in imgbuild("build", status=1).stderr


def test_the_commit_last_seen_is_built_offline_but_never_published_or_locked(busybox, registry):
    git(source := repository({"version": "1"}), "update-server-info")

    def respond(request):
        path = source / ".git" / request.path.partition("?")[0].lstrip("/")
        return (200, {}, path.read_bytes()) if path.is_file() else (404, {}, b"")

    with web_server(respond) as server:
        checked_out(busybox, step := f"{{url: 'http://{server.address}', to: /src}}")
    assert "stays at" in checked_out(busybox, step)[1]
    to = ["--engine=builtin", f"--image={registry}/cloned"]
    for command in (["build", "--push", *to], ["push", *to], ["lock", "--bases-only"]):
        assert "imgbuild.yaml:4:5" in imgbuild(*command, status=1).stderr
    assert not Path("imgbuild.lock").exists()


def test_credentials_stay_out_of_the_image_and_the_lock(busybox):
    git(source := repository({"version": "1"}), "update-server-info")
    password, wanted = "very-secret-77", "Basic " + base64.b64encode(b"ada:very-secret-77").decode()

    def respond(request):
        if request.headers.get("Authorization") != wanted:
            return 401, {"WWW-Authenticate": 'Basic realm="git"'}, b""
        path = source / ".git" / request.path.partition("?")[0].lstrip("/")
        return (200, {}, path.read_bytes()) if path.is_file() else (404, {}, b"")

    with web_server(respond) as server:
        write("imgbuild.yaml", f"name: a\nbase: {busybox}\nsteps: [git: {{url: 'http://{server.address}', to: /src}}]")
        assert "credential helper" in imgbuild("build", "--engine", "builtin", status=1).stderr
        files, said = checked_out(busybox, f"{{url: 'http://ada:{password}@{server.address}', to: /src}}")
        imgbuild("lock", "--bases-only")
    imgbuild("generate")
    assert files == {"version": b"1"} and password not in said
    with mounted("out/cloned-latest.sqsh") as root:
        run("grep", "-r", password, root / ".imgbuild", root / "src", "imgbuild.lock", "images", status=1)
