"""`run` gives what a build would make now."""

import hashlib
import os
import subprocess
from pathlib import Path

import pytest

from imgbuild.run.kept import bring_up_to_date
from imgbuild.system import local
from testbed.bases import derive
from testbed.machine import LOGIN_USER, imgbuild, imgbuild_command, new_directory, run, spawn, write
from testbed.services import web_server

pytestmark = pytest.mark.usefixtures("work")
BUILTIN = ("--engine=builtin", "--runtime=namespace")


@pytest.mark.parametrize("engine", ["builtin", "docker", pytest.param("buildah", marks=pytest.mark.heavy)])
def test_a_variant_is_built_only_when_it_is_out_of_date(remote_busybox, engine, work):
    user = LOGIN_USER if engine == "builtin" else False
    steps = "[copy: {from: text, to: /}, env: {WORD: '${{ vars.word }}'}]"
    write("imgbuild.yaml", f"name: loop-{engine}\nbase: {remote_busybox}\nvars: {{word: a}}\nsteps: {steps}")

    def outcome(*options):
        argv = ["run", *options, "--", "sh", "-c", "cat /text; echo $WORD"]
        done = imgbuild(*argv, user=user, env={"IMGBUILD_ENGINE": engine})
        return done.stdout, "Building" in done.stderr

    write("text", "one ")
    assert [outcome(), outcome()] == [("one a\n", True), ("one a\n", False)]
    write("text", "two ")
    assert [outcome(), outcome("--set=word=b")] == [("two a\n", True), ("two b\n", True)]
    assert not Path("out").exists()


def test_a_rebuilt_base_makes_a_variant_out_of_date(busybox):
    write("imgbuild.yaml", "name: on-moving-base\nbase: localhost/stand-in/moving:1")
    for text in ("one", "two"):
        derive("moving", f"FROM {busybox}\nRUN echo {text} >/text")
        assert imgbuild("run", "--engine=docker", "--", "cat", "/text").stdout == f"{text}\n"


def move_tag(busybox, name, text):
    source = f"docker-daemon:{derive('moved', f'FROM {busybox}{os.linesep}RUN echo {text} >/text')}"
    daemon = os.environ["DOCKER_HOST"]
    run("skopeo", "copy", "--dest-tls-verify=false", "--src-daemon-host", daemon, source, f"docker://{name}")


def test_a_lock_that_a_colleague_has_renewed_gives_the_new_base(busybox, registry):
    write("imgbuild.yaml", f"name: relocked\nbase: {registry}/relocked:1")
    for text in ("one", "two"):
        move_tag(busybox, f"{registry}/relocked:1", text)
        imgbuild("lock", "--engine=builtin", env={"IMGBUILD_CACHE": new_directory("colleague")})
        for built in (True, False):
            done = imgbuild("run", *BUILTIN, "--locked", "--", "cat", "/text")
            assert (done.stdout, "Building" in done.stderr) == (f"{text}\n", built)


def test_apptainers_sif_follows_its_base(busybox, registry):
    write("imgbuild.yaml", f"name: followed\nbase: {registry}/followed:1")
    for text in ("one", "two"):
        move_tag(busybox, f"{registry}/followed:1", text)
        assert imgbuild("run", "--engine=apptainer", "--", "cat", "/text", user=True).stdout == f"{text}\n"
    assert "Building" not in imgbuild("run", "--engine=apptainer", "--", "true", user=True).stderr


def test_two_projects_of_one_name_never_run_each_others_files(busybox, monkeypatch, work):
    steps = "[copy: {from: text, to: /app/}, labels: {imgbuild.writable: /app}]"
    for name in "ab":
        write(f"{name}/imgbuild.yaml", f"name: twin\nbase: {busybox}\nsteps: {steps}")
    argv = [*imgbuild_command(), "run", *BUILTIN, "--", "sh", "-c", "cat /app/text; echo x >>/app/runs; cat /app/runs"]
    for count in (1, 2, 3):
        started = {}
        for name in "ab":
            write(f"{name}/text", f"{name}{count}")
            monkeypatch.chdir(name)
            started[name] = spawn(*argv, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL)
            monkeypatch.chdir(work)
        for name, process in started.items():
            assert process.communicate()[0].decode() == f"{name}{count}" + "x\n" * count


def test_an_edit_during_a_download_that_is_undone_later_is_not_run(busybox):
    data = os.urandom(20)

    def respond(request):
        text.write_text("edited")
        return 200, {}, data

    text = write("text", "first").absolute()
    with web_server(respond) as server:
        fetch = f"fetch: {{url: 'http://{server.address}/a', sha256: {hashlib.sha256(data).hexdigest()}, to: /a}}"
        write("imgbuild.yaml", f"name: undone\nbase: {busybox}\nsteps: [{fetch}, copy: {{from: text, to: /}}]")
        imgbuild("build", "--engine=builtin")
    text.write_text("first")
    assert imgbuild("run", *BUILTIN, "--", "cat", "/text").stdout == "first"


def test_a_file_that_a_cleaner_has_taken_from_a_layer_is_unpacked_again(busybox):
    env = {"IMGBUILD_SCRATCH": new_directory("scratch")}
    steps = ["run: mkdir /deep && echo whole >/deep/needed-file", "run: ls /deep >/listed"]
    for count in (1, 2):
        write("imgbuild.yaml", f"name: cleaned\nbase: {busybox}\nsteps: [{', '.join(steps[:count])}]")
        done = imgbuild("run", *BUILTIN, "--", "cat", "/deep/needed-file", *["/listed"] * (count - 1), env=env)
        unpacked = list(env["IMGBUILD_SCRATCH"].rglob("needed-file"))
        assert unpacked
        for file in unpacked:
            file.unlink()
    assert done.stdout == "whole\nneeded-file\n"


def test_kept_directories_follow_the_image_and_lose_nothing_of_a_commands(work, monkeypatch):
    monkeypatch.setenv("IMGBUILD_SCRATCH", str(work / "scratch"))
    kept = local.root() / "kept"

    def upgrade(version, files):
        bring_up_to_date(kept, version, lambda to: [write(to / name, text) for name, text in files.items()])
        return {str(p.relative_to(kept)): p.read_text() for p in kept.glob("app/**/*") if p.is_file()}

    first = {f"app/{name}": "1" for name in ("same", "changed", "dropped", "both", "theirs", "old/file", "to-be-dir")}
    assert upgrade("one", first) == first
    for name in ("both", "theirs", "old/made"):
        write(kept / "app" / name, "command")
    second = {"app/same": "1", "app/theirs": "1", "app/changed": "2", "app/both": "2", "app/to-be-dir/file": "2"}
    of_commands = dict.fromkeys(["app/theirs", "app/both.~1~", "app/old/made"], "command")
    assert upgrade("two", second) == second | of_commands
    assert upgrade("two", {}) == second | of_commands
