"""Jobs in a real HTCondor pool."""

import shlex
from pathlib import Path

import pytest

from testbed.awkward import AWKWARD, SHOW
from testbed.htcondor import NOT_SHARED, finish, queue
from testbed.machine import USER, imgbuild, run, write
from testbed.services import wait_until

pytestmark = pytest.mark.usefixtures("work")


@pytest.fixture
def sif(busybox, work):
    """Gives `sif(word)`: an image whose start-up file sets WORD."""

    def build(word="baked"):
        steps = f"[file: {{path: /root/.profile, content: export WORD={word}}}, env: {{PATH: {{prepend: /opt/app}}}}]"
        write("imgbuild.yaml", f"name: pool\nbase: {busybox}\nsteps: {steps}")
        imgbuild("build", "--engine=docker", "--format=sif")
        return work / "out/pool-latest.sif"

    return build


def test_a_job_runs_with_its_data_and_sends_its_results_back(pool, sif):
    write("my data/f", "staged")
    script = 'echo "$WORD $(cat /dataset/f) $1" >/tmp_log/result; echo out; exit 3'
    number = queue(pool, sif(), "--stage=my data", "--time=5", "--", "sh", "-c", script, "sh", "it's $(x)")
    finish(pool, number)
    assert Path(f"job-{number}.0/result").read_text() == "baked staged it's $(x)\n"
    assert (
        Path(f"job-{number}.0.out").read_text() == "out\n" and "return value 3" in Path(f"job-{number}.log").read_text()
    )


def test_a_sweep_has_results_for_each_task_and_refuses_a_rebuilt_image(pool, sif):
    argv = [sif("first"), "--array=3,7", "--results=seed-%a", "--", "sh", "-c", 'echo "$ARRAY_TASK_ID" >/tmp_log/f']
    finish(pool, queue(pool, *argv))
    assert [Path(f"seed-{task}/f").read_text() for task in (3, 7)] == ["3\n", "7\n"]
    number = queue(pool, "--hold=true", *argv)
    sif("second")
    run(*pool, "condor_release", number)
    finish(pool, number)
    assert "has been rebuilt" in Path(f"job-{number}.7.err").read_text()


def test_condor_ssh_to_job_gets_the_images_environment_back(pool, sif):
    number = queue(pool, sif(), "--env=OWN=job", "--", "sh", "-c", "echo up >/tmp_log/up; sleep 97")
    try:
        wait_until(
            lambda: not run(*pool, "condor_ssh_to_job", number, "./enter cat /tmp_log/up", status=None).returncode,
            "the job",
        )
        show = shlex.quote('echo "$WORD $OWN ${PATH%%:*} $(id -un) $(readlink /bin/sh)"')
        shown = run(*pool, "condor_ssh_to_job", number, f"./enter sh -c {show}").stdout
        assert shown == f"baked job /opt/app {USER} /bin/busybox\n"
    finally:
        run(*pool, "condor_rm", number)


def test_a_job_writes_to_a_volume_and_finds_what_the_image_has_there(pool, handmade):
    imgbuild("convert", handmade({"data/index": "seeded"}, {"Volumes": {"/data": {}}}), "--sif", "a.sif")
    number = queue(pool, "a.sif", "--", "sh", "-c", "echo ' more' >>/data/index && cat /data/index")
    finish(pool, number)
    assert Path(f"job-{number}.0.out").read_text() == "seeded more\n", Path(f"job-{number}.0.err").read_text()


def test_awkward_text_and_paths_arrive_and_apptainer_need_not_be_on_path(pool, small):
    write("my data/f", "staged ")
    write("it's, odd/g", "bound")
    options = ["--stage", "my data", "--results", "the %j", "--home", "a home", "--bind", "it's, odd:/extra:ro"]
    options += ["--env", f"A={' '.join(AWKWARD)}", "--setup", "export PYTHONPATH=/host"]
    finish(pool, number := queue(pool, small["sif"], *options, "--", "sh", "-c", SHOW, "sh", *AWKWARD))
    shown = [*AWKWARD, " ".join(AWKWARD), "image", "", "staged bound"]
    assert Path(f"the {number}/log").read_text() == "".join(f"[{word}]" for word in shown)
    assert Path("a home/made").exists() and Path(f"the {number}/direct").exists()


@pytest.mark.parametrize("options", [[], [NOT_SHARED]], ids=["shared", "not shared"])
def test_an_evicted_job_goes_on_with_its_files(pool, small, options, work):
    script = "echo attempt; for f in /tmp_log/log relative ~/home; do echo x >>$f; done; touch /signs/up; "
    script += '[ "$(cat /tmp_log/log | wc -l)" = 2 ] || exec sleep 96'
    number = queue(pool, small["sif"], "--bind=.:/signs", *options, "--", "sh", "-c", script)
    wait_until(Path("up").exists, "the first attempt")
    wait_until(lambda: not run(*pool, "condor_vacate_job", number, status=None).returncode, "the eviction")
    finish(pool, number)
    own = work / f"job-{number}.0"
    assert [path.read_text() for path in (own / "log", (own if options else work) / "relative", own / "home/home")] == [
        "x\nx\n"
    ] * 3
    assert Path(f"job-{number}.0.out").read_text() == "attempt\n" * 2


def test_a_held_job_gives_its_files_back_without_a_shared_filesystem(pool, small):
    script = "echo a >/tmp_log/log; echo b >relative; touch /signs/up; exec sleep 96"
    number = queue(pool, small["sif"], "--bind=.:/signs", NOT_SHARED, "--", "sh", "-c", script)
    wait_until(Path("up").exists, "the command")
    run(*pool, "condor_hold", number)
    wait_until(lambda: not run(*pool, "condor_q", number, "-af", "RemoteHost").stdout.count("@"), "the hold")
    run(*pool, "condor_evicted_files", "get", f"{number}.0")
    run(*pool, "condor_rm", number)
    assert [Path(f"{number}.0/job-{number}.0", name).read_text() for name in ("log", "relative")] == ["a\n", "b\n"]


def test_the_time_limit_ends_the_command_and_its_files_come_back(pool, small):
    script = "trap 'echo saved | gzip >/tmp_log/last.gz; exit' TERM; while :; do sleep 0.1; done"
    finish(pool, number := queue(pool, small["sif"], "--time=0:04", "--", "sh", "-c", script))
    assert run("zcat", f"job-{number}.0/last.gz").stdout == "saved\n"
    assert "return value 124" in Path(f"job-{number}.log").read_text()
