"""A .sqsh or SIF as a SOURCE, and as a base."""

import json
from pathlib import Path

import pytest

from testbed.layouts import entry, layout
from testbed.machine import imgbuild, imgbuild_json, run, write
from testbed.runtimes import apptainer, docker_config, docker_files, docker_run, needs_enroot

pytestmark = pytest.mark.usefixtures("work")
CONFIG = {
    "Env": ["PATH=/bin:/usr/bin", "ODD=$A 'b' \"c\"", "HOME=/srv"],
    "Entrypoint": ["/bin/echo", "a b"],
    "Cmd": ["it's"],
    "WorkingDir": "/srv/my app",
    "Labels": {"owner": "the lab"},
}


@pytest.mark.parametrize("kind", ["sqsh", "sif"])
def test_files_and_config_come_back_from_our_own_file(dockerd, kind):
    capability = {"SCHILY.xattr.security.capability": "\x01\0\0\x02\0 \0\0" + "\0" * 12}
    owned = (entry(text, uid=7, gid=8, mode=0o4750) for text in ("srv/owned=text", "srv/hard => srv/owned"))
    files = ["srv/", *owned, "srv/soft -> owned"]
    layout("image", [[*files, entry("srv/ping", bytes(300_000), pax_headers=capability)]], CONFIG)
    imgbuild("convert", "image", f"--{kind}", f"a.{kind}", "--keep-owners", "--tag", "localhost/first:1")
    imgbuild("convert", f"a.{kind}", "--tag", "localhost/second:1", "--engine", "docker")
    first, second = (docker_config(f"localhost/{name}:1") for name in ("first", "second"))
    assert {key: second[key] for key in CONFIG} | {"Env": set(second["Env"])} == CONFIG | {"Env": set(first["Env"])}
    before, after = docker_files("localhost/first:1"), docker_files("localhost/second:1")
    assert all(path in before for path in ("srv/hard", "srv/ping"))
    assert [
        (before[path], after.get(path)) for path in before if "srv/" in path and after.get(path) != before[path]
    ] == []


def test_a_damaged_file_is_named():
    layout("image", [["a=text"]])
    imgbuild("convert", "image", "--sqsh", "a.sqsh")
    write("cut.sqsh", Path("a.sqsh").read_bytes()[:200])
    assert "cut.sqsh is truncated" in imgbuild("convert", "cut.sqsh", "--sif", "b.sif", status=1).stderr
    write("imgbuild.yaml", "name: a\nbase: missing.sif")
    assert "imgbuild.yaml:2:7: there is no file missing.sif" in imgbuild("show", status=2).stderr


def test_apptainers_sif_is_converted_adapted_and_built_on(remote_busybox, registry):
    definition = f"""
        Bootstrap: docker
        From: {remote_busybox}
        %environment
            export APP=/opt/app PATH=/opt/app/bin:$PATH
            export HERE=$(pwd)
        %post
            echo 'export LATE=yes' >>$APPTAINER_ENVIRONMENT
        %runscript
            echo "$APP ${{PATH%%:*}} $LATE $HERE $1"
        """
    run("apptainer", "build", "--fakeroot", "--no-https", "theirs.sif", write("theirs.def", definition), user=True)
    expected = apptainer("run", "theirs.sif", "x").stdout
    assert expected == f"/opt/app /opt/app/bin yes {Path.cwd()} x\n"
    imgbuild("convert", "theirs.sif", "--sif", "converted.sif", "--tag", "localhost/theirs:1", "--engine", "docker")
    assert docker_run("localhost/theirs:1", "x").stdout == "/opt/app /opt/app/bin yes  x\n"
    imgbuild("adapt", "theirs.sif", "--entrypoint", "keep", "--sif", "adapted.sif")
    assert [apptainer("run", name, "x").stdout for name in ("converted.sif", "adapted.sif")] == [expected] * 2

    run("apptainer", "push", "--no-https", "theirs.sif", f"oras://{registry}/theirs:sif")
    for engine, header in (
        ("builtin", "localimage\nFrom: theirs.sif"),
        ("docker", f"oras\nFrom: {registry}/theirs:sif"),
    ):
        write("child.def", f"Bootstrap: {header}\n%environment\nexport APP=/opt/other\n")
        [built] = imgbuild_json("build", "--file", "child.def", "--engine", engine, "--format", "sif")
        assert apptainer("run", built["sif"], "x").stdout == expected.replace("/opt/app ", "/opt/other ")


def test_a_base_file_is_locked_and_a_new_one_is_noticed(busybox):
    def make(text):
        write("first/imgbuild.yaml", json.dumps({"name": "first", "base": busybox, "steps": [{"env": {"A": text}}]}))
        imgbuild("build", "--recipe", "first", "--engine", "builtin", "--format", "sqsh", "--output", ".")

    write("imgbuild.yaml", "name: second\nbase: first-latest.sqsh\nsteps: [env: {B: '${{ base.env.A }}!'}]")
    start = ["run", "--engine", "builtin", "--runtime", "namespace", "--", "sh", "-c", "echo $A; echo $B"]
    make("one")
    imgbuild("lock", "--bases-only")
    assert imgbuild(*start).stdout == "one\none!\n"
    make("two")
    assert "is another image now" in imgbuild("build", "--locked", "--engine", "builtin", status=1).stderr
    assert imgbuild(*start).stdout == "two\ntwo!\n"


@needs_enroot
def test_enroots_own_sqsh_keeps_its_config(busybox):
    write(
        "Dockerfile",
        f'FROM {busybox}\nENV A="b c"\nWORKDIR /srv\nENTRYPOINT ["echo", "a b"]\nCMD ["it\'s"]\nLABEL x="y z"',
    )
    run("docker", "build", "--tag", "localhost/for-enroot:1", ".")
    run("enroot", "import", "--output", "theirs.sqsh", "dockerd://localhost/for-enroot:1")
    imgbuild("convert", "theirs.sqsh", "--tag", "localhost/from-enroot:1", "--engine", "docker")
    first, second = (docker_config(f"localhost/{name}-enroot:1") for name in ("for", "from"))
    for key in ("Env", "Entrypoint", "Cmd", "WorkingDir", "Labels"):
        assert first[key] == second[key]
