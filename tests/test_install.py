"""imgbuild as users install it: into a fresh environment, away from the checkout, with no compiler."""

import json
import shutil
import sys

import pytest

from testbed.catalog import TWO_RANKS, ranks
from testbed.machine import CHECKOUT, LOGIN_USER, imgbuild, new_directory, run, write
from testbed.runtimes import apptainer, docker_run, enroot_container, listing, needs_enroot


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
    assert "get takes a URI" in run(work / "fresh/bin/imgbuild-pyxis", "get", status=2).stderr


@pytest.fixture(scope="module")
def from_the_archive(remote_debian, registry):
    """What a user builds who has no subordinate ids, and no engine and no Python on PATH."""
    directory = new_directory("archive")
    archive = run(sys.executable, CHECKOUT / "scripts/dist.py", directory).stdout.splitlines()[-1]
    (home := directory / "a home").mkdir()
    home.chmod(0o777)
    run("tar", "-xf", archive, "-C", home, user=LOGIN_USER)
    (programs := directory / "bin").mkdir()
    for name in ("dirname", "readlink"):
        (programs / name).symlink_to(shutil.which(name))
    (programs / "imgbuild").symlink_to(next(home.glob("*/bin/imgbuild")))
    write(directory / "old/yaml.py", "raise ImportError('an old package of the user')")
    env = {"PATH": programs, "HOME": home, "PYTHONPATH": directory / "old", "PYTHONPYCACHEPREFIX": None}
    options = ["--variant", "mpich-glvnd", "--base", remote_debian, "--format", "sqsh,sif", "--output", home]
    options += ["--image", f"{registry}/login-node", "--push", "--json"]
    done = run(programs / "imgbuild", "build", *options, user=LOGIN_USER, env=env, cwd=home, timeout=1800)
    assert "Engine: builtin\n" in done.stderr and "warning" not in done.stderr
    return json.loads(done.stdout)[0]


@pytest.mark.heavy
def test_docker_runs_what_a_login_node_has_pushed(from_the_archive):
    run("docker", "pull", image := f"{from_the_archive['image']}@{from_the_archive['digest']}")
    assert ranks(docker_run(image, "mpiexec", "-n", "2", "mpi-selftest").stdout) == TWO_RANKS


@pytest.mark.heavy
def test_apptainer_runs_what_a_login_node_has_built(from_the_archive):
    done = apptainer("exec", from_the_archive["sif"], "mpiexec", "-n", "2", "mpi-selftest", user=LOGIN_USER)
    assert ranks(done.stdout) == TWO_RANKS


@needs_enroot
@pytest.mark.heavy
def test_enroot_runs_what_a_login_node_has_built(from_the_archive):
    with enroot_container(from_the_archive["sqsh"], user=LOGIN_USER) as start:
        assert ranks(start("mpiexec", "-n", "2", "mpi-selftest").stdout) == TWO_RANKS
