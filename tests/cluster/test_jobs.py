"""`imgbuild jobs`, `--sweep` and `--resume`, against a real sshd and Slurm."""

import json
import os
import random
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest

from testbed.indexes import git, repository
from testbed.machine import imgbuild, imgbuild_command, imgbuild_json, new_directory, run, spawn, write
from testbed.services import free_port, wait_until
from testbed.slurm import needs_pyxis, wait_for_queue
from testbed.ssh import HOST, LoginNode

pytestmark = pytest.mark.usefixtures("work")
each_runtime = pytest.mark.parametrize("runtime", ["apptainer", pytest.param("pyxis", marks=needs_pyxis)])


class Laptop:
    def __init__(self, login, image):
        self.login, self._image = login, image
        self.env = login.env | {"IMGBUILD_RECORDS": new_directory("laptop")}

    def submit(self, *argv, **options):
        words = ["submit", *filter(None, [self._image]), "--host", HOST, "--json", *argv]
        return json.loads(imgbuild(*words, env=self.env, **options).stdout)

    def jobs(self, *argv, **options):
        return imgbuild("jobs", *argv, env=self.env, **options)

    def json(self, *argv):
        return imgbuild_json("jobs", *argv, env=self.env)


@pytest.fixture
def laptop(cluster, small):
    write("imgbuild.yaml", "name: unused\nbase: localhost/unused\n")
    return Laptop(LoginNode(cluster), small["sqsh"])


@pytest.fixture(autouse=True)
def empty_queue(request):
    """A test that fails leaves no job that would hold up the next."""
    yield
    if "cluster" in request.fixturenames:
        run(*request.getfixturevalue("cluster")(), "scancel", "--partition=p")


def appears(path, text=""):
    wait_until(lambda: Path(path).exists() and text in Path(path).read_text(), f"{text} in {path}", 200)


def files_in(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and not path.name.startswith(".imgbuild-"))
    return {str(path.relative_to(directory)): path.read_text() for path in paths}


@each_runtime
def test_a_sweep_is_listed_and_fetched_and_its_failures_run_again_with_the_old_code(
    cluster, remote_busybox, monkeypatch, runtime
):
    code = 'echo "old $1 $2 $(cat /baked) $TOKEN" | tee result; case $1$2 in 0.1[01]) test -e "$MENDED/yes" ;; esac'
    recipe = f"name: sweep\nbase: {remote_busybox}\nsteps: [copy: {{from: baked, to: /}}]\n"
    monkeypatch.chdir(project := repository({"imgbuild.yaml": recipe, "baked": "committed", "train.sh": code}))
    write("baked", "edited")
    laptop, mended = Laptop(LoginNode(cluster), None), new_directory("mended")
    options = ["--engine=builtin", f"--runtime={runtime}", f"--env=MENDED={mended}", "--env=TOKEN=s3cret"]
    sweeps = ["--sweep=lr=0.1,{seed},a b", "--sweep=seed=0..3"]
    job = laptop.submit(*options, *sweeps, "--", "sh", "train.sh", "{lr}", "{seed}", "{other}")["job"]
    assert laptop.jobs("logs", "--follow", "last", status=1).stdout.count("old ") == 12

    [listed] = laptop.json()
    assert (listed["state"], listed["failed"]) == ("FAILED", [f"{job}_0", f"{job}_1"])
    assert listed["tasks"][6]["values"] == {"lr": "{seed}", "seed": "2"}
    assert "lr=a b seed=3" in (shown := laptop.jobs().stdout) and "FAILED 2/12" in shown
    laptop.jobs("fetch", job, "--output", fetched := new_directory("fetched"))
    found = files_in(fetched)
    assert found[f"job-{job}_6/result"] == "old {seed} 2 edited s3cret\n" and len(found) == 24
    record = json.loads((fetched / f"job-{job}_11/.imgbuild-record.json").read_text())
    assert (record["values"], record["variables"]) == ({"lr": "a b", "seed": "3"}, ["MENDED", "TOKEN"])
    assert (record["commit"], record["changes"]) == (git(project, "rev-parse", "HEAD"), [" M baked"])
    assert "s3cret" not in json.dumps([record, listed]) and record["image_id"] in found[f"slurm-{job}_11.out"]
    labels = imgbuild(
        "run", "--engine=builtin", "--runtime=apptainer", "--", "cat", "/.singularity.d/labels.json"
    ).stdout
    assert json.loads(labels)["imgbuild.uncommitted"] == "true"

    write("train.sh", "echo new")
    write(mended / "yes", "")
    for number in range(3):
        write("baked", f"new {number}")
        run(*cluster(), "scancel", laptop.submit(*options, "--hold", "--", "true")["job"])
    (laptop.login.home / "imgbuild/pruned").unlink()
    laptop.submit(*options, "--follow", "--", "true")
    shown = laptop.jobs("rerun", job, "--failed", "--follow").stdout
    assert sorted(line for line in shown.splitlines() if "old " in line) == [
        f"old 0.1 {n} edited s3cret" for n in (0, 1)
    ]
    assert [one["state"] for one in laptop.json()] == ["FAILED", *["CANCELLED"] * 3, "COMPLETED", "COMPLETED"]

    freed = laptop.json("clean")[0]
    assert freed["after"]["images"] < 10_000 < freed["before"]["images"]
    assert (
        not list(laptop.login.home.glob("imgbuild/variables/*"))
        and Path(listed["tasks"][0]["results"], "result").exists()
    )
    assert f"have been removed from {HOST}" in laptop.jobs("rerun", job, status=1).stderr


def test_fetch_brings_what_is_new_of_a_running_job_and_replaces_nothing_of_the_users(laptop, cluster):
    write("input", "of the project")
    script = """
        head -c 3000000 /dev/urandom | base64 >large; echo one >grows; echo theirs >mine; echo plot >~/plot
        echo 'machine a login b password c' | tee ~/.netrc >.netrc; echo model >>~/.cache/weights; echo started
        until [ -e go ]; do sleep 0.1; done; echo two | tee -a grows large mine >/dev/null
        """
    job = laptop.submit("--", "sh", "-c", script)
    appears(job["log"], "started")
    first, here = laptop.json("fetch", "last"), Path(f"job-{job['job']}")
    assert set(files_in(here)) == {"large", "grows", "mine", "home/plot"} and len(first["left"]) == 2
    assert laptop.json("fetch", "last")["files"] == [] and first["state"] == "RUNNING"
    write(here / "mine", "my own")
    write(Path(job["results"], "go"), "")
    wait_for_queue(cluster)
    second = laptop.json("fetch", "last")
    assert second["received"] < 100_000 and (here / "large").read_bytes() == Path(job["results"], "large").read_bytes()
    assert [(here / name).read_text() for name in ("grows", "mine", f"mine.~{job['job']}~")] == [
        "one\ntwo\n",
        "my own",
        "theirs\ntwo\n",
    ]

    # What has been fetched is no part of the project, and the download is there for the next job.
    again = laptop.submit("--follow", "--", "sh", "-c", "cat ~/.cache/weights; ls")
    assert "\nmodel\nhome\nimgbuild.yaml\ninput\n" in Path(again["log"]).read_text()
    assert (laptop.login.home / "imgbuild/cache").stat().st_mode & 0o777 == 0o700 and laptop.login.logins == 1


def test_jobs_that_slurm_has_forgotten_are_known_also_to_a_second_laptop(laptop, cluster):
    jobs = [laptop.submit(*words)["job"] for words in (["--", "sh", "-c", "exit 3"], ["--hold", "--", "true"])]
    running = laptop.submit("--", "sh", "-c", "trap 'exit 0' TERM; echo up; sleep 99 & wait")
    appears(running["log"], "up")
    assert "PENDING (JobHeldUser)" in laptop.jobs().stdout
    for job in (jobs[1], "last"):
        laptop.jobs("cancel", job)
    wait_for_queue(cluster)
    write(laptop.login.home / ".bash_profile", "squeue() { :; }")
    second = Laptop(laptop.login, None)
    assert second.json() == []
    listed = second.json("--host", HOST)
    assert [(one["state"], one["tasks"][0]["status"]) for one in listed] == [
        ("FAILED", 3),
        ("CANCELLED", 1),
        ("CANCELLED", 1),
    ]
    assert "up\n" in second.jobs("logs", running["job"], "--host", HOST).stdout
    assert "has ended already" in laptop.jobs("cancel", "last").stdout
    os.chdir(new_directory("elsewhere"))
    assert laptop.json() == [] and len(laptop.json("--all")) == 3
    for words, said in ((["logs", "7"], "there is no job 7"), (["logs", f"{jobs[0]}_1"], "It is no array")):
        assert said in laptop.jobs(*words, status=2).stderr


COUNTER = """
    count=$(cat count 2>/dev/null || echo 0); trap 'echo $((count + 1)) >count; exit 0' USR1
    echo "attempt $count"; [ "$count" -lt "$0" ] || exit "$1"; while :; do sleep 1 & wait; done
    """


def start_at_once(cluster, job):
    wait_until(lambda: "PENDING" in run(*cluster(), "squeue", f"--jobs={job}", "--format=%T").stdout, "the queue")
    run(*cluster(), "scontrol", "update", f"JobId={job}", "StartTime=now+2")


@each_runtime
def test_a_job_that_is_told_to_stop_is_queued_again_but_only_so_often(laptop, cluster, runtime):
    job = laptop.submit(f"--runtime={runtime}", "--resume=2", "--", "sh", "-c", COUNTER, 9, 0)
    # The second is what Slurm does for a preemption.
    for attempt, words in enumerate(
        (["scancel", "-b", "-sUSR1"], ["scontrol", "requeue"], ["scancel", "-b", "-sUSR1"])
    ):
        appears(job["log"], f"attempt {attempt}")
        run(*cluster(), *words, job["job"])
        if attempt < 2:
            start_at_once(cluster, job["job"])
    assert "2 times already" in laptop.jobs("logs", "--follow", "last", status=124).stdout
    assert Path(job["results"], "count").read_text() == "3\n"
    failed = laptop.submit(f"--runtime={runtime}", "--resume=2", "--follow", "--", "sh", "-c", COUNTER, 0, 5, status=5)
    assert Path(failed["log"]).read_text().count("attempt") == 1
    cancelled = laptop.submit(f"--runtime={runtime}", "--resume=2", "--", "sh", "-c", COUNTER, 9, 0)
    appears(cancelled["log"], "attempt 0")
    run(*cluster(), "scancel", cancelled["job"])
    wait_for_queue(cluster)
    assert laptop.json("last")[0]["state"] == "CANCELLED"


@needs_pyxis
def test_a_job_that_may_resume_can_be_interrupted(cluster, debian):
    imgbuild("convert", f"docker-daemon:{debian}", "--sqsh=debian.sqsh")
    laptop = Laptop(LoginNode(cluster), "debian.sqsh")
    script = "trap 'echo interrupted; exit' INT; echo up; while :; do sleep 1 & wait; done"
    job = laptop.submit("--runtime=pyxis", "--resume=1", "--", "sh", "-c", script)
    appears(job["log"], "up")
    run(*cluster(), "scancel", "-sINT", job["job"])
    appears(job["log"], "interrupted")
    wait_for_queue(cluster)


@pytest.mark.heavy
def test_a_counter_that_needs_three_time_limits_reaches_its_end(laptop):
    runtimes = ["apptainer", *["pyxis"] * (not needs_pyxis.args[0])]
    jobs = [
        laptop.submit(f"--runtime={name}", "--time=1", "--resume=3", "--", "sh", "-c", COUNTER, 3, 0)
        for name in runtimes
    ]
    for job in jobs:
        assert "attempt 3" in laptop.jobs("logs", "--follow", job["job"]).stdout
    assert {one["state"] for one in laptop.json()} == {"COMPLETED"}


def forwarding(laptop, port):
    words = [*imgbuild_command(), "jobs", "shell", "last", "--port", port]
    process = spawn(*words, env=laptop.env, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    assert "leads to" in process.stderr.readline()
    return process


def get(url):
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60).read()


@each_runtime
def test_shell_enters_the_container_and_reaches_a_server_on_its_loopback(laptop, cluster, runtime):
    write("large", large := random.Random(0).randbytes(3_000_000))
    port, script = free_port(), "echo mark >/tmp/own; httpd -f -p 127.0.0.1:$0 & echo up; wait"
    job = laptop.submit(f"--runtime={runtime}", "--env=A=it's", "--", "sh", "-c", script, port)
    appears(job["log"], "up")
    look = 'read -r line; echo "$line $A $B $PWD $HOME $(cat /tmp/own) $1"; exit 3'
    done = laptop.jobs("shell", "last", "--", "sh", "-c", look, "sh", "$x y", typed="typed\n", status=3)
    assert done.stdout == f"typed it's image {job['results']} {job['results']}/home mark $x y\n"
    on_a_terminal = ["script", "-qec", " ".join([*imgbuild_command(), "jobs shell last"]), os.devnull]
    assert (
        "on-a-terminal-image"
        in run(*on_a_terminal, env=laptop.env, typed="[ -t 0 ] && echo on-a-terminal-$B; exit\n").stdout
    )
    with forwarding(laptop, port) as process:
        assert [get(f"http://127.0.0.1:{port}/large") == large for _ in range(3)] == [True] * 3
        with socket.create_connection(("127.0.0.1", port), 60) as half_closed, half_closed.makefile("rb") as answer:
            half_closed.sendall(b"GET /large HTTP/1.0\r\n\r\n")
            half_closed.shutdown(socket.SHUT_WR)
            assert answer.read().endswith(large)
        assert "cannot listen on port" in laptop.jobs("shell", "last", "--port", port, status=1).stderr
        laptop.jobs("cancel", "last")
        assert process.wait(60) == 0
    wait_for_queue(cluster)
    assert "is not running: it is CANCELLED" in laptop.jobs("shell", "last", status=1).stderr


@pytest.mark.heavy
@each_runtime
def test_a_jupyter_server_answers_through_the_port(cluster, python_base, runtime):
    write(
        "imgbuild.yaml",
        f"name: lab\nbase: {python_base}\nsteps: [{{use: python, with: {{packages: [jupyter-server]}}}}]",
    )
    laptop, port = Laptop(LoginNode(cluster), None), free_port()
    server = ["jupyter", "server", f"--port={port}", "--IdentityProvider.token=word"]
    job = laptop.submit("--engine=builtin", f"--runtime={runtime}", "--", *server)
    appears(job["log"], "is running at")
    with forwarding(laptop, port) as process:
        listing = json.loads(get(f"http://localhost:{port}/api/contents?token=word"))
        laptop.jobs("cancel", "last")
        process.wait(60)
    assert "imgbuild.yaml" in [item["name"] for item in listing["content"]]


def test_a_grid_over_the_sites_limit_is_refused_before_anything_is_sent(laptop):
    words = ["submit", laptop._image, "--host", HOST, "--sweep=a=1..40", "--sweep=b=1..40", "--", "echo", "{a}{b}"]
    assert "has 1,600 tasks, and login allows 1,001" in imgbuild(*words, env=laptop.env, status=2).stderr
    assert not (laptop.login.home / "imgbuild").exists()


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["submit", "--sweep=lr=1,2", "--", "echo", "{rate}"], "the command has no {lr}"),
        (["submit", "--sweep=lr", "--", "echo", "{lr}"], "NAME=A,B"),
        (["submit", "--sweep=lr=0.1..0.5", "--", "echo", "{lr}"], "two whole numbers"),
        (["submit", "--sweep=lr=1,", "--", "echo", "{lr}"], "an empty value"),
        (["submit", "--sweep=lr=0..999999999", "--", "echo", "{lr}"], "over the limit"),
        (["submit", "--sweep=lr=1", "--array=0-3", "--", "echo", "{lr}"], "--array %4"),
        (["submit", "--resume=1", "--signal=KILL@60", "--", "true"], "--signal takes"),
        (["jobs", "fetch"], "takes a job"),
        (["jobs", "12", "cancel"], "imgbuild jobs cancel 12"),
        (["jobs", "logs", "x"], "is no job"),
        (["jobs", "logs", "last"], "no job has been submitted"),
        (["jobs", "cancel", "1", "--failed"], "goes with `jobs rerun`"),
        (["jobs", "shell", "1", "--port=http"], "--port takes"),
        (["jobs", "fech", "1"], 'Did you mean "fetch"'),
    ],
)
def test_bad_usage_is_named_before_anything_connects(work, argv, words):
    write("imgbuild.yaml", "name: app\nbase: localhost/none\n")
    assert words in imgbuild(*argv, env={"IMGBUILD_RECORDS": work}, status=2).stderr
