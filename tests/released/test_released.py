"""What the release at cf22dd2 offered is still there, and what it stored still opens.

That release wrote these files of cf22dd2/, so they are never edited:

    project/imgbuild.lock   by `imgbuild lock`, for the recipe beside it
    image/                  by `imgbuild build`: the config, and all that the build added to its busybox base
    published/              by its converter and its push: two files, and the manifests of their tags
    interface.json          by the functions of testbed/interface.py, each under its name
"""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from imgbuild import Recipe, apply_lock
from testbed import interface
from testbed.layouts import digest, layout
from testbed.machine import imgbuild, imgbuild_json, run, write
from testbed.runtimes import docker_run, parse_env
from testbed.services import serving

STORED = Path(__file__).with_name("cf22dd2")
OFFERED = json.loads((STORED / "interface.json").read_text())
CONFIG = json.loads((STORED / "image/config.json").read_text())
LAYER = gzip.decompress((STORED / "image/layer.tar.gz").read_bytes())
LOCKED = json.loads((STORED / "project/imgbuild.lock").read_text())["variants"]["kept:small"]["linux/amd64"]
BAKED = 'a "b" $c'


@pytest.fixture(autouse=True)
def project(work):
    shutil.copytree(STORED / "project", work, dirs_exist_ok=True)


def gone(kind, *arguments):
    assert OFFERED[kind]
    return set(OFFERED[kind]) - set(getattr(interface, kind)(*arguments))


@pytest.mark.parametrize("kind", ["commands", "bundled", "recipe_keys", "python_names"])
def test_no_name_has_gone(kind):
    Path("imgbuild.yaml").unlink()
    shutil.rmtree("blocks")
    assert gone(kind) == set()


def test_no_json_field_has_gone():
    assert gone("json_fields", layout("server", [["bin/sh"]], {"Entrypoint": ["server"]})) == set()


def test_no_json_field_of_a_build_has_gone(registry, busybox):
    assert gone("engine_json_fields", registry, busybox, "small") == set()


def test_its_recipe_means_the_same_and_its_lock_still_applies():
    layout("image", [LAYER])
    imgbuild("convert", "image", "--sqsh", "a.sqsh")
    recorded = json.loads(run("unsquashfs", "-cat", "a.sqsh", ".imgbuild/recipe.json").stdout)
    [plan] = imgbuild_json("show")

    def own_steps(found):
        """Those after the bundled block's. A record names a copy's source by its digest, and `show` by its path."""
        steps = [*(step for stage in found["stages"] for step in stage["steps"]), *found["steps"][-8:]]
        return [{"to": step["copy"]["to"]} if "copy" in step else step | {"at": None} for step in steps]

    assert own_steps(plan) == own_steps(recorded)
    imgbuild("generate", "--locked", "--platform", "amd64")
    assert r'FROM_PROFILE="a \"b\" \$c"' in Path("images/small/Dockerfile").read_text()
    plan = Recipe(Path("imgbuild.yaml")).plan("small")
    assert dict(apply_lock([plan], locked=True)[0].pins) == LOCKED["bases"]


def test_its_lock_only_warns_of_other_inputs_while_the_baked_values_agree(busybox):
    # The stand-in base is made anew in every run, and so has another digest.
    stored = Path("imgbuild.lock").read_text()
    [entry] = imgbuild_json("lock", "--bases-only", "--engine", "docker")
    write("imgbuild.lock", stored.replace(LOCKED["bases"][busybox], entry["bases"][busybox]))
    write("conf/settings.ini", "level = 2")
    assert "version 1 lock" in imgbuild("build", "--locked", "--engine", "docker").stderr
    write("imgbuild.yaml", Path("imgbuild.yaml").read_text().replace("FROM_PROFILE='a", "FROM_PROFILE='other"))
    assert "now differ in FROM_PROFILE" in imgbuild("build", "--locked", "--engine", "docker", status=1).stderr


def test_its_labels_and_baking_records_are_read():
    layout("image", [["bin/sh", "bin/tar"], LAYER], CONFIG)
    imgbuild("convert", "image", "--sif", "a.sif")
    for source in ("image", "a.sif"):
        [found] = imgbuild_json("doctor", source)["findings"]
        assert found["severity"] == "note" and "An older imgbuild baked it" in found["message"]
    job = json.loads(imgbuild("job", "a.sif", "--json", "--", "true").stdout)
    assert job["mpi"] == "pmix" and "/work/conf" in job["script"]


def test_its_image_verifies_and_can_be_built_on_and_adapted(busybox_root, dockerd):
    layout("image", [run("tar", "-C", busybox_root, "-cf", "-", ".", text=False).stdout, LAYER], CONFIG)
    run("skopeo", "copy", "oci:image", f"docker-archive:old.tar:{(old := 'localhost/released:1')}")
    run("docker", "load", "--input", "old.tar")
    [verdict] = imgbuild_json("verify", f"docker-daemon:{old}", "--variant", "small", status=None)
    # That release let the .profile of a mounted home run under enroot.
    faults = {(route["route"], found["kind"]) for route in verdict["routes"] for found in route["findings"]}
    assert faults <= {("enroot start", "host")} and verdict["compared"]["checks"] == 1
    assert any(route["status"] == "passed" for route in verdict["routes"]) and not verdict["trouble"]
    write("imgbuild.yaml", f"name: newer\nbase: {old}\nsteps: [run: 'echo export NEW=1 >>/root/.profile']")
    [built] = imgbuild_json("build", "--engine", "docker")
    adapted = imgbuild_json("adapt", f"docker-daemon:{old}", "--tag", "localhost/released:2", "--engine", "docker")
    for image, added in ((built["image"], "1"), (adapted["image"], None)):
        found = parse_env(docker_run(image, "env", "-0").stdout)
        assert (found["FROM_PROFILE"], found.get("NEW"), docker_run(image, "hi").stdout) == (BAKED, added, "hello\n")


@pytest.mark.parametrize("kind", ["sqsh", "sif"])
def test_its_published_files_are_fetched_and_read(kind):
    data, manifest = ((STORED / "published" / name).read_bytes() for name in (f"tiny.{kind}", f"latest-{kind}.json"))
    with serving({f"/v2/tiny/manifests/latest-{kind}": manifest, f"/v2/tiny/blobs/{digest(data)}": data}) as server:
        imgbuild("convert", f"docker://{server.address}/tiny:latest-{kind}", f"--{kind}", f"a.{kind}")
    assert Path(f"a.{kind}").read_bytes() == data
    assert imgbuild_json("job", f"a.{kind}", "--interactive")["mpi"] == "pmix"
