"""Builds and runs that meet a small cache, each other, odd files and a machine without owners."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from imgbuild.system import local
from testbed.login_node import build, without_extended_attributes, without_overlays
from testbed.machine import LOGIN_USER, imgbuild, imgbuild_command, new_directory, run, spawn, write

pytestmark = pytest.mark.usefixtures("work")
BUILTIN = ("--engine=builtin", "--runtime=namespace")


def recipe(base, *steps, name="hard"):
    return write("imgbuild.yaml", f"name: {name}\nbase: {base}\nbake: false\nsteps: [{', '.join(steps)}]")


@pytest.mark.parametrize("overlays", [True, pytest.param(False, marks=pytest.mark.heavy)])
def test_directories_1100_deep_harm_no_later_command(remote_busybox, overlays):
    recipe(remote_busybox, """run: 'mkdir -p $(printf "d/%.0s" $(seq 1100))'""", "run: find /d | wc -l >/count")
    with contextlib.nullcontext(new_directory("scratch")) if overlays else without_overlays() as scratch:
        env = {"IMGBUILD_SCRATCH": scratch, "IMGBUILD_CACHE": new_directory("cache") / "own"}
        build("--format=sqsh", env=env)
        assert run("unsquashfs", "-cat", "out/hard-latest.sqsh", "count").stdout == "1100\n"
        imgbuild("cache", "prune", env=env, user=LOGIN_USER)
        assert not list(Path(scratch).glob("*/*"))


def test_an_image_over_the_caches_limit_runs_and_is_not_built_twice(remote_busybox):
    recipe(remote_busybox, "run: head -c 3000000 /dev/urandom >/large")
    env = {"IMGBUILD_CACHE": new_directory("cache"), "IMGBUILD_CACHE_LIMIT": "1MB"}
    first, second = (imgbuild("run", *BUILTIN, "--", "md5sum", "/large", env=env) for _ in range(2))
    assert first.stdout == second.stdout and "IMGBUILD_CACHE_LIMIT" in first.stderr and "Building" not in second.stderr


def test_an_open_run_keeps_only_its_own_trees_from_being_pruned(busybox, monkeypatch):
    monkeypatch.setenv("IMGBUILD_SCRATCH", str(new_directory("scratch")))
    for word in ("old", "new"):
        recipe(busybox, f"run: echo {word} >/{word}-file")
        imgbuild("build", "--engine=builtin")
    argv = [*imgbuild_command(), "run", *BUILTIN, "--", "sh", "-c", "echo started; read line; cat /new-file"]
    with spawn(*argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
        assert running.stdout.readline() == b"started\n" and list(local.root().rglob("old-file"))
        local.prune(0)
        assert not list(local.root().rglob("old-file"))
        assert running.communicate(b"\n")[0] == b"new\n"


def test_two_builds_never_have_one_cache_mount_at_once(busybox):
    script = "mkdir /c/held && sleep 1 && rmdir /c/held # NAME"
    started = []
    for name in "ab":
        file = recipe(
            busybox, f"{{run: '{script.replace('NAME', name)}', mounts: [{{cache: one, to: /c}}]}}", name=name
        )
        started.append(spawn(*imgbuild_command(), "build", "--engine=builtin", "--recipe", file.rename(f"{name}.yaml")))
    assert [process.wait() for process in started] == [0, 0]


@pytest.mark.parametrize("engine", ["builtin", "docker"])
def test_odd_names_are_copied_or_named(busybox, engine):
    os.makedirs(b"src/caf\xe9")  # noqa: PTH103
    recipe(busybox, "copy: {from: src, to: /src}")
    assert imgbuild("run", f"--engine={engine}", "--", "sh", "-c", "echo /src/*").stdout == "/src/caf\udce9\n"
    write("src/.wh.keep", "")
    assert 'cannot copy ".wh.keep"' in imgbuild("build", f"--engine={engine}", status=2).stderr


def test_a_log_in_the_project_is_left_out(busybox):
    recipe(busybox, "sources: {paths: [., log], to: /app}", "run: test ! -s /app/log")
    with Path("log").open("w") as log:
        assert spawn(*imgbuild_command(), "build", "--engine=builtin", stdout=log, stderr=log).wait() == 0


def test_only_an_image_that_lacks_no_owner_is_pushed(remote_busybox, registry):
    with without_extended_attributes() as scratch:
        options = {"env": {"IMGBUILD_SCRATCH": scratch}, "user": LOGIN_USER}
        pushing = ["--engine=builtin", f"--image={registry}/owners"]
        recipe(remote_busybox, "run: touch /a && chown 0:0 /a && sed -i s/a/b/ /a")
        assert "warning" not in imgbuild("build", *pushing, "--push", **options).stderr
        recipe(remote_busybox, "run: touch /a && chown 7 /a")
        for command in (["build", "--push"], ["build", "--push"], ["push"]):
            assert "imgbuild.yaml:4 has set that of /a" in imgbuild(*command, *pushing, status=1, **options).stderr
        recipe(remote_busybox, "run: touch /a && chown 7 /a", "labels: {imgbuild.lost-owners: ''}")
        imgbuild("build", *pushing, "--push", **options)


def test_an_interrupt_while_modules_load_gives_no_traceback():
    # It arrives as the first library is looked for.
    finder = f"""
        import os, runpy, sys
        class Finder:
            def find_spec(name, *rest):
                if name == "typer":
                    os.kill(os.getpid(), {int(signal.SIGINT)})
        sys.meta_path.insert(0, Finder)
        runpy.run_module("imgbuild", run_name="__main__")
    """
    assert run(sys.executable, write("start.py", finder), "list", status=130).stderr == ""
