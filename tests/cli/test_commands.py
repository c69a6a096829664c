"""The commands that need no engine, and what the others refuse before they start one."""

import os

import pytest
import yaml

from testbed.machine import imgbuild, imgbuild_json, write

pytestmark = pytest.mark.usefixtures("work")


def test_an_empty_directory_lists_the_bundled_variants():
    names = imgbuild("list").stdout.split()
    assert {"mpich", "mpich-glvnd"} <= set(names)
    assert [variant["name"] for variant in imgbuild_json("list")] == names


def test_recipes_are_looked_for_in_order():
    write("recipes/x.yaml", "name: x\nbase: b\nvariants: {in-directory: {}}")
    assert imgbuild("list").stdout == "in-directory\n"
    write("imgbuild.yaml", "name: y\nbase: b")
    assert imgbuild("list").stdout == "latest\n"
    assert imgbuild("list", env={"IMGBUILD_RECIPE": "recipes/x.yaml"}).stdout == "in-directory\n"


def test_blocks_are_listed_with_their_parameters():
    blocks = {block["name"]: block for block in imgbuild_json("list", "--blocks")}
    assert (blocks["mpich"]["params"][0]["name"], blocks["mpich"]["params"][0]["type"]) == ("compilers", "bool")
    assert "compilers" in imgbuild("list", "--blocks").stdout


def test_show_prints_the_same_plan_as_yaml_and_json():
    [plan] = imgbuild_json("show", "--variant", "mpich+glvnd")
    assert yaml.safe_load(imgbuild("show", "--variant", "mpich-glvnd").stdout) == plan
    assert [stage["name"] for stage in plan["stages"]] == ["build-imb-binary", "build-mpich", "build-glvnd"]


@pytest.mark.parametrize("command", ["--help", "list"])
def test_the_quick_commands_load_no_heavy_library(command):
    loaded = {
        line.split("|")[-1].strip()
        for line in imgbuild(command, env={"PYTHONPROFILEIMPORTTIME": 1}).stderr.splitlines()
    }
    heavy = {"docker", "requests", "rich", "jinja2", "zstandard", "isal", "deflate", "lz4", "tree_sitter"}
    assert "typer" in loaded and not loaded & (heavy | ({"pydantic", "yaml"} if command == "--help" else set()))


def test_bash_completes_commands_options_and_variants():
    for typed, expected in (("doc", "doctor"), ("build --boot", "--bootstrap"), ("build --variant pv-x", "pv-xvfb")):
        words = {"COMP_WORDS": f"imgbuild {typed}", "COMP_CWORD": len(typed.split())}
        assert imgbuild(env={"_IMGBUILD_COMPLETE": "complete_bash", **words}).stdout.split() == [expected]


def test_a_dry_run_names_the_results_and_makes_nothing(work):
    options = ["--image", "127.0.0.1:1/hpc", "--tag-suffix", "-v1", "--format", "sqsh,sif", "--dry-run"]
    [built] = imgbuild_json("build", "--variant", "mpich", *options)
    assert (built["image"], built["sif"]) == ("127.0.0.1:1/hpc:mpich-v1", "out/hpc-mpich-v1.sif")
    assert not list(work.iterdir())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--variant", "mpich-glnvd"], 'Did you mean "mpich-glvnd"?'),
        (["--image", "MyAcr.azurecr.io/Team/App"], '"myacr.azurecr.io/team/app"'),
        (["--image", "127.0.0.1:1/app:v1"], "--tag-suffix"),
        (["--tag-suffix", " v1"], '"mpich v1"'),
        (["--format", "sqsh,sif,tar"], 'unknown format "tar"'),
        (["--compression", "xz"], 'unknown compression "xz"'),
        (["--engine", "dokcer"], 'Did you mean "docker"?'),
        (["--engine", "apptainer", "--format", "sqsh"], "only a SIF"),
        (["--platform", "windows/amd64"], "unknown platform"),
        (["--set", "nothing=1"], 'no var "nothing"'),
        (["--secret", "id=a,src=nowhere"], "nowhere"),
        (["--push"], "--image"),
        (["openmpi"], "--variant openmpi"),
        (["--bootstrap", "--base", "localhost/alpine:3"], "cannot make the base"),
        (["--format", "sif", "--output", "/etc/passwd/x"], "not a directory"),
    ],
)
def test_bad_usage_is_refused_before_an_engine_is_looked_for(options, words):
    command = ["build", "--variant", "mpich", "--base", "localhost/none", *options]
    assert words in imgbuild(*command, env={"PATH": os.devnull}, status=2).stderr


def test_an_empty_variant_name_selects_nothing():
    assert "variant" in imgbuild("build", "--variant", "", "--dry-run", status=2).stderr
