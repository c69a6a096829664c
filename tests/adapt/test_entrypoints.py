"""What an entrypoint sets is baked, whatever its shape."""

import json

import pytest

from imgbuild.adapt.image import AdaptOptions, adapt_image
from imgbuild.convert.merged import open_files
from imgbuild.progress import SILENT, Progress
from imgbuild.registry.credentials import Access
from imgbuild.sources import open_source
from testbed.machine import imgbuild, imgbuild_json, write
from testbed.runtimes import docker_config, docker_run

pytestmark = pytest.mark.usefixtures("work", "machine")
SET = "export SPARK_HOME=/opt/spark\n"
BASH, SH = f"#!/bin/bash\nset -eu\n{SET}", f"#!/bin/sh\nset -eu\n{SET}"
FILES = {
    "setup.sh": SET,
    "next.sh": f'{SH}exec wc -l "$@"\n',
    "bin/gosu": '#!/bin/sh\necho "not permitted" >&2; exit 1\n',
}
ARRAY = 'if [ $# -gt 0 ]; then words=("$@"); else words=(bash); fi\nexec "${words[@]}"'
FOR_ROOT = 'if [ "$(id -u)" = 0 ]; then export WHO=root; exec setpriv --reuid 1000 --regid 100 --init-groups "$@"; fi\n'
# Each with whether it runs the command that it is given.
SHAPES = {
    "an array": (BASH + ARRAY, True),
    "gosu": (BASH + 'exec gosu app "$@"', True),
    "itself again, as another user": (
        f'#!/bin/sh\n[ "$(id -u)" != 0 ] || exec gosu app "$0" "$@"\n{SET}exec "$@"',
        True,
    ),
    "no exec": (SH + '"$@"', True),
    "an unknown launcher": (SH + 'exec timeout 99 "$@"', True),
    "not when sourced": (
        f'#!/usr/bin/env bash\nmain() {{ {SET}exec "$@"; }}\n(return 0 2>/dev/null) || main "$@"',
        True,
    ),
    "descriptors": (SH + 'exec 3>&1\necho starting >&3\nexec "$@"', True),
    "a line for a shell": (["env", "SPARK_HOME=/opt/spark", "bash", "-c"], True),
    "a line that execs a shell": (["bash", "-c", "source /setup.sh && exec bash"], False),
    "a line that ends in a shell": (["/bin/sh", "-c", ". /setup.sh; sh"], False),
    "a shell with its own rc file": (["bash", "--rcfile", "/setup.sh"], True),
    "a tool": (BASH + 'exec wc -l "$@"', False),
    "a tool behind two scripts": ('#!/bin/sh\nexec /next.sh "$@"', False),
    "a server": (SH + "exec sleep 1000", False),
    "a server in shell form": (["/bin/sh", "-c", "/next.sh"], False),
}


class Warnings(Progress):
    def __init__(self):
        self.said = []

    def warn(self, text):
        self.said.append(text)


def adapted(handmade, shape, **config):
    files, entrypoint = ({"start": f"{shape}\n"}, ["/start"]) if isinstance(shape, str) else ({}, shape)
    source = handmade(FILES | files, {"Entrypoint": entrypoint, "Cmd": ["env"], **config})
    with open_source(str(source), None, SILENT, Access()) as original, open_files(original, SILENT) as files:
        image, _ = adapt_image(original, files, AdaptOptions(), warnings := Warnings())
    return image.config.runtime, warnings.said


@pytest.mark.parametrize("name", SHAPES)
def test_what_it_sets_is_baked(handmade, name):
    shape, is_wrapper = SHAPES[name]
    runtime, warnings = adapted(handmade, shape)
    assert (runtime.env.get("SPARK_HOME"), runtime.entrypoint, warnings) == ("/opt/spark", (), [])
    assert (runtime.cmd == ("env",)) == is_wrapper


def test_it_runs_as_the_images_user(handmade):
    runtime, warnings = adapted(handmade, f'{BASH}{FOR_ROOT}exec "$@"', User="1000")
    assert (runtime.env["SPARK_HOME"], runtime.env.get("WHO"), runtime.user) == ("/opt/spark", None, "1000")
    assert warnings == ["the entrypoint may also set WHO, but did not while it was watched"]


@pytest.mark.parametrize(
    ("rest", "words"),
    [("sleep 1000", "stopped while it waited for `sleep 1000`"), ("exit 3", "ended with status 3")],
)
def test_what_cannot_be_watched_is_named(handmade, rest, words):
    runtime, warnings = adapted(handmade, f"{SH}{rest}\nexport LATER=1", Env=["IMGBUILD_CAPTURE_SECONDS=4"])
    assert runtime.env["SPARK_HOME"] == "/opt/spark" and "LATER" not in runtime.env
    assert words in warnings[0] and "may also set LATER" in warnings[1]


def test_a_tool_stays_available_after_adapt_and_after_a_build(handmade, dockerd):
    files = {"app/main.sh": 'echo "main $SPARK_HOME $*"', "app/start": f'{SH}exec sh main.sh "$@"\n'}
    source = handmade(files, {"Entrypoint": ["./start"], "Cmd": ["--help"], "WorkingDir": "/app"})
    findings = imgbuild_json("doctor", source)["findings"]
    assert "is a tool" in json.dumps(findings) and "without SPARK_HOME" in json.dumps(findings)
    said = imgbuild("adapt", source, "--tag", "localhost/tool:adapted", "--engine", "docker").stdout
    assert "kept it as the command /opt/imgbuild/bin/entrypoint" in said
    imgbuild("convert", source, "--tag", "localhost/tool:1", "--engine", "docker")
    write("imgbuild.yaml", "name: tool\nbase: localhost/tool:1\nentrypoint: bake")
    imgbuild("build", "--engine", "docker")
    for image in ("localhost/tool:adapted", "localhost/tool:latest"):
        assert "SPARK_HOME=/opt/spark" in docker_config(image)["Env"]
        script = "cd /tmp; entrypoint; entrypoint a"
        shown = docker_run(image, "sh", "-c", script, options=["--user", "1457"]).stdout
        assert shown == "main /opt/spark --help\nmain /opt/spark a\n"
    write("imgbuild.yaml", "name: tool\nbase: localhost/tool:1\nentrypoint: strip")
    assert "it set SPARK_HOME, now lost" in imgbuild("build", "--engine", "docker").stderr
