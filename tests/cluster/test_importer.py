"""imgbuild-pyxis, called as pyxis calls it, and by pyxis itself."""

import random
import shutil
from pathlib import Path

import pytest

from testbed.layouts import entry, layout
from testbed.machine import LOGIN_USER, USER, new_directory, run, write
from testbed.services import docker_registry
from testbed.slurm import importer, needs_pyxis

pytestmark = pytest.mark.usefixtures("work")


@pytest.fixture
def call(work, machine):
    """Gives `call(argument..., step=N)`. The cache's parent is like /var/tmp."""
    program, parent = importer(), new_directory("node")
    parent.chmod(0o1777)

    def call(*argv, step=0, user=True, status=0, **env):
        env = {"IMGBUILD_CACHE": parent, "SLURM_JOB_ID": 7, "SLURM_STEP_ID": step} | env
        done = run(program, *argv, user=user, env=env, status=status)
        return done.stderr if status else Path(done.stdout.strip())

    call.parent = parent
    return call


def push(name, text, *options, base=(), inside=()):
    image = layout(new_directory("image") / "layout", [*base, [entry("text", text)]])
    run(*inside, "skopeo", "copy", "--dest-tls-verify=false", *options, f"oci:{image}", f"docker://{name}")


def text_in(sqsh):
    return run("unsquashfs", "-cat", sqsh, "text", text=False).stdout


def test_a_tag_is_resolved_each_time_and_a_step_keeps_its_file_until_it_releases_it(call, registry):
    uri = f"docker://{registry}#importer/moving:1"
    push(f"{registry}/importer/moving:1", b"first")
    first, again = call("get", uri), call("get", uri, step=1)
    assert first.is_absolute() and first.samefile(again)
    push(f"{registry}/importer/moving:1", b"second")
    assert (text_in(call("get", uri, step=2)), text_in(first)) == (b"second", b"first")
    for _ in range(2):
        call("release")
    assert not first.exists() and text_in(again) == b"first"


def test_the_jobs_python_settings_do_not_reach_it(call, registry, work):
    push(f"{registry}/importer/plain:1", b"text")
    write("old/typer.py", "raise SystemExit('the old package')")
    hostile = {"PYTHONPATH": work / "old", "PYTHONHOME": "/absent", "BASH_ENV": write("rc", "exit 9").absolute()}
    assert text_in(call("get", f"docker://{registry}#importer/plain:1", **hostile)) == b"text"


def test_it_stays_within_its_limit_without_removing_a_file_in_use(call, registry):
    contents = [random.Random(number).randbytes(1_000_000) for number in range(4)]
    files = []
    for number, content in enumerate(contents):
        push(f"{registry}/importer/large:{number}", content)
        files.append(
            call("get", f"docker://{registry}#importer/large:{number}", step=number, IMGBUILD_CACHE_LIMIT="2.5MB")
        )
    assert list(map(text_in, files)) == contents
    for number in range(4):
        call("release", step=number, IMGBUILD_CACHE_LIMIT="2.5MB")
    assert 1_000_000 < sum(path.stat().st_size for path in call.parent.rglob("*") if path.is_file()) < 2_500_000


@pytest.mark.parametrize("password", ["secret-word", "$TOKEN", "$(echo secret)-word"])
def test_it_reads_enroots_credentials_and_serves_nobody_without_them(call, private_registry, work, password):
    push(f"{private_registry}/private:1", b"private", "--dest-creds=ada:secret-word")
    lines = f"# comment\nmachine 127.0.0.1 login other password x\nmachine 127.0.0.1 login ada password {password}\n"
    write("enroot/.credentials", lines)
    uri = f"docker://ada@{private_registry}#private:1"
    file = call("get", uri, ENROOT_CONFIG_PATH=work / "enroot", TOKEN="secret-word")
    assert text_in(file) == b"private" and run("cat", file, user=LOGIN_USER, status=1)
    assert "credentials" in call("get", uri, user=LOGIN_USER, status=1)


def test_another_user_cannot_plant_an_image(call, registry):
    push(f"{registry}/importer/real:1", b"real")
    uri = f"docker://{registry}#importer/real:1"
    own = call("get", uri).parents[1]
    run("chown", "-R", LOGIN_USER, own)
    run("chmod", "-R", "a+rwX", own)
    for file in own.rglob("*.sqsh"):
        file.write_text("planted")
    file = call("get", uri)
    assert text_in(file) == b"real" and file.owner() == USER and not file.is_relative_to(own)
    call("release")
    assert not file.exists()
    call.parent.chmod(0o777)
    file = call("get", uri)
    assert text_in(file) == b"real" and file.is_relative_to(f"/var/tmp/{own.name}")
    shutil.rmtree(file.parents[1])


def test_failures_are_named(call, registry):
    assert "does not have" in call("get", f"docker://{registry}#importer/absent:1", status=1)
    assert "starts with none of" in call("get", "/etc/passwd", status=2)
    assert "takes a URI" in call("get", status=2)


@needs_pyxis
def test_srun_gets_its_image_from_it(centre, busybox_root):
    root, parent = run("tar", "-C", busybox_root, "-cf", "-", ".", text=False).stdout, new_directory("node")
    parent.chmod(0o1777)
    with docker_registry(inside=centre()) as registry:
        for text in (b"first", b"second"):
            push(f"{registry}/app:1", text, base=[root], inside=centre())
            srun = [*centre(True), f"IMGBUILD_CACHE={parent}", "srun", f"--container-image={registry}#app:1"]
            assert run(*srun, "cat", "/text").stdout == text.decode()
    assert len(list(parent.glob("*/converted/*"))) == 1 and not list(parent.glob("*/steps/*"))
