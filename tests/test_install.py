"""imgbuild as users install it: into a fresh environment, away from the checkout, with no compiler."""

import json
import shutil
import sys

import pytest

from testbed.machine import CHECKOUT, imgbuild, run
from testbed.runtimes import docker_run, listing


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.heavy)])
def test_an_installed_imgbuild_lists_and_builds_the_bundled_variants(way, work, debian):
    source, pip = work / "source", [sys.executable, "-m", "pip", "--quiet"]
    shutil.copytree(CHECKOUT, source, ignore=shutil.ignore_patterns(".*", "images", "out", "__pycache__"))
    if way == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", work, source)
        [requirement] = work.glob("*.whl")
    else:
        for words in (["init"], ["add", "."], ["commit", "-m", "all"]):
            run("git", "-c", "user.name=a", "-c", "user.email=a@localhost", *words, cwd=source)
        requirement = f"git+file://{source}"
    run(sys.executable, "-m", "venv", "--without-pip", "fresh")
    run(*pip, "--python", "fresh/bin/python", "install", "--no-compile", "--only-binary", ":all:", requirement)
    shutil.rmtree(source)

    installed = work / "fresh/bin/imgbuild"
    assert run(installed, "list").stdout == imgbuild("list").stdout
    assert run(installed, "--version").stdout.startswith("imgbuild 0.")
    run(installed, "generate", "--shared")
    files, committed = (
        {path: found[1] for path, found in listing(root).items()} for root in ("images", CHECKOUT / "images")
    )
    assert files == committed
    run(installed, "generate", "--check", "--output", CHECKOUT / "images")
    options = ["--variant", "mpich-glvnd", "--bootstrap", "--engine", "docker", "--json"]
    [built] = json.loads(run(installed, "build", *options).stdout)
    assert "rank 1 of 2" in docker_run(built["image"], "mpiexec", "-n", "2", "mpi-selftest").stdout
    run(installed, "adapt", f"docker-daemon:{debian}", "--sqsh", "adapted.sqsh")
    run(installed, "init", "--github")
