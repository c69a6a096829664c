"""What a build keeps of a base's entrypoint."""

import json
from pathlib import Path

import pytest

from testbed.bases import derive, publish
from testbed.machine import imgbuild, imgbuild_json, run, write
from testbed.runtimes import docker_config, mounted

pytestmark = pytest.mark.usefixtures("work")
WRAPPER = """#!/bin/sh
. /opt/setup.sh
[ ! -f /opt/overlay.sh ] || . /opt/overlay.sh
touch /written-by-the-entrypoint
exec "$@"
"""
SETUP = r"""export DISTRO="it's \\n" PATH=/opt/tools:$PATH LOGS=$HOME/logs OURS=theirs"""


@pytest.fixture(scope="module")
def wrapped(busybox, registry):
    text = f'FROM {busybox}\nCOPY . /opt/\nRUN mkdir /opt/tools\nENTRYPOINT ["/opt/wrapper"]\nCMD ["ls"]'
    return publish(derive("wrapped-twice", text, {"wrapper": WRAPPER, "setup.sh": SETUP}), registry)


def recipe(base, more=""):
    steps = "[run: echo export OVERLAY=later >/opt/overlay.sh, env: {OURS: ours}]"
    write("imgbuild.yaml", f"name: unwrapped\nbase: {base}\nsteps: {steps}\n{more}")


@pytest.mark.parametrize("engine", ["builtin", "docker", pytest.param("buildah", marks=pytest.mark.heavy), "apptainer"])
def test_its_variables_are_kept_and_nothing_that_it_writes(wrapped, engine):
    recipe(wrapped)
    done = imgbuild("build", f"--engine={engine}", "--format=sif", "--json", user=engine == "apptainer")
    assert "warning" not in done.stderr
    with mounted(sif := json.loads(done.stdout)[0]["sif"]) as root:
        assert not (root / "written-by-the-entrypoint").exists()
    script = 'printf "%s," "$DISTRO" $OVERLAY $OURS ${LOGS#$HOME}; echo $PATH | grep -c /opt/tools:'
    assert imgbuild("run", sif, "--", "sh", "-c", script).stdout == "it's \\n,later,ours,/logs,1\n"


@pytest.mark.parametrize("key", ["entrypoint: strip", "bake: false"])
def test_a_recipe_can_turn_that_off(wrapped, key):
    for more, said in (("", "later\n"), (key, "\n")):
        recipe(wrapped, more)
        assert imgbuild("run", "--engine=builtin", "--", "sh", "-c", "echo $OVERLAY").stdout == said


@pytest.mark.parametrize("version", [1, 3])
def test_an_older_lock_only_warns_of_them(wrapped, version):
    recipe(wrapped, "entrypoint: strip")
    imgbuild("lock", "--engine=builtin")
    lock = json.loads(Path("imgbuild.lock").read_text())
    for platforms in lock["variants"].values():
        for platform, entry in platforms.items():
            first = {key: entry[key] for key in ("bases", "inputs", "environment")}
            platforms[platform] = first if version == 1 else entry | {"baking": "older"}
    write("imgbuild.lock", json.dumps(lock | {"version": version}))
    recipe(wrapped)
    assert "now differ in DISTRO, OVERLAY, PATH" in imgbuild("build", "--engine=builtin", "--locked").stderr


def test_baking_a_tools_entrypoint_leaves_a_command_that_can_run(busybox):
    base = derive("tool", f'FROM {busybox}\nRUN echo text >/app.txt\nENTRYPOINT ["cat"]\nCMD ["app.txt"]')
    write("imgbuild.yaml", f"name: tool\nbase: {base}\nentrypoint: bake")
    [built] = imgbuild_json("build", "--engine=docker")
    assert not docker_config(built["image"])["Entrypoint"]
    assert run("docker", "run", "--rm", "--pull=never", "--network=none", built["image"]).stdout == "text\n"


def test_a_user_without_an_entry_has_dockers_home(busybox):
    text = f"FROM {busybox}\nRUN echo export A=root >/root/.profile && echo export B=own >/.profile\nUSER 1234"
    imgbuild("adapt", f"docker-daemon:{derive('no-entry', text)}", "--tag", adapted := "localhost/no-entry:adapted")
    assert [value for value in docker_config(adapted)["Env"] if value[1] == "="] == ["B=own"]
