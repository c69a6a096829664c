"""Every call that the supervisor answers gives what the real kernel gives to real users."""

import json
import re
from pathlib import Path

import pytest

from imgbuild.runtimes import sandbox
from imgbuild.sandbox import fakeroot, seccomp
from imgbuild.sandbox.identity import Identity
from imgbuild.sandbox.namespace import Request
from testbed.login_node import build
from testbed.machine import CHECKOUT, LOGIN_USER, imgbuild_command, run, write
from testbed.runtimes import mounted

pytestmark = pytest.mark.usefixtures("work", "machine")
SCRIPT = CHECKOUT / "tests/testbed/system_calls.py"
PYTHON = "/usr/bin/python3"
RARE = (856, 870)  # Root creates a file through a dangling link; two groups each grant half of what unlink needs.


def supervised(argv, work):
    system = [name for name in ("/usr", "/lib", "/lib64", "/etc/alternatives") if Path(name).exists()]
    for name in (*system, "/dev", "/proc", "/sys", "/tests", "/top"):
        Path(f"{work}/root{name}").mkdir(parents=True)
    mounts = [*((name, name, False) for name in system), (str(SCRIPT.parent), "/tests", False)]
    request = Request(str(work / "root"), [PYTHON, f"/tests/{SCRIPT.name}", "/top", *argv], mounts=mounts)
    return sandbox.most_capable("namespace").run(request).checked("the script failed").text


def agree(real, ours):
    """A call that has two faults may report either."""
    has_other_fault = re.search("-> E(INVAL|NOTEMPTY|ISDIR|LOOP)$", f"{real}\n{ours}", re.MULTILINE)
    return real == ours or (
        real.startswith(("open", "rename", "truncate")) and has_other_fault and "-> E" in real and "-> E" in ours
    )


@pytest.mark.parametrize(
    "seeds", [[*range(40), *RARE], pytest.param(range(40, 1000), marks=pytest.mark.heavy)], ids=len
)
def test_random_calls_by_several_users(seeds, work):
    argv = [json.dumps(seccomp.NUMBERS), *map(str, seeds)]
    right = run(PYTHON, SCRIPT, work / "real", *argv).stdout.strip()
    wrong = []
    for real, ours in zip(right.split("seed "), supervised(argv, work).split("seed "), strict=True):
        lines = list(zip(real.splitlines(), ours.splitlines(), strict=False))
        if first := next((number for number, pair in enumerate(lines) if not agree(*pair)), None):
            user = [line for line, _ in lines[:first] if line.startswith("as ")][-1:]
            wrong.append(
                f"seed {lines[0][0]} {user} after {lines[first - 1][0]}: {lines[first][1]}, not {lines[first][0]}"
            )
    assert not wrong, "\n".join(wrong)
    # Python's own start makes the last one.
    answered = set(fakeroot.Supervisor(Identity()).handlers) & set(seccomp.NUMBERS) - {"rt_sigaction"}
    assert answered <= set(re.findall(r"(?m)^\w+", right))
    assert all(f"-> {name}\n" in right for name in ("EACCES", "EPERM"))


def test_a_user_is_held_to_modes_and_access_lists_in_later_steps_and_checks(remote_debian):
    text = """
        name: held
        base: BASE
        steps:
          - packages: [acl]
          - run: |
              useradd --groups adm ada && mkdir /data /logs && echo a >/data/kept && chmod 700 /logs
              setfacl -m g:adm:rx -m d:g:adm:r /logs && (umask 077 && echo b >/logs/new)
          - user: ada
          - run: |
              for act in 'cat /etc/shadow' 'ls /root' 'rm -f /data/kept' 'mv /data/kept /tmp' 'cat /logs/new'; do
                $act >/dev/null 2>&1 || echo "$act"
              done >/tmp/refused
              getfacl --omit-header /logs/new >/tmp/listed
        checks: ["! cat /etc/shadow"]
    """
    write("imgbuild.yaml", text.replace("BASE", remote_debian))
    build("--format=sqsh")
    with mounted("out/held-latest.sqsh") as root:
        assert (root / "tmp/refused").read_text() == "cat /etc/shadow\nls /root\nrm -f /data/kept\nmv /data/kept /tmp\n"
        assert "group:adm:r--\n" in (root / "tmp/listed").read_text()


def test_a_step_changes_its_user_under_a_low_limit_on_locks(remote_busybox):
    write(
        "imgbuild.yaml", f"name: locks\nbase: {remote_busybox}\nsteps: [run: '[ $(su nobody -c \"id -u\") = 65534 ]']"
    )
    run("prlimit", "--locks=1024", *imgbuild_command(LOGIN_USER), "build", "--engine=builtin", user=LOGIN_USER)
