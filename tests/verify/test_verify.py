"""`imgbuild verify` and `imgbuild attach`."""

import json
import os
import pty
import shutil
import termios

import pytest

from testbed.bases import derive, publish
from testbed.machine import imgbuild, imgbuild_command, imgbuild_json, run, spawn, write
from testbed.runtimes import docker_container, enroot_container, holding, needs_enroot, parse_env
from testbed.slurm import PLUGIN
from testbed.traps import SIMULATOR, trapped

pytestmark = pytest.mark.usefixtures("work")


def routes_of(verdict):
    return {route["route"]: route for route in verdict["routes"] if route["status"] != "not run"}


def names(route, kind):
    return {finding["name"] for finding in route["findings"] if finding["kind"] == kind}


def verify(cluster, *argv, **options):
    done = run(*cluster(), *imgbuild_command(), "verify", *argv, "--json", **options)
    return json.loads(done.stdout)[0]


def test_a_baked_image_agrees_on_every_route_of_this_machine(baked_debian, cluster):
    verdict = verify(cluster, cwd=baked_debian["directory"])
    absent = [route["route"] for route in verdict["routes"] if route["status"] != "passed"]
    assert [
        name
        for name in absent
        if not ("pyxis" in name and not PLUGIN) and not ("enroot" in name and not shutil.which("enroot"))
    ] == []
    assert verdict["ok"] and (verdict["compared"]["commands"], verdict["compared"]["checks"]) == (5, 1)


@pytest.mark.heavy
def test_the_same_image_unbaked_differs(debian, cluster):
    image = trapped(
        "unbaked", debian, 'ENV PATH=/opt/env/bin:$PATH\nENTRYPOINT ["/bin/sh", "-c", "/sim/runheadless.sh"]'
    )
    routes = routes_of(verify(cluster, f"docker-daemon:{image}", "--timeout", "4", status=1))
    assert {route["status"] for route in routes.values()} == {"failed"}
    assert "entrypoint" in routes["docker run, root"]["findings"][0]["message"]
    assert {"LAB_PATH", "PATH", "DATA"} <= names(routes["apptainer exec"], "environment")
    assert names(routes["apptainer exec"], "commands") == {"jupyter", "pip", "python3", "trainer"}
    assert not run("pgrep", "-xf", SIMULATOR, status=None).stdout


def test_a_route_that_is_absent_is_not_run_and_a_failing_check_is_found(baked_debian):
    write("imgbuild.yaml", "name: app\nbase: unused\nchecks: [{run: echo no, expect: 'yes'}]")
    table = imgbuild("verify", baked_debian["sif"], "--variant", "latest", user=True, status=1).stdout
    rows = {line.split("  ")[0]: line for line in table.splitlines()}
    assert "not run: the source has no layers" in rows["docker run, root"]
    assert rows["attach to apptainer"].split()[3:9] == ["ok", "ok", "ok", "ok", "ok", "FAIL"]
    assert 'imgbuild.yaml:3:10: `echo no` did not print "yes"' in table and "0 agree, 5 differ, 13 not run" in table


@pytest.mark.heavy
def test_bench_exposes_an_entrypoint_that_burns_cpu(busybox, registry):
    burner = '#!/bin/sh\nwhile :; do :; done &\nexec "$@"\n'
    dockerfile = f'FROM {busybox}\nCOPY burner.sh /\nENTRYPOINT ["/burner.sh"]'
    remote = publish(derive("burner", dockerfile, {"burner.sh": burner}), registry)
    [verdict] = imgbuild_json("verify", f"docker://{remote}", "--bench", "sleep 0.2", "--repeats", "2", status=1)
    routes = routes_of(verdict)
    for name in ("docker run, root", "docker exec", "apptainer run"):
        assert routes[name]["timing"]["other_cores"] > 0
        assert routes[name]["timing"]["busiest"] == "/bin/sh /burner.sh"
        assert names(routes[name], "processes") == {"/bin/sh /burner.sh"}
    assert (routes["apptainer exec"]["timing"]["other_cores"], len(routes["apptainer exec"]["timing"]["runs"])) == (
        0,
        2,
    )
    assert not run("pgrep", "-f", "^/bin/sh /burner.sh", status=None).stdout


def test_a_variant_that_is_not_built_is_named(dockerd):
    write("imgbuild.yaml", "name: never-built\nbase: unused")
    assert "latest is not built yet" in imgbuild("verify", status=1).stderr


def test_verify_points_to_doctor_which_takes_the_variant_too(busybox):
    entrypoint = """[sh, -c, 'export FROM_ENTRY=1; exec "$@"', sh]"""
    write("imgbuild.yaml", f"name: habits\nbase: {busybox}\nentrypoint: {entrypoint}")
    imgbuild("build", "--engine", "docker")
    assert "imgbuild doctor docker-daemon:localhost/habits:latest\n" in imgbuild("verify", status=1).stdout
    assert "FROM_ENTRY" in imgbuild("doctor", "--variant", "latest").stdout
    assert "with --variant" in imgbuild("doctor", status=2).stderr


def test_attach_takes_the_user_directory_and_variables_of_the_process(baked_debian):
    with docker_container(baked_debian["image"], "--user", "1457:99", "--workdir", "/var", "--env", "JOB=7") as (
        name,
        pid,
    ):
        assert imgbuild(
            "attach", pid, "--", "sh", "-c", "id -u; id -g; pwd; cat /proc/1/comm; exit 3", status=3
        ).stdout.split() == ["1457", "99", "/var", "sleep"]
        found = parse_env(imgbuild("attach", pid, "--", "env", "-0", env={"HOST_ONLY": "1"}).stdout)
        assert found == parse_env(run("docker", "exec", name, "env", "-0").stdout) and found["JOB"] == "7"
        assert "cannot run nothing" in imgbuild("attach", pid, "--", "nothing", status=127).stderr
        assert "may not look" in imgbuild("attach", pid, user=True, status=1).stderr


@needs_enroot
@pytest.mark.parametrize("user", [False, True])
def test_root_and_the_owner_can_attach_under_enroot(baked_debian, user):
    with enroot_container(baked_debian["sqsh"]) as start, holding("enroot", "start", start.name, user=True) as pid:
        seen = imgbuild("attach", pid, "--", "sh", "-c", "id -un; pwd; echo $LAB_PATH", user=user).stdout
    assert seen.split() == ["imgbuild-test", "/var", "/workspace/lab"]


def test_attach_gives_a_terminal_of_the_containers_own(baked_debian):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (31, 97))
    with docker_container(baked_debian["image"]) as (_, pid):
        with spawn(*imgbuild_command(), "attach", pid, stdin=theirs, stdout=theirs, stderr=theirs) as process:
            os.close(theirs)
            os.write(ours, b"tty; stty size; exit 5\n")
            screen = b""
            with pytest.raises(OSError):
                while True:
                    screen += os.read(ours, 4096)
        assert "/dev/pts/" in imgbuild("attach", "--tty", pid, typed="tty\n").stdout
    assert process.returncode == 5 and b"/dev/pts/0\r\n31 97" in screen


@pytest.mark.parametrize(("pid", "words"), [(2**22 + 1, "there is no process"), (None, "not in a container")])
def test_attach_refuses_a_process_outside_any_container(pid, words):
    with spawn("sleep", "30") as process:
        assert words in imgbuild("attach", pid or process.pid, status=2).stderr
        process.kill()
