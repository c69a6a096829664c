"""The built-in engine's cache, under kill -9, rivals, cleaners and a growing list of packages."""

import contextlib
import random
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest
import requests

from testbed.login_node import build, without_overlays
from testbed.machine import LOGIN_USER, imgbuild, imgbuild_command, imgbuild_json, new_directory, run, spawn, write
from testbed.runtimes import docker_run, listing, mounted
from testbed.services import wait_until, web_server

pytestmark = pytest.mark.usefixtures("work")
STEPS = """
name: app
base: BASE
vars: {round: 0}
stages:
  made:
    steps: [run: 'mkdir /out && seq 200000 >/out/numbers && echo ${{ vars.round }} >/out/round']
steps:
  - run: mkdir /data && cd /data && for i in $(seq 200); do echo $i ${{ vars.round }} >$i; done; chown 7:8 1*
  - copy: {stage: made, from: /out, to: /data/out}
  - run: cd /data && rm 2* && echo more >>11 && ln 11 linked && echo export A=1 >/root/.profile
checks: [test -s /data/linked]
"""


@pytest.fixture
def env(machine):
    return {"IMGBUILD_CACHE": new_directory("cache") / "own", "IMGBUILD_SCRATCH": new_directory("scratch")}


def start(*options, env):
    command = [*imgbuild_command(LOGIN_USER), "build", "--engine", "builtin", "--format", "sqsh", "--keep-owners"]
    return spawn(*command, *options, user=LOGIN_USER, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)


def check_image(number, output="out"):
    expected = {str(n): f"{n} {number}\n" for n in range(1, 201) if not str(n).startswith("2")}
    expected |= dict.fromkeys(("11", "linked"), f"11 {number}\nmore\n")
    expected |= {"out/numbers": "".join(f"{n}\n" for n in range(1, 200001)), "out/round": f"{number}\n"}
    with mounted(f"{output}/app-latest.sqsh") as root:
        found = listing(root / "data", owners=True)
        assert "A=1" in (root / "etc/environment").read_text()
    assert {path: facts[1].decode() for path, facts in found.items() if path != "out"} == expected
    assert {path for path, facts in found.items() if facts[2:] == (7, 8)} == {p for p in expected if p[0] in "1l"}


def finish(process):
    assert process.wait(300) == 0, process.stderr.read().decode()


@pytest.mark.parametrize(
    "overlays", [True, pytest.param(False, marks=pytest.mark.heavy)], ids=["with overlays", "without overlays"]
)
def test_a_build_that_is_killed_at_any_moment_leaves_a_cache_that_gives_the_right_image(remote_busybox, env, overlays):
    write("imgbuild.yaml", STEPS.replace("BASE", remote_busybox))
    with contextlib.ExitStack() as stack:
        env |= {} if overlays else {"IMGBUILD_SCRATCH": stack.enter_context(without_overlays())}
        with start(env=env) as process:
            process.stderr.readline()  # It names the engine, and then the work begins.
            started = time.monotonic()
            finish(process)
        seconds, moments, killed = time.monotonic() - started, random.Random(1), 0
        for number in range(1, 9):
            if number % 2:  # So that pulling and unpacking the base are killed too.
                imgbuild("cache", "prune", user=LOGIN_USER, env=env)
            for share in ((number - moments.random()) / 8, moments.random() / 2):
                with start(f"--set=round={number}", env=env) as process:
                    process.stderr.readline()
                    time.sleep(seconds * share)
                    process.kill()
                killed += process.returncode < 0
            with start(f"--set=round={number}", env=env) as process:
                finish(process)
            check_image(number)
        assert killed >= 4
        assert not [*env["IMGBUILD_CACHE"].glob("tmp/*"), *env["IMGBUILD_SCRATCH"].glob("*/imgbuild-*")]


def test_a_step_does_not_outlive_a_killed_build(remote_busybox, env):
    write("imgbuild.yaml", f"name: app\nbase: {remote_busybox}\nsteps: [run: 'setsid sleep 7654 & sleep 7654']")

    def sleeping():
        return run("pgrep", "-xf", "sleep 7654", status=None).stdout.split()

    with start(env=env) as process:
        wait_until(lambda: len(sleeping()) == 2, "the step")
        process.kill()
    wait_until(lambda: not sleeping(), "the step to end")


def test_several_builds_share_one_cache_at_once(remote_busybox, env):
    write("imgbuild.yaml", STEPS.replace("BASE", remote_busybox))
    rounds = {"a": 1, "b": 1, "c": 2, "d": 2}
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(start(f"--set=round={n}", "--output", to, env=env)) for to, n in rounds.items()]
        for process in started:
            finish(process)
    for output, number in rounds.items():
        check_image(number, output)


def test_whatever_is_lost_or_damaged_is_made_again(remote_busybox, env):
    write("imgbuild.yaml", STEPS.replace("BASE", remote_busybox))
    build(env=env)
    counted = imgbuild_json("cache", user=LOGIN_USER, env=env)
    assert all(counted["parts"][name]["size"] for name in ("layers", "blobs", "steps", "images", "checks"))
    assert counted["unpacked"]["size"]

    def truncate(part):
        for path in (env["IMGBUILD_CACHE"] / part).iterdir():
            path.write_bytes(path.read_bytes()[:-3])

    def clean_tmp():
        """As tmpwatch does, which takes the oldest files first."""
        for path in [*env["IMGBUILD_SCRATCH"].glob("*/*/stamp"), *env["IMGBUILD_SCRATCH"].glob("*/*/root/bin/sh")]:
            path.unlink()

    for number, lost in enumerate(["layers", "blobs", "steps", "images", "tags", "tmp"], 1):
        clean_tmp() if lost == "tmp" else truncate(lost)
        shutil.rmtree("out", ignore_errors=True)
        build("--format", "sqsh", "--keep-owners", f"--set=round={number // 6}", env=env)
        check_image(number // 6)
    imgbuild("cache", "prune", user=LOGIN_USER, env=env)
    assert imgbuild_json("cache", user=LOGIN_USER, env=env)["size"] == 0


def test_independent_stages_run_side_by_side(remote_busybox, env):
    both_here = threading.Barrier(2, timeout=60)

    def meet(request):
        both_here.wait()
        return 200, {}, request.path.encode()

    with web_server(meet) as server:
        stages = "".join(f"  {n}: {{steps: [run: 'wget -Y off -O /{n} http://{server.address}/{n}']}}\n" for n in "ab")
        copies = "".join(f"  - copy: {{stage: {n}, from: /{n}, to: /}}\n" for n in "ab")
        checks = "checks: [{run: cat /a /b, expect: /a/b}]"
        write("imgbuild.yaml", f"name: app\nbase: {remote_busybox}\nstages:\n{stages}steps:\n{copies}{checks}")
        said = build(env=env).stderr
    # The pull has compressed the base, and no stage does it again.
    assert said.count(f"Pulling {remote_busybox}: done") == 1 and "Compressing" not in said
    assert sorted(server.seen) == ["/a", "/b"]


def test_adding_one_package_fetches_one(debian, remote_debian, env):
    archive = docker_run(debian, "cat", "/etc/apt/sources.list").stdout.split()[1]

    def relay(request):
        answer = requests.get(archive + request.path.removeprefix("/debian"), timeout=120)
        return answer.status_code, {}, answer.content

    with web_server(relay) as mirror:
        env["IMGBUILD_DEBIAN_MIRROR"] = f"http://{mirror.address}/debian"
        for names, expected in (("hello, ed", ["ed", "hello"]), ("hello, ed, tree", ["tree"])):
            mirror.seen.clear()
            write("imgbuild.yaml", f"name: app\nbase: {remote_debian}\nsteps: [packages: [{names}]]\nchecks: [hello]")
            build("--format", "sqsh", env=env)
            assert sorted(Path(p).name.partition("_")[0] for p in mirror.seen if p.endswith(".deb")) == expected
    with mounted("out/app-latest.sqsh") as root:
        assert (root / "usr/bin/tree").exists() and not [*root.rglob("*.deb"), *root.glob("run/imgbuild*")]
