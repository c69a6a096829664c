"""One environment on every way into a baked image, for root and for another user."""

import contextlib
import shlex

import pytest

from testbed.bases import publish
from testbed.machine import imgbuild, new_directory, run
from testbed.runtimes import (
    apptainer,
    docker_container,
    docker_run,
    enroot_container,
    holding,
    needs_enroot,
    parse_env,
)
from testbed.slurm import PLUGIN
from testbed.traps import AWKWARD, RED_HAT, bake, trapped

SYSTEM = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
EXPECTED = {
    **AWKWARD,
    "LAB_PATH": "/workspace/lab",
    "PATH": f"/opt/imgbuild/bin:/opt/app/bin:/opt/site/bin:{SYSTEM}",
    "LD_LIBRARY_PATH": "/opt/app/lib",
    "FLAGS": " -g",
    "LOADED": "gcc/13",
    "TOKENIZERS_PARALLELISM": "false",
    "TWO_LINES": "one\nit's two",
}
NO_SCRIPT_RUNS = ("docker run", "docker exec")
ROUTES = [
    *NO_SCRIPT_RUNS,
    *("login shell", "apptainer exec", "apptainer run", "apptainer shell", "attach", "nsenter"),
    *(pytest.param(name, marks=needs_enroot) for name in ("enroot", "pyxis")),
]
both_users = pytest.mark.parametrize("user", [False, True], ids=["root", "user"])


@pytest.fixture
def enter(cluster):
    """Gives `start(*command)` for a route. `override` is the user's own NAME=VALUE."""
    with contextlib.ExitStack() as stack:

        def way(built, route, user, override=None):
            given = ["--env", override] if override else []
            docker = [*given, *(["--user", "1457", "--env", "HOME=/home/other"] if user else [])]
            if route in ("docker run", "login shell"):
                login = ["sh", "-lc", 'exec "$@"', "sh"] if route == "login shell" else []
                return lambda *command: docker_run(built["image"], *login, *command, options=docker)
            if route == "docker exec":
                name, _ = stack.enter_context(docker_container(built["image"]))
                return lambda *command: run("docker", "exec", *docker, name, *command)
            if route.startswith("apptainer"):
                given.append("--no-home")  # The start-up files of a mounted home are not the image's.
            if route == "apptainer shell":
                return lambda *c: apptainer("shell", built["sif"], options=given, user=user, typed=shlex.join(c))
            if route.startswith("apptainer"):
                return lambda *command: apptainer(route[10:], built["sif"], *command, options=given, user=user)
            if route == "enroot":
                start = stack.enter_context(enroot_container(built["sqsh"], user))
                return lambda *command: start(*command, options=given, env={"HOST_ONLY": "leak"})
            if route == "pyxis":
                if PLUGIN is None:
                    pytest.skip("pyxis is not installed")
                named = [f"--container-env={override.split('=')[0]}"] if override else []
                srun = [*cluster(user), *given[1:], "srun", "-n1", f"--container-image={built['sqsh']}", *named]
                return lambda *command: run(*srun, *command)
            if route == "attach":
                mount = "--unsquash" if user else "--userns"
                pid = stack.enter_context(
                    holding("apptainer", "-s", "exec", "-e", mount, *given, built["sif"], user=user)
                )
                return lambda *command: imgbuild("attach", pid, "--", *command, user=user)
            _, pid = stack.enter_context(docker_container(built["image"]))
            bare = ["env", "-i", "PATH=/usr/bin:/bin", f"HOME=/{'home/other' if user else 'root'}", *given[1:]]
            nsenter = ["nsenter", "--target", pid, "--mount", "--pid", *(["--setuid", "1457"] if user else [])]
            return lambda *command: run(*bare, *nsenter, "/bin/sh", "-lc", 'exec "$@"', "sh", *command)

        yield way


def environment(start, *shells):
    found = parse_env(start(*shells, "env", "-0").stdout.replace("welcome\n", ""))
    found["LD_LIBRARY_PATH"] = found.get("LD_LIBRARY_PATH", "").removesuffix(":/.singularity.d/libs")
    return found


def assert_as_baked(found):
    assert {name: found.get(name) for name in EXPECTED} == EXPECTED


@both_users
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_has_the_same_environment_and_commands(baked_debian, enter, route, user):
    start = enter(baked_debian, route, user)
    found = environment(start)
    assert_as_baked(found)
    assert found.get("DATA") == (None if route in NO_SCRIPT_RUNS else f"{found['HOME']}/data")
    assert "WANDB_API_KEY" not in found and "NODE" not in found
    assert start("pip", "install", "a b").stdout == "[python][sim][-m][pip][install][a b]"
    script = "trainer x; jupyter; /usr/bin/python3; cd $CUDA_CACHE_PATH && touch f && chmod 400 f && rm f && ls f"
    assert start("sh", "-c", f"{script} || :").stdout == "[trainer][--fast][x][python][sim][-m][jupyter][python]"


@both_users
@pytest.mark.parametrize("route", ROUTES)
def test_the_users_override_wins_also_in_login_shells(baked_debian, enter, route, user):
    script = 'echo "$LAB_PATH"; bash -lc "echo \\$LAB_PATH"; bash -lic "echo \\$LAB_PATH"'
    if route == "nsenter":  # There, a search path that comes in is the host's.
        script = script.replace("LAB_PATH", "LOADED")
    start = enter(baked_debian, route, user, f"{'LOADED' if route == 'nsenter' else 'LAB_PATH'}=/x")
    assert start("sh", "-c", script).stdout.replace("welcome\n", "").split() == ["/x"] * 3


@pytest.fixture(scope="module", params=["debian", "red hat", "busybox"])
def family(request, debian, busybox, baked_debian):
    if request.param == "red hat":
        more = "RUN rm /etc/bash.bashrc /root/.profile\n"
        return bake("red-hat", trapped("red-hat", debian, more, RED_HAT)), "bash"
    return (bake("ash", trapped("ash", busybox)), "sh") if request.param == "busybox" else (baked_debian, "bash")


@both_users
@pytest.mark.parametrize("route", ["docker run", "apptainer exec", pytest.param("enroot", marks=needs_enroot)])
def test_nested_shells_change_nothing_on_any_family_of_base(family, enter, route, user):
    built, shell = family
    start = enter(built, route, user)
    assert_as_baked(environment(start))
    assert_as_baked(environment(start, shell, "-lc", f'{shell} -lic \'{shell} -ic "$*"\' - "$@"', "-"))
    assert start(shell, "-lic", "trainer").stdout.endswith("[trainer][--fast]")


@pytest.fixture(scope="module")
def remote(baked_debian, registry):
    return publish(baked_debian["image"], registry)


def test_apptainers_own_conversion_keeps_it(remote, enter):
    sif = new_directory("stock") / "stock.sif"
    run("apptainer", "build", "--no-https", sif, f"docker://{remote}", user=True)
    assert_as_baked(environment(enter({"sif": sif}, "apptainer exec", True)))
    assert environment(enter({"sif": sif}, "apptainer exec", True, "TICK=mine"))["TICK"] == "mine"


@needs_enroot
def test_enroots_own_conversion_keeps_it(remote, enter):
    sqsh = new_directory("stock") / "stock.sqsh"
    run("enroot", "import", "-o", sqsh, "docker://" + remote.replace("/", "#", 1), env={"ENROOT_ALLOW_HTTP": "y"})
    assert_as_baked(environment(enter({"sqsh": sqsh}, "enroot", True)))
    assert environment(enter({"sqsh": sqsh}, "enroot", True, "BRACES=mine"))["BRACES"] == "mine"


def test_a_definition_built_on_our_sif_has_the_last_word(baked_debian, work):
    lines = ["Bootstrap: localimage", f"From: {baked_debian['sif']}", "%environment", "export PATH=/new:$PATH TICK=new"]
    (work / "derived.def").write_text("\n".join(lines) + "\n")
    run("apptainer", "build", "derived.sif", "derived.def", user=True)
    found = parse_env(apptainer("exec", "derived.sif", "env", "-0").stdout)
    assert (found["PATH"], found["TICK"]) == (f"/new:{EXPECTED['PATH']}", "new")
