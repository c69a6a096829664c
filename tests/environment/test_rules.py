"""Baking runs start-up files and doctor only reads them. The same inputs must get the same verdict from both."""

import re

import pytest

from imgbuild.environment import SCRIPTS, rules
from testbed.bases import derive
from testbed.layouts import entry, layout
from testbed.machine import imgbuild, imgbuild_json, run, write
from testbed.runtimes import docker_config, docker_run

pytestmark = pytest.mark.usefixtures("work")
IGNORED = ["PS1", "HISTSIZE", "LS_COLORS", "SSH_AUTH_SOCK", "HOME", "IMGBUILD_ENV"]
SECRET = {"WANDB_API_KEY": "a", "hf_token": "a", "DB_PASS": "a", "MY_SECRET_2": "a", "INDEX": "https://ada:word@host/"}
ORDINARY = {"TOKENIZERS_PARALLELISM": "false", "KEYBOARD": "us", "TOKEN_FILE": "/t", "PS5": "a", "SITE": "http://h:80/"}
ORDINARY |= {"__GLX_VENDOR_LIBRARY_NAME": "nvidia", "_JAVA_OPTIONS": "-Xmx1g", "HISTOGRAM_BINS": "9"}
PROGRAMS = {"/bin/ls": True, "/usr/bin/egrep": True, "/opt/app/bin/ls": False, "/bin/tar": False}


def baking_says(function, *arguments):
    script = f'_path=$PATH && . "$0/rules.sh" && . "$0/judge.sh" && {function} "$@"'
    done = run("sh", "-c", script, SCRIPTS, *arguments, status=None)
    assert done.returncode in (0, 1) and not done.stderr
    return done.returncode == 0


@pytest.mark.parametrize(("name", "value"), {**dict.fromkeys(IGNORED, "a"), **SECRET, **ORDINARY}.items())
def test_both_ignore_the_same_variables_and_secrets(name, value):
    assert baking_says("belongs_to_the_shell", name) == rules.belongs_to_the_shell(name) == (name in IGNORED)
    assert baking_says("is_secret", name, value) == rules.is_secret(name, value) == (name in SECRET)


@pytest.mark.parametrize(("program", "cosmetic"), PROGRAMS.items())
def test_both_take_the_same_aliases_for_cosmetic(program, cosmetic):
    assert baking_says("is_cosmetic", program) == rules.is_cosmetic(program) == cosmetic


@pytest.mark.parametrize(
    ("script", "wrapper"),
    [
        ('exec "$@"', True),
        ('if [ "$#" -eq 0 ]; then exec bash; else exec gosu app "${@}"; fi', True),
        ('exec /usr/bin/tini -g -- env A=1 "$@"', True),
        ('exec conda run -n lab "$@"', True),
        ('# exec "$@"\nexec /opt/server "$@"', False),
        ("exec /opt/server", False),
    ],
)
def test_both_take_the_same_entrypoints_for_wrappers(script, wrapper):
    start = write("start.sh", f"#!/bin/sh\n{script}\n", 0o755).absolute()
    layout("image", [["bin/sh", entry("start.sh", start.read_bytes(), mode=0o755)]], {"Entrypoint": ["/start.sh"]})
    doctor_agrees = not re.search("is a tool|never runs", imgbuild("doctor", "image", status=None).stdout)
    assert baking_says("is_wrapper", start) == doctor_agrees == wrapper


def test_doctor_announces_exactly_what_baking_then_keeps(debian):
    variables = {**dict.fromkeys(IGNORED[:4], "a"), **SECRET, **ORDINARY}
    profile = "".join(f"export {name}={value}\n" for name, value in variables.items())
    profile += "alias ls='ls -F' pack='tar -c'\n"
    base = derive("ruled", f"FROM {debian}\nCOPY profile /root/.bashrc", {"profile": profile})
    findings = {found["id"]: found for found in imgbuild_json("doctor", f"docker-daemon:{base}")["findings"]}
    lines = [profile.splitlines()[int(place.split(":")[1]) - 1] for place in findings["bashrc-env"]["evidence"]]
    announced = {re.match(r"export (\w+)", line)[1] for line in lines}

    write("imgbuild.yaml", f"name: ruled\nbase: {base}")
    [built] = imgbuild_json("build", "--engine", "docker")
    baked = {item.partition("=")[0] for item in docker_config(built["image"])["Env"]}
    assert announced == baked & set(variables) == set(ORDINARY)
    commands = docker_run(built["image"], "ls", "/opt/imgbuild/bin")
    assert commands.stdout == "pack\n" and findings["bashrc-alias"]["message"].endswith(": pack.")
