"""The workflow that `init --github` writes."""

import json
import os
import re
from pathlib import Path

import pytest
import yaml

from testbed.machine import CHECKOUT, imgbuild, imgbuild_command, run, write
from testbed.published import remote, unique
from testbed.registries import PASSWORD

pytestmark = pytest.mark.usefixtures("work")


def test_the_workflow_is_valid_and_this_repository_has_the_same():
    write("imgbuild.yaml", "mine")
    imgbuild("init", "--github", env={"IMGBUILD_REQUIREMENT": "."})
    ours, theirs = CHECKOUT / ".github/workflows/images.yml", Path(".github/workflows/images.yml")
    run("actionlint", theirs, *ours.parent.iterdir())
    assert ours.read_text() == theirs.read_text() and Path("imgbuild.yaml").read_text() == "mine"
    assert "exists already" in imgbuild("init", "--github", status=2).stderr
    for job in (job for name, job in yaml.safe_load(theirs.read_text())["jobs"].items() if name.startswith("try")):
        assert not re.search(r"secrets\.|id-token|\bpush\b", json.dumps(job))


@pytest.mark.parametrize(
    ("origin", "wanted"),
    [
        ({"url": "https://example.org/a/b", "vcs_info": {"commit_id": "c0ffee"}}, "git+https://example.org/a/b@c0ffee"),
        (
            {"url": "ssh://git@example.org/a/b", "vcs_info": {"commit_id": "c0ffee"}},
            "git+https://example.org/a/b@c0ffee",
        ),
        ({"url": "https://example.org/imgbuild.whl"}, "https://example.org/imgbuild.whl"),
        ({"url": "https://ada:word@example.org/imgbuild.whl"}, ""),
        ({"url": "file:///nowhere/imgbuild.whl"}, ""),
    ],
)
def test_a_pull_request_from_a_fork_needs_no_variable_to_install_imgbuild(origin, wanted, work, monkeypatch):
    write("site/imgbuild-1.dist-info/METADATA", "Name: imgbuild\nVersion: 1\n")
    write("site/imgbuild-1.dist-info/direct_url.json", json.dumps(origin))
    monkeypatch.syspath_prepend(work / "site")
    said = imgbuild("init", "--github").stderr
    env = yaml.safe_load(Path(".github/workflows/images.yml").read_text())["env"]
    assert env["IMGBUILD_REQUIREMENT"] == f"${{{{ vars.IMGBUILD_REQUIREMENT || '{wanted}' }}}}"
    assert ("pull requests from forks will fail" in said) == (not wanted)


@pytest.mark.heavy
def test_the_workflows_own_commands_publish_what_has_changed(busybox, password_registry, authority, work):
    write("imgbuild.yaml", f"name: app\nbase: {busybox}\nvariants: {{a: {{}}}}\nchecks: ['true']")
    imgbuild("init", "--github")
    workflow, image = (
        yaml.safe_load(Path(".github/workflows/images.yml").read_text()),
        f"{password_registry}/{unique()}",
    )
    known = {"vars.IMGBUILD_IMAGE": image, "secrets.IMGBUILD_USERNAME": "ada", "secrets.IMGBUILD_PASSWORD": PASSWORD}
    write("bin/imgbuild", f'#!/bin/sh\nexec {" ".join(imgbuild_command())} "$@"\n', 0o755)

    def job(name, **given):
        """Runs the steps that call imgbuild, as a runner would. Gives the matrix, if the job makes one."""
        runner = {"GITHUB_OUTPUT": write("output", ""), "GITHUB_STEP_SUMMARY": "summary.md"}
        runner |= {"PATH": f"{work}/bin:{os.environ['PATH']}", "SSL_CERT_FILE": authority.certificate}
        for step in (step for step in workflow["jobs"][name]["steps"] if "imgbuild " in step.get("run", "")):
            env = workflow["env"] | workflow["jobs"][name].get("env", {}) | step.get("env", {})
            values = {key: (known | given).get(text.strip("${ }"), "") for key, text in env.items()}
            run("bash", "-e", "-c", step["run"], env=runner | values)
        return json.loads(Path("output").read_text().removeprefix("matrix=") or "null")

    for plan, build in (("try-plan", "try"), ("plan", "publish")):
        assert job(plan) == {"include": [{"variant": "a"}]}
        job(build, **{"matrix.variant": "a"})
    assert job("plan") == {"include": []} and f"{image}:a@sha256:" in Path("summary.md").read_text()
    assert remote(f"{image}:a-sif", "--raw", "--creds", f"ada:{PASSWORD}")["layers"][0]["mediaType"].endswith(".sif")
