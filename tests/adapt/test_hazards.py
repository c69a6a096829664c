"""Images that work under Docker and not as a job: `doctor` and `verify` say so, and `adapt` cures it."""

import subprocess

import pytest

from testbed.catalog import complaints
from testbed.layouts import entry, layout
from testbed.machine import imgbuild, imgbuild_json, write
from testbed.slurm import RUNTIMES, submit

pytestmark = pytest.mark.usefixtures("work")
# For each rule: the image's files, its variables, and a command that prints "works" if the image does.
CASES = {
    "hidden-files": (
        {
            "tmp/Tool/tool": "#!/bin/sh\ncat /tmp/Tool/data /var/tmp/share/data\n",
            "tmp/Tool/data": "wor",
            "var/tmp/share/data": "ks\n",
        },
        ["SHARE=/var/tmp/share"],
        "tool",
    ),
    "written-directory": (
        {"opt/depot/packages/a": "works\n"},
        ["JULIA_DEPOT_PATH=/opt/depot"],
        "touch /opt/depot/log && cat /opt/depot/packages/a",
    ),
    "home-settings": (
        {"root/.config/solver/settings": "works\n", "root/.netrc": "machine a login b password c\n"},
        [],
        "test ! -e ~/.netrc && cat ~/.config/solver/settings",
    ),
}


def image_with(handmade, *rules):
    files = {path: text for rule in rules for path, text in CASES[rule][0].items()}
    link = [entry("usr/bin/tool -> /tmp/Tool/tool")] if "hidden-files" in rules else []
    return handmade(files, {"Env": [variable for rule in rules for variable in CASES[rule][1]]}, link)


def job(cluster, image, command):
    return submit(cluster, imgbuild("job", image, "--", "sh", "-c", command).stdout, user=True)


@pytest.mark.parametrize("kind", RUNTIMES)
def test_each_case_is_found_and_then_runs_as_a_job(cluster, handmade, kind):
    image = image_with(handmade, *CASES)
    assert complaints(image) >= set(CASES)
    imgbuild("adapt", image, f"--{kind}", f"after.{kind}")
    done = job(cluster, f"after.{kind}", "; ".join(command for _, _, command in CASES.values()))
    assert done.output.splitlines().count("works") == len(CASES), done.output
    assert not complaints(f"after.{kind}") & set(CASES)


@pytest.mark.heavy
@pytest.mark.parametrize("rule", CASES)
def test_each_case_fails_verify_until_it_is_adapted(cluster, dockerd, handmade, rule):
    imgbuild("convert", image := image_with(handmade, rule), "--sif", "before.sif")
    assert "works" not in job(cluster, "before.sif", CASES[rule][2]).output
    [before] = imgbuild_json("verify", image, status=1)
    assert "files" in {finding["kind"] for route in before["routes"] for finding in route["findings"]}
    imgbuild("adapt", image, "--tag", adapted := f"localhost/adapted/{rule}:1", "--engine", "docker")
    assert imgbuild_json("verify", f"docker-daemon:{adapted}")[0]["ok"]


def test_a_build_repairs_what_its_own_steps_leave_in_those_places(busybox):
    tool = "mkdir /tmp/Tool && echo 'echo works' >/tmp/Tool/tool && chmod +x /tmp/Tool/tool"
    steps = [f"run: {tool} && ln -s /tmp/Tool/tool /bin/", "run: echo setting >~/.solverrc"]
    write("imgbuild.yaml", f"name: a\nbase: {busybox}\nsteps:\n" + "".join(f"  - {step}\n" for step in steps))
    assert imgbuild("run", "--engine=builtin", "--", "sh", "-c", "tool; cat ~/.solverrc").stdout == "works\nsetting\n"


def test_a_link_in_a_directory_whose_name_starts_like_dev_is_repaired_too(busybox):
    tool = "mkdir /tmp/Tool /devel && echo works >/tmp/Tool/data && ln -s /tmp/Tool/data /devel/"
    write("imgbuild.yaml", f"name: a\nbase: {busybox}\nsteps:\n  - run: {tool}")
    assert imgbuild("run", "--engine=builtin", "--", "cat", "/devel/data").stdout == "works\n"


def test_an_image_without_a_shell_gets_one(cluster, work):
    source = write("main.c", '#include <stdio.h>\nint main(void) { return puts("works") < 0; }')
    subprocess.run(["gcc", "-static", "-o", "app", source], check=True)
    image = layout(work / "image", [[entry("app", (work / "app").read_bytes(), mode=0o755)]], {"Entrypoint": ["/app"]})
    assert "shell" in complaints(image)
    assert imgbuild("verify", image, status=None).returncode
    imgbuild("adapt", image, "--sif", "after.sif")
    assert "works" in job(cluster, "after.sif", "/app").output and not complaints("after.sif")


@pytest.mark.parametrize("entrypoint", [["gosu", "app"], ["tini", "-p", "SIGTERM", "--"]])
def test_a_launcher_is_not_taken_for_a_tool(handmade, entrypoint):
    image = handmade({f"bin/{entrypoint[0]}": "\x7fELF"}, {"Entrypoint": entrypoint, "Cmd": ["sh"]})
    findings = imgbuild_json("doctor", image, status=None)["findings"]
    assert [found for found in findings if found["id"] == "entrypoint" and found["severity"] != "note"] == []
