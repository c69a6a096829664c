"""`imgbuild build` on each engine."""

import hashlib
import json
import os
import pty
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from imgbuild import Recipe
from imgbuild.engines.steplog import StepLog
from imgbuild.engines.trace import Trace
from imgbuild.progress import SILENT, Task
from imgbuild.render.context import render
from imgbuild.render.lower import lower
from imgbuild.render.stage import BuildInputs
from testbed import login_node
from testbed.bases import derive
from testbed.layouts import tar
from testbed.machine import imgbuild, imgbuild_command, imgbuild_json, run, write
from testbed.runtimes import apptainer, docker_config, docker_run, mounted
from testbed.services import free_port, serving, wait_until, web_server

pytestmark = pytest.mark.usefixtures("work")
STORES = ["docker", "podman", "buildah", "builtin"]


def recipe(base, text="", name="app"):
    write("imgbuild.yaml", f"name: {name}\nbase: {base}\n{write('rest', text).read_text()}")


def read(path, built="out/app-latest.sif"):
    with mounted(built) as root:
        return (root / path).read_text()


def test_the_starter_recipe_builds(debian):
    imgbuild("init")
    done = imgbuild("build", "--bootstrap", "--set", "greeting=hi", "--format", "sif")
    [sif] = Path("out").iterdir()
    assert apptainer("exec", sif, "greet").stdout.startswith("hi from ")
    assert f"apptainer shell {sif}" in done.stdout and " MB" in done.stdout
    assert "Engine: Docker" in done.stderr and "no bridge" in done.stderr and "\x1b" not in done.stderr


@pytest.mark.parametrize(
    "engine", ["docker", "builtin", *(pytest.param(name, marks=pytest.mark.heavy) for name in ("podman", "buildah"))]
)
def test_building_again_runs_and_compresses_nothing(busybox, engine):
    steps = "steps:\n  - run: od -N8 /dev/urandom >/random; echo export A=1 >/root/.profile\n  - run: echo %s >/last"
    recipe(busybox, steps % engine)
    options = ["build", "--engine", engine, "--format", "sqsh,sif"]
    [first], random = imgbuild_json(*options), read("random")
    times = [path.stat().st_mtime_ns for path in Path("out").iterdir()]
    again = imgbuild(*options, "--json")
    assert json.loads(again.stdout)[0]["digest"] == first["digest"] and "Compressing" not in again.stderr
    assert [path.stat().st_mtime_ns for path in Path("out").iterdir()] == times

    recipe(busybox, steps % "changed")
    imgbuild(*options)
    assert (read("random"), read("last")) == (random, "changed\n")
    imgbuild(*options, "--no-cache")
    assert read("random") != random and "A=1" in read("etc/environment")


@pytest.mark.parametrize("engine", [*STORES, "apptainer"])
def test_a_failed_step_names_its_line_and_shows_its_output(remote_busybox, engine):
    write("blocks/b.yaml", "build:\n  - run: echo fine >/o\n  - run: test ${{ vars.block }} = ok\noutputs: [/o]")
    steps = """
        vars: {block: ok}
        steps:
          - use: b
          - env: {A: 1}
          - workdir: /w
          - run: |
              echo the reason is $((40 + 2))
              false
              echo not reached
          - run: echo later
    """
    recipe(remote_busybox, steps)
    write("out/app-latest.sif", "previous").parent.chmod(0o777)
    options = {"status": 1, "user": engine == "apptainer"}
    message = imgbuild("build", "--engine", engine, "--format", "sif", **options).stderr
    message = message[message.index("imgbuild.yaml:8:5: this step of latest failed") :]
    assert "the reason is 42" in message and "not reached" not in message
    assert [path.read_text() for path in Path("out").iterdir()] == ["previous"]
    assert "\nblocks/b.yaml:3:5: " in imgbuild("build", "--engine", engine, "--set", "block=no", **options).stderr


def test_a_stage_that_buildah_begins_after_a_failure_is_not_blamed(busybox, work):
    """That happens in about one build of twenty, so a real log gets the line that it then has."""
    image = "steps: [copy: {stage: s, from: /a, to: /a}]"
    write("imgbuild.yaml", f"name: late\nbase: {busybox}\nstages:\n  s:\n    steps: [run: 'echo why; false']\n{image}")
    said = imgbuild("build", "--engine", "buildah", status=1).stderr
    *log, error = Path(said.split()[-1]).read_text().splitlines()
    plan, inputs = Recipe(work / "imgbuild.yaml").plan("latest"), BuildInputs(private=True)
    trace = Trace(render(plan, inputs), Task(), StepLog(lower(plan, inputs), SILENT, lambda stage, origin: ""))
    for line in [*log, f"[3/3] STEP 1/9: FROM {busybox}", error]:
        trace(line)
    assert trace.failed.at.line == 5 and "why" in trace.tail


def test_a_step_that_lacks_its_compiler_gets_advice(busybox):
    write("imgbuild.yaml", f"name: app\nbase: {busybox}\nsteps: [run: mpicc a.c]")
    said = imgbuild("build", "--engine", "docker", status=1).stderr
    assert "No earlier step has put mpicc on PATH" in said and "compilers: true" in said


@pytest.mark.parametrize("engine", ["docker", "buildah"])
@pytest.mark.parametrize(
    ("check", "words"), [("echo why; exit 3", "exit status 3"), ("{run: echo why, expect: '4.10'}", 'print "4.10"')]
)
def test_an_image_that_fails_a_check_is_not_tagged(busybox, engine, check, words):
    recipe(busybox, f"checks:\n  - true\n  - {check}", name="unchecked")
    message = imgbuild("build", "--engine", engine, "--format", "sqsh", status=1).stderr
    assert "imgbuild.yaml:5:5" in message and words in message and "\n  why\n" in message
    assert "unchecked" not in run(engine, "images").stdout and not Path("out").exists()


def test_likely_mistakes_get_a_warning(busybox):
    write("run.sh", b"#!/bin/sh\r\n")
    steps = "  - env: {CUDA: /cuda, RPATH: $ORIGIN/lib}\n  - env: {PATH: {prepend: $CUDA/bin}}\n"
    recipe(busybox, f"steps:\n{steps}  - copy: {{from: run.sh, to: /}}")
    assert [line for line in imgbuild("build").stderr.splitlines() if line.startswith("warning")] == [
        "warning: imgbuild.yaml:5:5: values are literal, so the $CUDA in PATH is not expanded",
        "warning: imgbuild.yaml:6:5: run.sh has Windows line ends, so its #! line will not work",
    ]


def test_a_missing_user_is_reported_at_its_step(busybox):
    recipe(busybox, "steps:\n  - user: ghost")
    message = imgbuild("build", status=1).stderr
    assert "imgbuild.yaml:4:5" in message and 'no user "ghost"' in message


def test_what_the_recipe_leaves_open_stays_as_in_the_base(busybox):
    base = derive("settled", f'FROM {busybox}\nUSER nobody\nWORKDIR /tmp\nCMD ["cat", "/where"]')
    recipe(base, "steps: [run: pwd >/where]")
    imgbuild("build")
    config = docker_config("localhost/app:latest")
    assert (config["User"], config["WorkingDir"], docker_run("localhost/app:latest").stdout) == (
        "nobody",
        "/tmp",
        "/\n",
    )


@pytest.mark.parametrize("engine", ["docker", pytest.param("buildah", marks=pytest.mark.heavy), "builtin"])
def test_a_download_is_made_once_and_then_works_offline(busybox, engine):
    files = {"/a.tar": tar([f"top/file={engine}"]), "/b": engine.encode()}
    a, b = (hashlib.sha256(data).hexdigest() for data in files.values())
    with serving(files) as server:
        steps = f"""
            steps:
              - fetch: {{url: "http://{server.address}/a.tar", sha256: {a}, to: /a, unpack: true, strip: 1}}
              - fetch: {{url: "http://{server.address}/b", sha256: {b}, to: /b}}
        """
        recipe(busybox, steps)
        imgbuild("build", "--engine", engine)
    assert sorted(server.seen) == ["/a.tar", "/b"]
    imgbuild("build", "--engine", engine, "--no-cache", "--format", "sif")
    assert read("a/file") == read("b") == engine


def test_a_download_that_is_cut_resumes(busybox):
    data, asked = os.urandom(3 << 20), []

    def respond(request):
        asked.append(request.headers["Range"])
        if len(asked) > 1:
            return 206, {}, data[int(asked[-1].removeprefix("bytes=").rstrip("-")) :]
        request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data[: 2 << 20]))
        return None

    digest = hashlib.sha256(data).hexdigest()
    with web_server(respond) as server:
        recipe(busybox, f"steps: [fetch: {{url: 'http://{server.address}/f', sha256: {digest}, to: /f}}]")
        [built] = imgbuild_json("build", "--engine", "docker")
    assert asked == [None, f"bytes={2 << 20}-"] and digest in docker_run(built["image"], "sha256sum", "/f").stdout


@pytest.mark.parametrize(("path", "words"), [("/file", hashlib.sha256(b"other").hexdigest()), ("/gone", "404")])
def test_a_bad_download_is_named_and_not_kept(busybox, path, words):
    with serving({"/file": b"other"}) as server:
        recipe(busybox, f"steps:\n  - fetch: {{url: 'http://{server.address}{path}', sha256: {'1' * 64}, to: /f}}")
        message = imgbuild("build", status=1, env={"IMGBUILD_CACHE": "cache"}).stderr
    assert "imgbuild.yaml:4:5" in message and words in message
    assert not list(Path("cache/downloads").iterdir())


def test_apptainer_builds_a_sif_for_an_ordinary_user(remote_busybox):
    steps = "steps:\n  - workdir: /w\n  - run: wc -c </run/secrets/key >size; echo export A=1 >/root/.profile\n"
    recipe(remote_busybox, steps + "checks: [{run: echo $A $(cat size), expect: 1 4}]")
    secret = f"id=key,src={write('key', 'word')}"
    [built] = imgbuild_json("build", "--engine", "apptainer", "--secret", secret, user=True)
    assert (built["image"], built["sif"]) == (None, "out/app-latest.sif")
    assert apptainer("exec", built["sif"], "sh", "-c", "echo $A; ls /run/secrets").stdout == "1\n"


def test_without_a_daemon_an_ordinary_user_builds_and_converts(remote_busybox):
    recipe(remote_busybox, "steps: [run: echo made >/made]\nchecks: [test -s /made]")
    done = imgbuild("build", "--format", "sqsh,sif", user=True, env={"DOCKER_HOST": "unix:///nonexistent"})
    assert "Engine: podman" in done.stderr and read("made") == "made\n"


@pytest.mark.parametrize("engine", ["podman", "buildah"])
def test_steps_run_in_a_chroot_where_no_container_can_start(busybox, engine, work):
    # Stands in for a machine whose kernel or outer container refuses what runc needs.
    refusing = write(
        "runtime", f'#!/bin/sh\n[ "$1" != --version ] || exec {shutil.which("runc")} "$@"\nexit 1\n', 0o755
    )
    write("containers.conf", f'[engine]\nruntime = "runc"\n[engine.runtimes]\nrunc = ["{work / refusing}"]\n')
    recipe(busybox, f"steps: [run: echo {engine} >/made]\nchecks: [test -s /made]")
    broken = {"CONTAINERS_CONF": work / "containers.conf", "BUILDAH_RUNTIME": work / refusing}
    assert "in a chroot" in imgbuild("build", "--engine", engine, "--format", "sif", env=broken).stderr
    assert read("made") == f"{engine}\n"


@pytest.mark.parametrize("engine", ["docker", pytest.param("buildah", marks=pytest.mark.heavy), "builtin"])
def test_an_unreachable_base_is_bootstrapped_but_never_published(debian, registry, engine):
    recipe(f"127.0.0.1:{free_port()}/debian:trixie-slim", name=f"outage-{engine}")
    remote = ["--engine", engine, "--image", f"{registry}/outage"]
    assert "outage must not change" in imgbuild("build", *remote, "--push", status=1).stderr
    assert "bootstrapped instead" in imgbuild("build", "--engine", engine).stderr
    assert "--bootstrap" in imgbuild("push", *remote, status=1).stderr


@pytest.mark.heavy
def test_a_user_without_subordinate_ids_bootstraps_the_same_base(debian, work):
    recipe("debian:trixie-slim")
    work.chmod(0o777)
    login_node.build("--bootstrap", env={"IMGBUILD_CACHE": work / "cache"})
    assert login_node.differences(login_node.into_docker(debian, work / "cache"), debian) == ""


def test_a_base_that_the_registry_lacks_is_not_bootstrapped(debian, registry):
    recipe(f"{registry}/typo/debian:trixie-slim")
    assert "cannot pull the base" in imgbuild("build", status=1).stderr


def test_a_missing_mmdebstrap_is_reported_at_once(dockerd, work):
    (work / "docker").symlink_to(shutil.which("docker"))
    recipe("debian:bookworm")
    assert "mmdebstrap is not installed" in imgbuild("build", "--bootstrap", env={"PATH": work}, status=1).stderr


@pytest.mark.parametrize("engine", ["docker", "buildah", "builtin"])
def test_an_interrupted_build_ends_its_steps_and_leaves_the_old_file(busybox, engine):
    seconds = 700 + STORES.index(engine)
    recipe(busybox, f"steps: [run: sleep {seconds}]")
    write("out/app-latest.sif", "previous")

    def sleeping():
        return run("pgrep", "-xf", f"sleep {seconds}", status=None).stdout

    command = [*imgbuild_command(), "build", "--engine", engine, "--format", "sif"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(sleeping, "the step")
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.communicate(timeout=60)[1] and process.returncode == 130
    wait_until(lambda: not sleeping(), "the step to end")
    assert [path.read_text() for path in Path("out").iterdir()] == ["previous"]


def test_a_terminal_gets_live_progress(busybox):
    recipe(busybox, f"steps: [run: 'echo [bold]{os.getpid()}; sleep 1']")
    ours, theirs = pty.openpty()
    with subprocess.Popen([*imgbuild_command(), "build"], stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError):
            while True:
                screen += os.read(ours, 4096)
    assert process.returncode == 0 and b"\x1b[2K" in screen and b"imgbuild.yaml:3" in screen


@pytest.mark.parametrize("engine", ["docker", pytest.param("buildah", marks=pytest.mark.heavy), "builtin"])
def test_thousands_of_links_and_names_outside_ascii_are_copied(busybox, engine):
    long_name = "n" * 120
    for name in ("données.txt", "plain", "tree/été/データ", f"tree/{long_name}"):
        write(name, "text")
    for number in range(8000):
        Path(f"tree/link-{number}").symlink_to(f"target {number}")
    copies = [("données.txt", "/a/"), ("plain", "/a/à moi"), ("plain", f"/a/{long_name}"), ("tree", "/a/tree")]
    steps = [{"copy": {"from": source, "to": to, "owner": "nobody"}} for source, to in copies]
    steps += [{"file": {"path": "/a/é", "content": "text"}}, {"copy": {"stage": "s", "from": "/b", "to": "/a/ß"}}]
    stages = {"s": {"steps": [{"run": "printf text >/b"}]}}
    write("imgbuild.yaml", json.dumps({"name": "names", "base": busybox, "stages": stages, "steps": steps}))
    imgbuild("build", "--engine", engine, "--format", "sqsh", "--keep-owners")
    with mounted("out/names-latest.sqsh") as root:
        for name in ("données.txt", "à moi", long_name, "tree/été/データ", f"tree/{long_name}", "é", "ß"):
            assert (root / "a" / name).read_text() == "text"
        links = {(path.name[5:], str(path.readlink()), path.lstat().st_uid) for path in root.glob("a/tree/link-*")}
        assert links == {(str(number), f"target {number}", 65534) for number in range(8000)}


@pytest.mark.parametrize(("steps", "status"), [("[run: 'false']", 1), ("[rnu: 'true']", 2)])
def test_the_summary_has_the_failure_of_an_only_variant(busybox, steps, status):
    write("imgbuild.yaml", f"name: app\nbase: {busybox}\nsteps: {steps}")
    imgbuild("build", "--variant", "latest", "--summary", "summary.md", status=status)
    [_, _, row] = Path("summary.md").read_text().strip().splitlines()
    assert row.startswith("| latest |") and "| FAILED |" in row and "imgbuild.yaml:3:" in row


@pytest.mark.parametrize(("failures", "status"), [(1, 0), (2, 1)])
def test_a_build_is_tried_once_more_when_dockers_connection_breaks(busybox, work, failures, status):
    message = "ERROR: failed to build: failed to solve: rpc error: code = Internal desc = unexpected EOF"
    breaks = f'[ "$1 $2" = "build --progress" ] && echo >>{work}/tries && [ "$(wc -l <{work}/tries)" -le {failures} ]'
    client = f'#!/bin/sh\nif {breaks}; then echo "{message}"; exit 1; fi\nexec {shutil.which("docker")} "$@"\n'
    write("stand-in/docker", client, 0o755)
    write("imgbuild.yaml", f"name: again\nbase: {busybox}\nsteps: [run: touch /made]\nchecks: [run: test -e /made]")
    done = imgbuild("build", "--engine", "docker", env={"PATH": f"{work}/stand-in:{os.environ['PATH']}"}, status=status)
    assert ("unexpected EOF" in done.stderr) == bool(status)
