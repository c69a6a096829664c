"""The built-in engine on the kinds of login node that there are, for a user without subordinate ids."""

import contextlib
import os
from pathlib import Path

import pytest

from testbed.login_node import build, like_nfs, without_extended_attributes
from testbed.machine import LOGIN_USER, ROOT, imgbuild, imgbuild_command, new_directory, run, spawn, write
from testbed.runtimes import mounted, needs_enroot

pytestmark = pytest.mark.usefixtures("work")
NOSY = """
name: nosy
base: BASE
steps:
  - FIRST
  - run: |
      mkdir -p /seen /data/gone && cd /seen && echo a >/data/kept
      env >variables; cat /proc/[0-9]*/cmdline >processes || :; id -u >uid
      wc -c </run/secrets/key >secret; ls -a HOME_DIRECTORY >home || :
      echo ada:x:1457:1457::/:/bin/sh >>/etc/passwd && chown -R ada /data
  - run: rmdir /data/gone && echo b >>/data/kept && echo export A=baked >/root/.profile
  - copy: {from: edited, to: /data/}
checks: [{run: echo $A $(cat /data/kept /data/edited), expect: baked a b}]
"""
SANDBOXES = {"enroot": "through enroot", "apptainer": "through apptainer"}


def read(path):
    with mounted("out/app-latest.sqsh") as root:
        return (root / path).read_text()


def recipe(base, script):
    write("imgbuild.yaml", f"name: app\nbase: {base}\nbake: false\nsteps:\n  - run: |\n      {script}\n")


@pytest.mark.parametrize(
    "kind", ["usual", "cache on NFS", "no attributes", "apptainer", pytest.param("enroot", marks=needs_enroot)]
)
def test_steps_work_and_see_nothing_of_the_user(remote_busybox, remote_debian, kind):
    # cron adds a group, and gives it files.
    base, first = (remote_debian, "packages: [cron]") if kind in SANDBOXES else (remote_busybox, "run: 'true'")
    text = NOSY.replace("BASE", base).replace("FIRST", first)
    write("imgbuild.yaml", text.replace("HOME_DIRECTORY", str(ROOT / "login")))
    env = {"PRIVATE_WORD": "private", "APPTAINER_BIND": ROOT / "login", "APPTAINERENV_PRIVATE_WORD": "private"}
    options = ["--format", "sqsh", "--keep-owners", "--secret", f"id=key,src={write('key', 'word')}"]
    options += ["--sandbox", kind] if kind in SANDBOXES else []
    with contextlib.ExitStack() as stack:
        env["IMGBUILD_CACHE"] = (stack.enter_context(like_nfs()) if "NFS" in kind else new_directory("cache")) / "own"
        if kind == "no attributes":
            env["IMGBUILD_SCRATCH"] = stack.enter_context(without_extended_attributes())
        stack.callback(stack.enter_context(spawn("sleep", "4321", user=LOGIN_USER)).kill)
        for text in ("first", "second"):
            write("edited", text)
            said = build(*options, env=env).stderr
    keeps_owners = kind in ("usual", "cache on NFS")
    assert SANDBOXES.get(kind, "") in said and said.count("cannot keep the owners") == (0 if keeps_owners else 1)
    assert said.count("  cached ") == 3 and "because edited has changed" in said
    with mounted("out/nosy-latest.sqsh") as root:
        seen = {path.name: path.read_text() for path in (root / "seen").iterdir()}
        assert {path.name: path.read_text() for path in (root / "data").iterdir()} == {"kept": "a\nb\n", "edited": text}
        assert (root / "data/kept").stat().st_uid == (1457 if keeps_owners else 0)
        assert not list(root.glob("run/secrets/*"))
    assert "PATH=" in seen["variables"] and "private" not in seen["variables"] and LOGIN_USER not in seen["variables"]
    assert "/seen" in seen["processes"] and "4321" not in seen["processes"]
    assert (seen["home"], seen["uid"], seen["secret"]) == ("", "0\n", "4\n")


def test_auto_passes_over_engines_that_cannot_build_here(remote_busybox):
    recipe(remote_busybox, "echo made >/made")
    assert "Engine: builtin" in imgbuild("build", "--format", "sqsh", user=LOGIN_USER).stderr
    assert read("made") == "made\n"


def test_without_user_namespaces_one_message_says_what_to_ask_for(remote_busybox):
    recipe(remote_busybox, "true")
    # A namespace may forbid any further one, as an administrator does for the whole machine.
    script = 'echo 0 >/proc/sys/user/max_user_namespaces && exec setpriv --bounding-set=-all --inh-caps=-all "$@"'
    forbidding = ["unshare", "--user", "--map-current-user", "--keep-caps", "sh", "-c", script, "sh"]
    done = run(*forbidding, *imgbuild_command(LOGIN_USER), "build", user=LOGIN_USER, status=1)
    assert done.stderr.startswith("error: no engine works") and done.stderr.count("Ask the administrator") == 1
    assert "user.max_user_namespaces" in done.stderr and "Traceback" not in done.stderr
    bare = run(
        *forbidding, "env", f"PATH={os.devnull}", *imgbuild_command(LOGIN_USER), "build", user=LOGIN_USER, status=1
    )
    assert all(f"{name}: it is not installed" in bare.stderr for name in ("docker", "podman", "buildah", "apptainer"))


@pytest.mark.parametrize("variable", ["IMGBUILD_THREADS", "SLURM_CPUS_PER_TASK"])
def test_a_build_keeps_to_its_allowance_of_cores(remote_busybox, variable):
    recipe(remote_busybox, f"nproc >/cores # {variable}")
    build("--format", "sqsh", env={variable: "1"})
    assert read("cores") == "1\n" and len(os.sched_getaffinity(0)) > 1


def test_a_bad_number_of_threads_is_named():
    assert 'IMGBUILD_THREADS is "many"' in imgbuild("list", env={"IMGBUILD_THREADS": "many"}, status=2).stderr


def test_children_that_end_at_any_moment_disturb_no_system_call(remote_busybox):
    """Their signals arrive while the shell waits for the supervisor's answer."""
    recipe(remote_busybox, "for i in $(seq 400); do true & test -e /bin/sh; echo $i >>/lines; done; wait")
    build("--format", "sqsh")
    assert read("lines").split() == [str(number) for number in range(1, 401)]


def test_with_no_network_a_step_has_only_loopback(remote_busybox):
    recipe(remote_busybox, "grep : /proc/net/dev | cut -d: -f1 >/interfaces")
    build("--format", "sqsh", "--network", "none")
    assert read("interfaces").split() == ["lo"] and Path("/proc/net/dev").read_text().count(":") > 1
