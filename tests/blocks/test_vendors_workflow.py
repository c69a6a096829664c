"""The workflow that builds from vendors' real downloads. Only its choice of builds can run here."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import yaml

from testbed.machine import CHECKOUT, imgbuild_command, imgbuild_json, run, write

WORKFLOW = CHECKOUT / ".github/workflows/vendors.yml"
BOTH_LICENCES = "hpcx.accept_licence=true isaaclab.accept_licence=true"


@pytest.fixture
def planned(work):
    """Gives `planned(accepted, runner)`: the builds that the workflow's own step chooses, with those variables."""
    if not shutil.which("jq"):
        pytest.skip("jq, which GitHub's runners have, is not installed")
    write("bin/imgbuild", f'#!/bin/sh\nexec {" ".join(imgbuild_command())} "$@"\n', 0o755)
    [step] = [step for step in yaml.safe_load(WORKFLOW.read_text())["jobs"]["plan"]["steps"] if "id" in step]

    def plan(accepted, runner):
        known = {"vars.IMGBUILD_SET": accepted, "vars.ISAAC_SIM_RUNNER": runner}
        env = {name: known[text.strip("${ }")] for name, text in step["env"].items()}
        env |= {"GITHUB_OUTPUT": write(work / "output", ""), "PATH": f"{work}/bin:{os.environ['PATH']}"}
        run("bash", "-eo", "pipefail", "-c", step["run"], env=env, cwd=CHECKOUT)
        return json.loads(Path("output").read_text().removeprefix("matrix="))["include"]

    return plan


def test_the_workflow_is_valid_and_runs_weekly_and_by_hand():
    run("actionlint", WORKFLOW)
    triggers = yaml.load(WORKFLOW.read_text(), yaml.BaseLoader)["on"]
    assert set(triggers) == {"schedule", "workflow_dispatch"}
    assert re.fullmatch(r"\d+ \d+ \* \* \d", triggers["schedule"][0]["cron"])


def test_it_builds_every_variant_that_the_docs_say_has_met_only_stand_ins(planned):
    rows = [row.split("|") for row in (CHECKOUT / "docs/untested.md").read_text().splitlines() if "**only with" in row]
    documented = {row[1].split("`")[1] for row in rows} | {"pv-osmesa"}
    documented |= {f"{name}-{gl}" for name in documented if re.search("mpi|hpcx", name) for gl in ("glvnd", "osmesa")}
    builds = planned(BOTH_LICENCES, "big")
    assert {build["variant"] for build in builds if "set" not in build} == documented and len(documented) == 12
    assert [build for build in builds if "runner" in build] == [{"variant": "isaaclab", "runner": "big"}]
    assert {"variant": "mpich-pmix", "set": "cuda=true"} in builds
    assert {"variant": "mpich-pmix-glvnd", "base": "ubuntu:22.04"} in builds


def test_its_recipe_for_other_bases_has_names_for_dnf_in_every_step():
    plans = imgbuild_json("show", "--all", "--recipe", CHECKOUT / ".github/bases/imgbuild.yaml")
    steps = [
        step for plan in plans for part in (plan, *plan["stages"]) for step in part["steps"] if step.get("packages")
    ]
    assert steps and not [
        step for step in steps if isinstance(step["packages"], dict) and "dnf" not in step["packages"]
    ]


@pytest.mark.parametrize(("accepted", "runner"), [("", "big"), ("isaaclab.accept_licence=true", "")])
def test_a_variant_needs_its_licence_and_isaac_sim_also_a_runner(planned, accepted, runner):
    variants = {build["variant"] for build in planned(accepted, runner)}
    assert "pv-egl" in variants and not [name for name in variants if "hpcx" in name or "isaac" in name]
