"""An engine exports only the layers that the cache lacks."""

import os
import random
import re
from pathlib import Path

import pytest

from imgbuild import open_source
from imgbuild.oci.layer import diff_id_of
from testbed.layouts import entry, layout
from testbed.machine import OWN_LOOPBACK, imgbuild, imgbuild_command, run

LOWER = [[entry(f"lower{n}", random.Random(n).randbytes(8_000_000))] for n in range(2)]
PREFIXES = {"docker": "docker-daemon:", "buildah": "containers-storage:", "podman": "podman://"}


@pytest.fixture(autouse=True)
def own_cache(work, monkeypatch):
    monkeypatch.setenv("IMGBUILD_CACHE", str(work / "a:cache"))


def store(engine, name, layers):
    layout(name, layers, compression="")
    run("skopeo", "copy", f"oci:{name}", f"docker-archive:{name}.tar:localhost/handover:{name}")
    if engine == "docker":
        run("docker", "load", "--input", f"{name}.tar")
    else:
        run("buildah", "pull", f"docker-archive:{name}.tar")
    return f"{PREFIXES[engine]}localhost/handover:{name}"


def names_in_docker():
    return sorted(run("docker", "images", "--format", "{{.Repository}}:{{.Tag}}").stdout.split())


@pytest.mark.parametrize("new", [1, 7])
@pytest.mark.parametrize("engine", PREFIXES)
def test_only_the_new_layers_leave_the_engine(dockerd, engine, new):
    source = store(engine, f"top{new}", [*LOWER, *([f"top{n}={new}"] for n in range(new))])
    before = names_in_docker()
    with open_source(source) as image:
        for layer in image.layers[len(LOWER) :]:
            with layer.open() as stream:
                assert diff_id_of(stream) == layer.diff_id
        spooled = sum(path.stat().st_size for path in Path("a:cache/tmp").rglob("*"))
    assert spooled < 4_000_000
    assert names_in_docker() == before and not list(Path("a:cache/tmp").iterdir())


@pytest.mark.parametrize("engine", ["docker", "buildah"])
def test_a_rebuild_converts_to_the_same_bytes_as_a_cold_run(dockerd, engine):
    imgbuild("convert", store(engine, "old", [*LOWER, ["a=1"]]), "--sqsh", "a.sqsh")
    source = store(engine, "new", [*LOWER, ["a=2"], LOWER[0]])
    said = imgbuild("convert", source, "--sqsh", "a.sqsh").stderr
    assert "Exporting 2 of 4 layers" in said and "docker save" not in said
    imgbuild("convert", source, "--sqsh", "cold.sqsh", env={"IMGBUILD_CACHE": "other"})
    assert Path("a.sqsh").read_bytes() == Path("cold.sqsh").read_bytes()


def test_a_daemon_that_cannot_reach_our_loopback_saves_the_image(dockerd):
    imgbuild("convert", store("docker", "old", [["a=1"]]), "--sqsh", "a.sqsh")
    source, before = store("docker", "apart", [["a=1"], ["b=2"]]), names_in_docker()
    assert "docker save" in run(*OWN_LOOPBACK, *imgbuild_command(), "convert", source, "--sqsh", "a.sqsh").stderr
    assert run("unsquashfs", "-cat", "a.sqsh", "b").stdout == "2" and names_in_docker() == before


def test_an_image_without_a_name_is_still_there_afterwards(dockerd):
    imgbuild("convert", store("docker", "old", [["a=1"]]), "--sqsh", "a.sqsh")
    layout("nameless", [["a=1"], [f"b={os.getpid()}"]])
    run("skopeo", "copy", "oci:nameless", "docker-archive:nameless.tar")
    image = re.search(r"sha256:(\w{12})", run("docker", "load", "-i", "nameless.tar").stdout)[1]
    imgbuild("convert", f"docker-daemon:{image}", "--sqsh", "a.sqsh")
    run("docker", "image", "inspect", image)
