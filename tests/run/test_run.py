"""`imgbuild run`, under every runtime."""

import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from testbed.bases import derive
from testbed.machine import (
    ROOT,
    USER,
    imgbuild,
    imgbuild_command,
    imgbuild_json,
    new_directory,
    run,
    spawn,
    write,
)
from testbed.runtimes import needs_enroot
from testbed.services import wait_until

pytestmark = pytest.mark.usefixtures("work")
AWKWARD = """a b, it's "q" $(id) `id` ${HOME}\ntwo\\"""
# Each runtime, and whether an ordinary user starts it.
WAYS = [("docker", False), ("podman", False), ("apptainer", False), ("apptainer", True), ("namespace", True)]
WAYS += [pytest.param("enroot", user, marks=needs_enroot) for user in (False, True)]


@pytest.fixture(scope="module")
def archive(busybox):
    dockerfile = f"""
        FROM {busybox}
        RUN mkdir -p /kit/cache
        ENV A=image B=image
        LABEL imgbuild.writable=/kit/cache
        ENTRYPOINT ["sleep", "99"]
    """
    run("docker", "save", "--output", path := new_directory("run") / "image.tar", derive("to-run", dockerfile))
    path.chmod(0o644)
    return path


@pytest.mark.parametrize(("runtime", "user"), WAYS)
def test_a_command_gets_its_directory_mounts_variables_input_and_status(archive, runtime, user, monkeypatch, work):
    write("""it's "odd", a:b/f""", "bound")
    (here := work / "my project").mkdir()
    here.chmod(0o777)
    monkeypatch.chdir(here)
    options = ["--bind", """../it's "odd", a:b:/extra:ro""", "--env", f"C={AWKWARD}", "--env", "B"]
    script = 'printf "[%s]" "$PWD" "$1" "$A" "$B" "$C" "$LEAK" "$(cat /extra/f -)"; '
    script += "touch made ~/f /kit/cache/f && ! touch /extra/g && exit 5"
    argv = ["run", archive, "--runtime", runtime, *options, "--", "sh", "-c", script, "sh", AWKWARD]
    done = imgbuild(*argv, user=user, env={"A": "host", "B": "host", "LEAK": "host"}, typed=" typed", status=5)
    assert done.stdout == "".join(f"[{word}]" for word in (here, AWKWARD, "image", "host", AWKWARD, "", "bound typed"))
    assert Path("made").owner() == ("imgbuild-test" if user else "root")


@pytest.mark.parametrize(("runtime", "user"), WAYS)
def test_a_signal_ends_the_command(archive, runtime, user):
    # podman passes signals on only from a moment after the command has started.
    script = "sleep 1; " * (runtime == "podman") + "echo up; exec sleep 98"
    argv = [*imgbuild_command(user), "run", archive, "--runtime", runtime, "--", "sh", "-c", script]
    with spawn(*argv, user=user, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL) as process:
        assert process.stdout.readline() == b"up\n"
        process.terminate()
        assert process.wait(30) in (-signal.SIGTERM, 128 + signal.SIGTERM) and not process.stdout.read()


@pytest.mark.parametrize(("runtime", "user"), WAYS)
def test_the_scratch_directory_may_have_any_name(archive, runtime, user, work):
    (scratch := work / """a:b,"c'd""").mkdir()
    scratch.chmod(0o777)
    done = imgbuild(
        "run", archive, "--runtime", runtime, "--", "echo", "ran", user=user, env={"IMGBUILD_SCRATCH": scratch}
    )
    assert done.stdout == "ran\n"


def test_ctrl_c_reaches_the_command_once_and_its_files_are_kept(archive):
    script = "trap 'echo once >>/tmp_log/got' INT; echo up; sleep 97; sleep 1; exit 4"
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    argv = ["setsid", "--ctty", *imgbuild_command(), "run", archive, "--runtime=namespace", "--", "sh", "-c", script]
    with spawn(*argv, **streams) as process:
        shown = b""
        while b"up\r\n" not in shown:
            shown += os.read(ours, 1000)
        wait_until(lambda: not run("pgrep", "-fx", "sleep 97", status=None).returncode, "the command")
        os.write(ours, b"\x03")
        assert process.wait(30) == 4 and Path("got").read_text() == "once\n"


def test_a_sigkill_ends_the_command_too_and_what_it_has_written_is_kept(archive):
    script = "echo kept >/tmp_log/f; echo up; exec sleep 95"
    argv = [*imgbuild_command(), "run", archive, "--runtime=apptainer", "--", "sh", "-c", script]
    with spawn(*argv, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL) as process:
        assert process.stdout.readline() == b"up\n"
        process.kill()
        wait_until(
            lambda: run("pgrep", "-fx", "sleep 95", status=None).returncode and Path("f").exists(), "the end", 20
        )


def test_our_own_limit_of_threads_does_not_confine_the_command(archive):
    cores = imgbuild("run", archive, "--", "nproc", env={"IMGBUILD_THREADS": 1}).stdout
    assert int(cores) == len(os.sched_getaffinity(0)) > 1


def test_without_a_command_it_opens_a_shell(archive):
    ours, theirs = pty.openpty()
    with spawn(*imgbuild_command(), "run", archive, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.write(ours, b"test -t 0 && exit $((${#A} + 1))\n")
        assert process.wait(60) == 6


def test_the_summarys_line_runs_and_the_users_home_stays_outside(remote_busybox):
    write("imgbuild.yaml", f"name: summarised\nbase: {remote_busybox}")
    summary = imgbuild("build", "--engine=builtin", user=True).stdout
    argv = next(line for line in summary.splitlines() if "imgbuild run" in line).split()[1:]
    # The home that passwd names, which is not under /var/tmp, where every command can look.
    private = write(Path(f"~{USER}").expanduser() / ROOT.name, "")
    try:
        for runtime in ("namespace", "apptainer"):
            command = ["sh", "-c", f'test ! -e {private} && echo "$HOME"']
            assert imgbuild(*argv, f"--runtime={runtime}", "--", *command, user=True).stdout == "/home/imgbuild\n"
    finally:
        private.unlink()


def test_files_and_references_run_and_only_the_last_version_is_kept(archive, registry, busybox):
    cache = {"IMGBUILD_CACHE": new_directory("cache")}
    imgbuild_json("convert", archive, "--sqsh", "a.sqsh", "--sif", "a.sif")
    for name in ("a.sqsh", "a.sif"):
        assert imgbuild("run", name, "--", "sh", "-c", "echo $A", user=True).stdout == "image\n"
    for text in ("one", "two"):
        source = f"docker-daemon:{derive('pushed', f'FROM {busybox}{os.linesep}ENV A={text}')}"
        run(
            "skopeo",
            "copy",
            "--dest-tls-verify=false",
            "--src-daemon-host",
            os.environ["DOCKER_HOST"],
            source,
            f"docker://{registry}/run:1",
        )
        assert imgbuild("run", f"{registry}/run:1", "--", "sh", "-c", "echo $A", env=cache).stdout == f"{text}\n"
    assert len(list(cache["IMGBUILD_CACHE"].glob("converted/*"))) == 1


def test_a_gpu_is_asked_for_if_the_machine_has_one(archive):
    """The device and Apptainer are stand-ins."""
    write("bin/apptainer", '#!/bin/sh\necho "$* "', 0o755)
    for device, flag in (("nvidiactl", " --nv "), ("kfd", " --rocm ")):
        with_device = (
            f"mount -t tmpfs tmpfs /dev && mknod /dev/null c 1 3 && ln -s /proc/self/fd /dev/fd "
            f'&& touch /dev/{device} /dev/fuse && exec "$@"'
        )
        argv = ["unshare", "--mount", "sh", "-c", with_device, "sh", *imgbuild_command(), "run", archive, "--", "true"]
        assert flag in run(*argv, env={"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}"}).stdout


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["absent.sif"], 'no file "absent.sif"'),
        (["a.sif", "python"], "The command goes after --"),
        (["--variant=latest", "python"], "The command goes after --"),
        (["python", "--engine=builtin"], "a command goes after --"),
        (["--runtime=aptainer"], 'Did you mean "apptainer"'),
        (["--bind=absent:/data"], "there is no"),
        (["--stage=absent"], "there is no"),
        (["--env=NOT_SET_ANYWHERE"], "no variable of that name"),
    ],
)
def test_bad_usage_is_named(argv, words):
    write("imgbuild.yaml", "name: app\nbase: localhost/none")
    assert words in imgbuild("run", *argv, status=2).stderr
