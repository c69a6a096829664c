"""What baking reads, what it says, and how it copes with start-up files and entrypoints that misbehave."""

import json
import shutil

import pytest
import yaml
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from testbed.bases import BUSYBOX, derive, docker_build, publish
from testbed.machine import imgbuild, imgbuild_json, new_directory, run, write
from testbed.runtimes import apptainer, docker_config, docker_run, enroot_container, listing, mounted, parse_env
from testbed.traps import bake

pytestmark = pytest.mark.usefixtures("work")
IMAGE = "localhost/app:latest"


def build(base, recipe="", bashrc=None, **options):
    steps = [{"env": {"IMGBUILD_CAPTURE_SECONDS": 3}}]
    steps += [{"file": {"path": "/root/.bashrc", "content": bashrc}}] if bashrc else []
    write("imgbuild.yaml", f"name: app\nbase: {base}\nsteps: {json.dumps(steps)}\n{recipe}")
    return imgbuild("build", "--engine", "docker", **options).stderr


def variables(image=IMAGE):
    return dict(item.split("=", 1) for item in docker_config(image)["Env"])


def test_the_build_says_what_it_did_with_each_and_shows_no_secret(baked_debian):
    said = imgbuild("build", "--engine", "docker", cwd=baked_debian["directory"]).stderr
    for first, second in [
        ("Baked into ENV", "LAB_PATH"),
        ("each user's HOME", "DATA"),
        ("into commands", "pip, python3, trainer"),
        ("cosmetic", "alias ls, alias rm"),
        ("name of the machine", "NODE"),
        ("secret", "WANDB_API_KEY"),
        ("function", "module"),
        ("Removed the base's entrypoint", "/sim/runheadless.sh"),
    ]:
        assert [line for line in said.splitlines() if first in line and second in line], said
    assert "abc123" not in said + json.dumps(docker_config(baked_debian["image"]))
    assert (
        docker_run(
            baked_debian["image"], "grep", "-rl", "abc123", "/etc", "/.imgbuild", "/.singularity.d", "/root"
        ).stdout
        == "/root/.bashrc\n"
    )


def test_a_stripped_image_runs_only_the_users_command_or_a_shell(baked_debian):
    config = docker_config(baked_debian["image"])
    assert not config["Entrypoint"] and config["Healthcheck"]["Test"] == ["NONE"]
    assert docker_run(baked_debian["image"], options=["-i"], typed="echo ${BASH_VERSION:+bash}").stdout == "bash\n"


def test_baking_a_baked_image_changes_nothing(baked_debian):
    again = bake("rebaked", baked_debian["image"])
    assert variables(again["image"]) == variables(baked_debian["image"])
    with mounted(baked_debian["sqsh"]) as first, mounted(again["sqsh"]) as second:
        before, after = listing(first), listing(second)
    # One says what the first base's entrypoint set, and the others record the digest of the image.
    changed = [path for path in {*before, *after} if before.get(path) != after.get(path)]
    assert sorted(changed) == [".imgbuild/recipe.json", ".imgbuild/report", ".singularity.d/labels.json", "etc/rc"]


def test_an_image_on_top_of_a_baked_one_keeps_what_that_decided(debian):
    files = {
        "setup.sh": '#!/bin/sh\nexport PATH=/srv:$PATH:/mnt\nexec "$@"\n',
        "bashrc": "export PATH=/opt:$PATH RULED=bashrc MOVED=bashrc SKIPPED=1\n",
    }
    dockerfile = f'FROM {debian}\nCOPY setup.sh /\nCOPY bashrc /root/.bashrc\nENTRYPOINT ["/setup.sh"]'
    steps = "[use: cluster-defaults, env: {RULED: recipe, MOVED: recipe, OTEL_SDK_DISABLED: 'true'}]"
    recipe = f"name: parent\nbase: {derive('wrapper', dockerfile, files)}\nsteps: {steps}\n"
    write("imgbuild.yaml", recipe + "entrypoint: bake\nbake: {exclude: [SKIP*]}")
    parent = variables(imgbuild_json("build", "--engine", "docker")[0]["image"])
    assert parent["PATH"].startswith("/opt:/srv:") and parent["RULED"] == "recipe" and "SKIPPED" not in parent

    later = "echo 'export PATH=/var:$PATH:/media MOVED=child' >>/root/.bashrc"
    write("imgbuild.yaml", json.dumps({"name": "app", "base": "localhost/parent:latest", "steps": [{"run": later}]}))
    imgbuild("build", "--engine", "docker")
    assert variables() == parent | {"PATH": f"/var:{parent['PATH']}:/media", "MOVED": "child"}
    # As after nsenter.
    found = parse_env(docker_run(IMAGE, "env", "-i", "bash", "-lc", "env -0").stdout)
    assert found["IMGBUILD_PER_USER"] == parent["IMGBUILD_PER_USER"]
    assert (found["OTEL_SDK_DISABLED"], found["RULED"]) == ("true", "recipe")


def test_what_is_added_to_a_start_up_file_later_still_works(baked_debian):
    later = "mkdir /new; echo 'export PATH=/new:$PATH LAB_PATH=/moved' >>~/.bashrc; bash -ic 'echo $PATH $LAB_PATH'"
    assert docker_run(baked_debian["image"], "sh", "-c", later).stdout.split()[-2:] == [
        f"/new:{variables(baked_debian['image'])['PATH']}",
        "/moved",
    ]


@pytest.mark.parametrize("line", ["echo welcome", "read answer", "sleep 999 &", "set -u; cd /usr", "PATH=/opt"])
def test_a_start_up_file_that_merely_annoys_is_baked(debian, line):
    build(debian, bashrc=f"export A=1\n{line}\ndeclare -x B=2\n")
    assert (variables()["A"], variables()["B"]) == ("1", "2")


@pytest.mark.parametrize(
    ("line", "words"), [("exec sh", "ended the shell"), ("exit 1", "ended the shell"), ("sleep 1000", "did not finish")]
)
def test_a_start_up_file_that_never_returns_is_named(debian, line, words):
    assert f"/root/.bashrc, or a file that it reads, {words}" in build(debian, bashrc=f"{line}\n", status=1)


def test_what_belongs_to_a_user_job_or_machine_is_not_frozen(debian):
    values = [
        "$(nproc)",
        "/scratch/$USER",
        "/scratch/$(whoami)",
        "job_$SLURM_JOB_ID",
        "${SLURM_TMPDIR:-/tmp}",
        "$(id -u)",
    ]
    bashrc = "".join(f"export V{number}={value}\n" for number, value in enumerate(values))
    said = build(debian, bashrc=bashrc + "export PATH=/scratch/$USER/bin:/opt/bin:$PATH\nulimit -n 99\n")
    assert "the job or the machine: V0, V1, V2, V3, V4, V5" in said and "a job script can: ulimit" in said
    assert variables()["PATH"].startswith("/opt/bin:/usr") and "V0" not in variables()


def test_a_fault_in_a_start_up_file_is_shown(debian):
    said = build(debian, bashrc=". /opt/setvars.sh\nif then\n")
    assert "/opt/setvars.sh: No such file" in said and "/root/.bashrc: line 3: syntax error" in said


def test_the_recipe_chooses_files_and_names(debian):
    base = derive("setup", f"FROM {debian}\nCOPY setup.bash /opt/", {"setup.bash": "export A=$# B=1 SKIP_ME=1\n"})
    build(base, "bake: {files: [/opt/setup.bash], exclude: [SKIP_*]}", bashrc="export C=1\n")
    assert {name: variables().get(name) for name in ("A", "B", "C", "SKIP_ME")} == {
        "A": "0",
        "B": "1",
        "C": None,
        "SKIP_ME": None,
    }
    build(base, "bake: false", bashrc="export C=1\n")
    assert "C" not in variables()
    assert "has no /opt/nothing" in build(base, "bake: {files: [/opt/nothing]}", status=1)


@pytest.fixture(scope="module")
def wrapped(busybox, registry):
    dockerfile = f'FROM {busybox}\nCOPY setup.sh /\nENTRYPOINT ["/setup.sh"]\nCMD ["echo", "default"]'
    return publish(derive("wrapped", dockerfile, {"setup.sh": '#!/bin/sh\nexport A=1\nexec "$@"\n'}), registry)


def test_stripping_a_wrapper_warns_of_what_is_lost(wrapped):
    assert "warning: it set A, now lost" in build(wrapped, "entrypoint: strip")
    assert "A" not in variables()


def test_baking_a_wrapper_keeps_what_it_sets_in_both_formats(wrapped):
    build(wrapped, "entrypoint: bake")
    assert (variables()["A"], docker_config(IMAGE)["Entrypoint"] or None) == ("1", None)
    assert docker_run(IMAGE).stdout == "default\n"
    imgbuild("build", "--engine", "apptainer", user=True)
    assert apptainer("exec", "out/app-latest.sif", "sh", "-c", "echo $A").stdout == "1\n"


def test_a_kept_entrypoint_gets_its_arguments_untouched_in_both_formats(wrapped):
    build(wrapped, """entrypoint: keep\ncmd: [sh, -c, 'echo "$A $0"', $(id)]""")
    imgbuild("build", "--engine", "apptainer", user=True)
    assert docker_run(IMAGE).stdout == apptainer("run", "out/app-latest.sif").stdout == "1 $(id)\n"
    assert apptainer("run", "out/app-latest.sif", "echo", "`id` $A").stdout == "`id` $A\n"


def test_a_server_is_watched_and_not_left_running(busybox):
    line = json.dumps(["/bin/sh", "-c", "export A=1; sleep 1000"])
    said = build(derive("takeover", f"FROM {busybox}\nENTRYPOINT {line}"), "entrypoint: bake")
    assert variables()["A"] == "1" and "waited for `sleep 1000`" in said


PIECES = [
    "$",
    "${",
    "}",
    "{{ a }}",
    "$(id)",
    "`",
    "\\",
    '"',
    "'",
    " ",
    "\t",
    "#",
    "%",
    "=",
    "<<EOF",
    "HOME",
    "\\n",
    "*",
]
LETTERS = st.characters(exclude_categories=["Cc", "Cs"])
VALUE = st.lists(st.sampled_from(PIECES) | st.text(LETTERS, min_size=1, max_size=3), max_size=8).map("".join)


# Each example is three builds, so it carries many values, and a failing one is not shrunk.
@settings(max_examples=4, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(values=st.lists(VALUE, min_size=80, max_size=80, unique=True))
def test_any_value_reaches_a_shell_byte_for_byte(remote_busybox, values):
    directory = new_directory("values")
    expected = {f"V{number}": value for number, value in enumerate([*values, "~/it's", '"a\\'])}
    steps = [
        {"env": {name: value.replace("${{", "$${{") for name, value in expected.items()}},
        {"run": "env -0 >/seen"},
    ]
    write(
        directory / "imgbuild.yaml", yaml.safe_dump({"name": "values", "base": remote_busybox, "steps": steps}).encode()
    )
    imgbuild("generate", cwd=directory)
    context, show = directory / "images/latest", ["sh", "-c", "cat /seen; printf -- ---; env -0"]

    image = docker_build(context, "localhost/values:1")
    run("buildah", "build", "--pull=never", "--network=host", "--build-arg", f"BASE={BUSYBOX}", "-t", image, context)
    run(
        "apptainer",
        "build",
        "--fakeroot",
        "--no-https",
        directory / "def.sif",
        "Singularity.def",
        cwd=context,
        user=True,
    )
    imgbuild("convert", f"containers-storage:{image}", "--sqsh", directory / "a.sqsh", "--sif", directory / "a.sif")
    outputs = [docker_run(image, *show), *(apptainer("exec", directory / name, *show) for name in ("def.sif", "a.sif"))]
    if shutil.which("enroot"):
        with enroot_container(directory / "a.sqsh") as start:
            outputs.append(start(*show))
    for output in outputs:
        for found in map(parse_env, output.stdout.split("\0---")):
            assert {name: found.get(name) for name in expected} == expected, output.args
