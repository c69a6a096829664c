"""`imgbuild submit`, against a real sshd, rsync and Slurm."""

import json
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from testbed.layouts import entry, layout
from testbed.machine import TOOLS, USER, imgbuild, imgbuild_command, new_directory, run, spawn, write
from testbed.services import free_port, wait_until
from testbed.slurm import PLUGIN, wait_for_queue
from testbed.ssh import HOST, LoginNode

pytestmark = pytest.mark.usefixtures("work")
BULK = 20_000_000
AWKWARD = ["a b", "it's", '"q"', "$(touch /tmp/made)", "`id`", "", "two\nlines", "back\\slash", "é #", "--mem", "!x"]


@pytest.fixture
def login(cluster):
    return LoginNode(cluster)


@pytest.fixture
def project(busybox, work):
    write(".gitignore", "bulk")
    write("bulk", random.Random(0).randbytes(BULK))
    steps = "[copy: {from: bulk, to: /}, copy: {from: train.sh, to: /app/}]"
    write("imgbuild.yaml", f"name: {work.name.replace('_', 'x').lower()}\nbase: {busybox}\nsteps: {steps}\n")
    write("train.sh", "echo version one")


def image_file(busybox_root, name, text="", bulk=0):
    root = run("tar", "-C", busybox_root, "-cf", "-", ".", text=False).stdout
    files = [entry("bulk", random.Random(0).randbytes(bulk)), entry("text", text.encode())]
    imgbuild("convert", layout(new_directory("image") / "layout", [root, files]), f"--{name.rpartition('.')[2]}", name)
    return name


def submit(login, *argv, **options):
    return imgbuild("submit", "--host", HOST, *argv, env=login.env, **options)


def queued(login, *argv):
    end = argv.index("--")
    return json.loads(submit(login, *argv[:end], "--json", *argv[end:]).stdout)


def test_an_edit_runs_on_the_cluster_and_sends_under_two_percent(login, project):
    argv = ["--engine", "builtin", "--follow", "--", "sh", "/app/train.sh"]
    assert "\nversion one\n" in submit(login, *argv).stdout
    first = login.sent
    write("train.sh", "echo version two; echo kept >/tmp_log/result; exit 3")
    shown = submit(login, *argv, status=3).stdout
    assert "\nversion two\n" in shown and first > BULK and login.sent - first < 0.02 * BULK
    assert f"under {'pyxis' if PLUGIN else 'apptainer'}" in shown and login.logins == 1
    log, results = (Path(line.partition(f"{HOST}:")[2]) for line in shown.splitlines() if f"{HOST}:" in line)
    assert "version two" in log.read_text() and (results / "result").read_text() == "kept\n"
    assert "Building" not in submit(login, *argv, status=3).stderr


def test_a_queued_job_runs_what_was_submitted_and_only_unneeded_versions_are_pruned(login, cluster, busybox_root):
    def version(number, *options):
        write("data/number", f"data {number}")
        name = image_file(busybox_root, "app.sif", f"image {number} ")
        return queued(login, name, "--stage=data", "--keep=0", *options, "--", "cat", "/text", "/dataset/number")

    held = version(0, "--hold")
    later = []
    for number in (1, 2, 3):
        later.append(version(number, "--hold"))
        run(*cluster(), "scancel", later[-1]["job"])
    kept = {str(path) for path in (login.home / "imgbuild/images").iterdir()}
    assert kept == {held["image"], later[1]["image"], later[2]["image"]}
    assert len(list((login.home / "imgbuild/data").iterdir())) == 3
    assert all(run("sha256sum", path).stdout.split()[0] in path for path in kept)
    run(*cluster(), "scontrol", "release", held["job"])
    wait_for_queue(cluster)
    assert "image 0 data 0" in Path(held["log"]).read_text()


def test_staged_data_sends_only_its_changes_even_one_that_keeps_size_and_time(login, busybox_root):
    write("my data/large", random.Random(1).randbytes(BULK))
    Path("my data/link").symlink_to(write("outside", "linked ").absolute())
    argv = [
        image_file(busybox_root, "app.sif"),
        "--stage=my data",
        "--follow",
        "--",
        "cat",
        "/dataset/link",
        "/dataset/f",
    ]
    for text in ("one", "two"):
        before = login.sent
        os.utime(write("my data/f", text), (1e9, 1e9))
        assert f"linked {text}" in submit(login, *argv).stdout
    assert login.sent - before < 0.02 * BULK


@pytest.mark.parametrize("has_older", [False, True])
def test_a_broken_transfer_goes_on_from_where_it_stopped(login, cluster, busybox_root, has_older):
    argv = ["app.sif", "--follow", "--", "cat", "/text"]
    if has_older:
        image_file(busybox_root, "app.sif", "old")
        submit(login, *argv)
    image_file(busybox_root, "app.sif", "whole", bulk=BULK)
    login.cut_after(BULK * 3 // 4)
    assert "goes on from where it stopped" in submit(login, *argv, status=1).stderr
    assert len(list((login.home / "imgbuild/images").iterdir())) == has_older
    before = login.sent
    assert "whole" in submit(login, *argv).stdout and login.sent - before < BULK // 2
    assert not list((login.home / "imgbuild/incoming").iterdir())


def test_paths_and_arguments_stay_text_and_a_site_gives_defaults(login, busybox_root):
    odd = """it's "odd" $(touch made) é*"""
    write(login.home / ".bash_profile", "echo welcome; read answer; export FROM_PROFILE=yes; exec sh")
    write(
        "imgbuild.yaml",
        f"""
        name: app
        base: unused
        sites:
          lab:
            host: {HOST}
            remote-dir: ~/{odd}
            time: 5
            ntasks: 2
            env: [FROM_PROFILE, A=site]
            setup: export B=setup
            options: [--job-name=of-the-site]
        """,
    )
    script = 'printf "[%s]" "$@" "$FROM_PROFILE" "$A" "$B" "$SLURM_JOB_NAME" "$SLURM_NTASKS"'
    argv = [image_file(busybox_root, "my app.sif"), "--site=lab", "--ntasks=1", "--env=A=typed", "--env=B", "--follow"]
    shown = imgbuild("submit", *argv, "--", "sh", "-c", script, "sh", *AWKWARD, env=login.env).stdout
    assert "".join(f"[{word}]" for word in [*AWKWARD, "yes", "typed", "setup", "of-the-site", 1]) in shown
    assert {path.name for path in login.home.iterdir() if path.name[0] != "."} == {odd} and "welcome" not in shown


def test_it_follows_every_task_of_a_sweep_and_needs_no_host_on_a_login_node(cluster, busybox_root, work):
    argv = [image_file(busybox_root, "app.sif"), "--remote-dir=kept", "--array=0-2", "--follow", "--"]
    command = ["sh", "-c", 'echo "task $ARRAY_TASK_ID in $PWD"; exit $((ARRAY_TASK_ID == 1 ? 7 : 0))']
    done = run(*cluster(), "APPTAINER_USERNS=1", *imgbuild_command(), "submit", *argv, *command, status=7)
    assert all(f"task {number} in {work}\n" in done.stdout for number in range(3)) and "FAILED" in done.stderr
    assert len(list(work.glob("job-*_[012]"))) == 3 and f"{work}/slurm-" in done.stdout


def test_ctrl_c_leaves_the_job_running_and_a_cancelled_job_fails_the_follower(login, cluster, busybox_root):
    argv = [
        "submit",
        image_file(busybox_root, "app.sif"),
        "--host",
        HOST,
        "--follow",
        "--",
        "sh",
        "-c",
        "echo up; sleep 99",
    ]
    for ending in ("interrupt", "cancel"):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with spawn(*imgbuild_command(), *argv, env=login.env, **streams) as process:
            job = next(line for line in process.stdout if "Submitted" in line).split()[2]
            assert "up\n" in process.stdout
            if ending == "interrupt":
                process.send_signal(signal.SIGINT)
                assert process.wait(30) == 130 and f"jobs cancel {job}" in process.stderr.read()
                assert run(*cluster(), "squeue", "--noheader", f"--jobs={job}", "--format=%T").stdout == "RUNNING\n"
            run(*cluster(), "scancel", job)
            assert process.wait(60) != 0 and (ending == "interrupt" or "CANCELLED" in process.stderr.read())


def test_a_full_quota_is_named_and_leaves_nothing(login, busybox_root, tmpfs, work):
    tmpfs("quota", "5m")
    name = image_file(busybox_root, "app.sif", bulk=BULK)
    said = submit(login, name, f"--remote-dir={work}/quota", "--", "true", status=1).stderr
    assert "No space left on device" in said and "--remote-dir" in said and said.count("error: cannot") == 1
    assert not [path for path in Path("quota").rglob("*") if path.is_file()]


def test_the_other_sides_words_are_shown(login, cluster, busybox_root):
    name = image_file(busybox_root, "app.sif")
    assert "Invalid partition name" in submit(login, name, "--partition=absent", "--", "true", status=1).stderr
    assert "Permission denied" in submit(login, name, "--remote-dir=/etc/x", "--", "true", status=1).stderr
    with (login.directory / "config").open("a") as config:
        config.write(f"Host nobody\n HostName 127.0.0.1\n Port {free_port()}\n")
    failed = imgbuild("submit", name, "--host=nobody", "--", "true", env=login.env, status=1)
    assert "cannot connect to nobody" in failed.stderr and "Connection refused" in failed.stderr

    programs = new_directory("programs")
    for program in ("sh", "bash", "cat", "head", "gzip", "sbatch"):
        (programs / program).symlink_to(shutil.which(program))
    bare = LoginNode(cluster, PATH=programs)
    write(bare.home / ".bash_profile", f"PATH={programs}")
    assert "rsync: command not found" in submit(bare, name, "--", "true", status=1).stderr


def test_it_finds_singularity_where_that_is_all_there_is(cluster, busybox_root):
    login = LoginNode(cluster, PATH=f"/usr/bin:/bin:{TOOLS}/singularity/bin", SINGULARITY_USERNS=1)
    argv = [image_file(busybox_root, "app.sif"), "--follow", "--", "sh", "-c", 'echo "$(id -u) $SINGULARITY_NAME"; env']
    shown = submit(login, *argv).stdout
    assert f"\n{run('id', '-u', USER).stdout.strip()} image\n" in shown and "APPTAINER_NAME" not in shown


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["--host=-oProxyCommand=id", "--", "true"], "--host takes"),
        (["--host=a;id", "--", "true"], "--host takes"),
        (["--host=a"], "say what to run"),
        (["--site=lba", "--", "true"], 'Did you mean "lab"'),
        (["--site=slow", "--", "true"], "imgbuild.yaml:3:32: --time takes"),
        (["--stage=absent", "--", "true"], "--bind DIR:/dataset"),
        (["--array=1..3", "--", "true"], "--array takes"),
        (["--variant=latest", "train.py"], "The command goes after --"),
        (["absent.sif", "--", "true"], 'no file "absent.sif"'),
        (["--scheduler=htcondor", "--", "true"], "submit needs Slurm"),
    ],
)
def test_bad_usage_is_named_before_anything_connects(argv, words):
    write("imgbuild.yaml", "name: app\nbase: localhost/none\nsites: {lab: {}, slow: {time:  2h}}")
    assert words in imgbuild("submit", *argv, status=2).stderr


def test_a_percent_sign_in_a_directory_is_no_pattern_and_every_logs_name_is_followed(login, small):
    options = [small["sif"], "--remote-dir=100%accuracy", "--results=res", "--follow"]
    assert "\nshown\n" in submit(login, *options, "--", "sh", "-c", "touch /tmp_log/f; echo shown").stdout
    assert (login.home / "100%accuracy/res/f").exists()
    assert "\nshown\n" in submit(login, *options, "--output=%N-%5j.log", "--", "echo", "shown").stdout
    shown = [submit(login, small["sif"], "-o", "fixed.log", "--follow", "--", "echo", word).stdout for word in "ab"]
    assert "\nb\n" in shown[1] and "\na\n" not in shown[1]


def test_the_users_option_beats_a_variable_of_the_login_shell(cluster, small):
    login = LoginNode(cluster, SBATCH_ACCOUNT="other", SBATCH_TIMELIMIT=9)
    job = queued(login, small["sif"], "--account=mine", "--time=5", "--hold", "--", "true")["job"]
    assert run(*cluster(), "squeue", "--noheader", f"--jobs={job}", "--format=%a %l").stdout == "mine 5:00\n"
    run(*cluster(), "scancel", job)


def test_a_submission_reads_the_start_up_files_once_and_outlasts_a_sites_idle_limit(login, busybox):
    write(login.home / ".bash_profile", "echo read >>~/count; readonly TMOUT=1")
    write("imgbuild.yaml", f"name: slow\nbase: {busybox}\nsteps: [run: sleep 2 && echo {login.home.name}]\n")
    submit(login, "--", "true")
    assert (login.home / "count").read_text() == "read\n"


def test_a_bashrc_that_reads_a_line_does_no_harm_and_one_that_takes_the_shell_over_is_an_error(login, small):
    with (login.directory / "sshd_config").open("a") as config:  # As bash does, which is not this user's shell.
        config.write('ForceCommand . "$HOME/.bashrc"; eval "$SSH_ORIGINAL_COMMAND"\n')
    write(login.home / ".bashrc", "read answer")
    submit(login, small["sif"], "--dry-run", "--", "true")
    write(login.home / ".bashrc", "exec sh")
    assert "ended without a word" in submit(login, small["sif"], "--", "true", status=1).stderr


def test_a_killed_submits_login_ends_once_it_is_idle(login, small, cluster):
    argv = ["submit", small["sif"], "--host", HOST, "--hold", "--follow", "--", "true"]
    with spawn(
        *imgbuild_command(), *argv, env=login.env | {"IMGBUILD_SSH_SECONDS": 1}, stdout=subprocess.PIPE, text=True
    ) as process:
        job = next(line for line in process.stdout if "Submitted" in line).split()[2]
        assert str(login.directory) in run("ps", "-eo", "args").stdout
        process.kill()
    try:
        wait_until(lambda: str(login.directory) not in run("ps", "-eo", "args").stdout, "ssh to end", 20)
    finally:
        run(*cluster(), "scancel", job)


def test_a_slow_squeue_does_not_cost_another_submission_its_data(cluster, small, work):
    """While one submission waits for squeue's answer, another queues its job, and newer versions arrive."""
    real = shutil.which("squeue")
    slow = (
        f'#!/bin/sh\n{real} "$@"\n[ -e {work}/go ] || touch {work}/asked\nuntil [ -e {work}/go ]; do sleep 0.1; done\n'
    )
    path = f"PATH={write('bin/squeue', slow, 0o755).parent.absolute()}:{os.environ['PATH']}"
    argv = [*imgbuild_command(), "submit", small["sif"], "--remote-dir=kept", "--keep=0", "--hold", "--json"]

    def version(text):
        write("data/f", text)
        return json.loads(run(*cluster(), *argv, "--stage=data", "--", "true").stdout)["job"]

    with spawn(*cluster(), path, *argv, "--", "true", stdout=subprocess.PIPE) as first:
        wait_until(Path("asked").exists, "the first submission")
        jobs = [version(text) for text in ("needed", "newer", "newest")]
        write("go", "")
        jobs.append(json.load(first.stdout)["job"])
    run(*cluster(), "scancel", *jobs)
    assert sorted(path.read_text() for path in Path("kept/data").glob("*/f")) == ["needed", "newer", "newest"]


def test_a_node_does_not_copy_an_unchanged_image_again(login, cluster, busybox_root):
    argv = [image_file(busybox_root, "app.sif", "copied once"), "--nodelist=one", "--follow", "--", "true"]
    digest = run("sha256sum", "app.sif").stdout.split()[0]
    kept = []
    for _ in range(2):
        submit(login, *argv)
        kept.append([(path, path.stat().st_ino) for path in cluster.disks[0].glob(f"*/*{digest}*")])
    assert kept[0] == kept[1] and len(kept[0]) == 1


def test_an_image_without_a_shell_gets_one_error(login, dockerd):
    imgbuild("convert", image := layout("image", [["solver"]]), "--sif", "a.sif")
    assert "has no /bin/sh" in submit(login, "a.sif", "--", "/solver", status=1).stderr
    assert not (login.home / "imgbuild").exists()
    for argv in (["a.sif"], [f"oci:{image}", "--runtime=docker"]):
        assert "has no /bin/sh" in imgbuild("run", *argv, "--", "/solver", status=1).stderr
