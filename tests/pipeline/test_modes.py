"""A build on a base whose software only its owner can read."""

import pytest

from testbed.bases import derive, publish
from testbed.machine import imgbuild, imgbuild_json, write
from testbed.runtimes import docker_run, mounted

pytestmark = pytest.mark.usefixtures("work")
CLOSED = r"""
RUN mkdir -p /opt/tool/bin /root/.local/bin /var/lib/results && chmod 700 /root \
 && printf '#!/bin/sh\necho tool\n' >/opt/tool/bin/tool && printf '#!/bin/sh\necho mine\n' >/root/.local/bin/mine \
 && echo 'machine example.org password hunter2' >/root/.netrc && chmod 644 /root/.netrc \
 && chmod -R 700 /opt/tool /root/.local
ENV PATH=/opt/tool/bin:/root/.local/bin:$PATH
VOLUME /var/lib/results
"""
WARNING = "cannot read or run"


@pytest.fixture(scope="module")
def closed(busybox, registry):
    publish(image := derive("closed", f"FROM {busybox}\n{CLOSED}"), registry)
    return image


def recipe(base, text=""):
    write("imgbuild.yaml", f"name: modes\nbase: {base}\n{text}")


def modes(*paths, file="out/modes-latest.sif"):
    with mounted(file) as root:
        return [f"{(root / path).stat().st_mode & 0o777:o}" for path in paths]


@pytest.mark.parametrize("engine", ["docker", pytest.param("buildah", marks=pytest.mark.heavy), "builtin"])
def test_another_user_runs_the_bases_programs_and_writes_but_reads_no_credential(closed, engine):
    recipe(closed, "checks: [{run: tool, expect: tool}]")
    options = ["build", "--engine", engine, "--format", "sif"]
    done = imgbuild(*options)
    assert "readable for every user, in /opt" in done.stderr and WARNING not in done.stderr
    assert modes("opt/tool/bin/tool", "root", "root/.netrc", "var/lib/results") == ["755", "755", "600", "777"]
    assert imgbuild_json(*options)[0]["digest"] == imgbuild_json(*options)[0]["digest"]
    if engine == "docker":
        script = "tool; mine; touch /var/lib/results/file; ! cat /root/.netrc"
        assert docker_run("localhost/modes", "sh", "-ec", script, options=["--user", "1457"]).stdout == "tool\nmine\n"


@pytest.mark.parametrize(
    "step",
    [
        "run: umask 077; mkdir /app; touch /app/solver; ln -s /app/solver /usr/local/bin/",
        "run: umask 077; mkdir -p /var/lib/own/bin; touch /var/lib/own/bin/s; ln -s /var/lib/own/bin/s /usr/local/bin/",
        "run: umask 077; mkdir -p /home/me/bin; touch /home/me/bin/s; echo 'export OWN=/home/me/bin' >>/root/.profile",
        "workdir: /app\n  - run: mkdir data; cd data; seq 10500 | xargs touch; chmod 700 77",
    ],
)
def test_what_a_step_closes_stays_so_and_is_named(busybox, step):
    recipe(busybox, f"steps:\n  - run: mkdir -p /usr/local/bin\n  - {step}")
    done = imgbuild("build", "--engine", "docker", "--format", "sif")
    [named] = [line.partition(f"{WARNING} /")[2] for line in done.stderr.splitlines() if WARNING in line]
    assert modes(named.split(",")[0].split()[0]) == ["700"]


def test_without_baking_the_bases_modes_stay_and_are_named(closed):
    recipe(closed, "bake: false")
    assert f"{WARNING} /opt/tool" in imgbuild("build", "--engine", "docker", "--format", "sif").stderr
    assert modes("opt/tool") == ["700"]


def test_apptainers_build_names_what_is_closed(remote_busybox):
    recipe(remote_busybox, "steps: [run: umask 077; mkdir /app; touch /app/solver, workdir: /app]")
    assert f"{WARNING} /app" in imgbuild("build", "--engine", "apptainer", user=True).stderr


def test_a_private_key_causes_no_warning(busybox):
    recipe(busybox, "steps: [run: mkdir -p /app; umask 077; mkdir /app/.ssh; touch /app/.ssh/id_rsa, workdir: /app]")
    assert WARNING not in imgbuild("build", "--engine", "docker").stderr
