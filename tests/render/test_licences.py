"""Nothing with a vendor's licence is fetched or built until the user has accepted it."""

import os

import pytest

from testbed.bases import docker_build
from testbed.machine import imgbuild, imgbuild_json, run, write
from testbed.runtimes import apptainer, docker_run

pytestmark = pytest.mark.usefixtures("work")
BLOCK = """
licence: Acme's "terms" of $HOME
params: {accept_licence: {type: bool, default: false}}
steps: [file: {path: /payload, content: here}]
"""


@pytest.mark.parametrize(("variant", "block"), [("hpcx", "hpcx"), ("mpich+hpcx", "hpcx"), ("isaaclab", "isaaclab")])
def test_build_refuses_at_once_and_names_the_setting(variant, block):
    failed = imgbuild("build", "--variant", variant, "--base", "localhost/none", env={"PATH": os.devnull}, status=2)
    assert f"--set {block}.accept_licence=true" in failed.stderr
    assert imgbuild_json("build", "--variant", variant, "--dry-run", "--set", f"{block}.accept_licence=true")


def test_all_leaves_those_variants_out_and_says_so():
    done = imgbuild("build", "--all", "--dry-run")
    assert "Would build mpich-pmix\n" in done.stdout and "hpcx" not in done.stdout
    assert "leaving out mpich-hpcx-glvnd" in done.stderr and "leaving out isaaclab," in done.stderr


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("hpcx.accept_license=true", 'Did you mean "accept_licence"?'),
        ("hpxc.accept_licence=true", 'Did you mean "hpcx"?'),
        ("hpcx.accept_licence=maybe", '--set hpcx.accept_licence: "maybe" is neither'),
    ],
)
def test_a_wrong_setting_is_named(setting, words):
    assert words in imgbuild("show", "--variant", "hpcx", "--set", setting, status=2).stderr


def test_both_generated_files_build_only_with_their_argument(busybox, remote_busybox, work):
    write("blocks/acme.yaml", BLOCK)
    write("imgbuild.yaml", f"name: app\nbase: {remote_busybox}\nsteps: [use: acme]")
    imgbuild("generate")
    accept, advice = ["--build-arg", "ACCEPT_LICENCE_ACME=true"], """ACME=true: Acme's "terms" of $HOME"""
    base = ["--build-arg", f"BASE={busybox}"]
    refused = run("docker", "build", "--network=host", *base, "images/latest", env={"DOCKER_BUILDKIT": "1"}, status=1)
    assert advice in refused.stderr
    image = docker_build("images/latest", "localhost/licensed:1", *base, *accept)
    assert docker_run(image, "cat", "/payload").stdout == "here"

    build, files = ["apptainer", "build", "--fakeroot", "--no-https"], [work / "a.sif", "Singularity.def"]
    assert advice in run(*build, *files, cwd="images/latest", user=True, status=255).stderr
    run(*build, *accept, *files, cwd="images/latest", user=True)
    assert apptainer("exec", "a.sif", "cat", "/payload").stdout == "here"
