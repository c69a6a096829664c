"""However a job ends, what its tasks have written is kept."""

import gzip
import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from testbed.machine import imgbuild, run, write
from testbed.services import wait_until
from testbed.slurm import NODES, QUOTA, RUNTIMES, left_on_nodes, requeue, submit

pytestmark = pytest.mark.usefixtures("work")
ENDINGS = ("scancel", "requeue", "time limit", "dead task", "full disk")
# Each task names a file in its ledger once it has finished writing it. The ledgers are not on the disk that fills.
WRITER = """
    attempt=${SLURM_RESTART_COUNT:-0}
    put() { mkdir -p "${1%/*}" && { echo "$1"; seq 2000; } | gzip >"$1" && echo "$1" >>"/signs/ledger-$RANK"; }
    for f in $(grep -s ^/tmp_log/ "/signs/ledger-$RANK"); do [ -s "$f" ] || echo "$f" >>/signs/not-restored; done
    trap 'put "/tmp_log/last-$attempt-$RANK"; exit 143' TERM
    count=0
    while :; do
        count=$((count + 1))
        for directory in /tmp_log "/tmp_log/deep/$((count % 3))" "$HOME/runs" /final_log/direct; do
            put "$directory/$attempt-$RANK-$count"
        done
        touch "/signs/up-$attempt-$RANK"
        [ ! -e "/signs/die-$RANK" ] || exit 7
        [ ! -e /signs/stop ] || exit 0
        sleep 0.4
    done
"""


def job(*argv):
    return imgbuild("job", *argv).stdout


def end_at_random(cluster, script, signs, ending, chance):
    """Return the job once it has ended."""

    def wait_for_tasks(attempt):
        wait_until(lambda: all((signs / f"up-{attempt}-{rank}").exists() for rank in (0, 1)), "the tasks", 150)

    number, ended = submit(cluster, script, "--oversubscribe", user=True, wait=False)
    if ending == "scancel" and chance.random() < 0.3:  # While it starts.
        wait_until(lambda: left_on_nodes(cluster, number), "the keepers", 150)
    else:
        wait_for_tasks(0)
    time.sleep(chance.uniform(0, 2))
    if ending == "scancel":
        run(*cluster(), "scancel", number)
    elif ending == "requeue":
        requeue(cluster, number)
        wait_for_tasks(1)
        write(signs / "stop", "")
    elif ending == "time limit":
        run(*cluster(), "scontrol", "update", f"JobId={number}", "EndTime=now+1")
    elif ending == "dead task":
        write(signs / f"die-{chance.randrange(2)}", "")
    else:
        run("sh", "-c", f"cat /dev/zero >{cluster.quota}/filler", status=1)
        time.sleep(chance.uniform(0, 1))
        write(signs / "stop", "")
    return wait_until(ended, f"the end by {ending}", 150)


def is_whole(path, name):
    expected = "".join(f"{line}\n" for line in (name, *range(1, 2001)))
    return path.is_file() and gzip.decompress(path.read_bytes()).decode() == expected


@pytest.fixture
def quota(cluster):
    yield cluster.quota
    run("find", cluster.quota, *left_on_nodes(cluster), "!", "-path", cluster.quota, "-delete")


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.heavy) for seed in range(1, 6))])
@pytest.mark.parametrize("kind", RUNTIMES)
def test_every_finished_file_is_kept_wherever_a_two_node_job_is_ended(cluster, small, kind, seed, work, quota):
    write("writer.sh", WRITER)
    started = {}
    with ThreadPoolExecutor(len(ENDINGS)) as pool:
        for ending in ENDINGS:
            (signs := work / ending).mkdir()
            signs.chmod(0o777)
            results = (quota if ending == "full disk" else signs) / "results-%j"
            options = ["--nodes=2", "--time=10", f"--results={results}", f"--bind={signs}:/signs"]
            script = job(small[kind], *options, "--", "sh", "writer.sh")
            chance = random.Random(f"{seed} {kind} {ending}")
            started[ending] = pool.submit(end_at_random, cluster, script, signs, ending, chance), signs, results
    for ending, (future, signs, pattern) in started.items():
        done = future.result()
        results = Path(str(pattern).replace("%j", done.number))
        named = {node: path for path, node in re.findall(r"/tmp/(job-\S+/tmp_log) on (\w+)", done.output)}
        expected = {"scancel": "CANCELLED", "requeue": "COMPLETED", "time limit": "TIMEOUT"}.get(ending, "FAILED")
        assert done.state == expected and (ending != "dead task" or done.status == 7), (ending, done.output)
        assert bool(named) == (ending == "full disk") and not (signs / "not-restored").exists(), (ending, done.output)
        assert sorted(path.name for path in left_on_nodes(cluster, done.number)) == sorted(
            Path(p).parts[0] for p in named.values()
        )
        for rank, node in enumerate(NODES):
            ledger = signs / f"ledger-{rank}"
            for name in ledger.read_text().splitlines() if ledger.exists() else ():
                if (below := name.removeprefix("/tmp_log/")) != name:
                    places = [results / (node if rank else "") / below]
                    places += [cluster.disks[rank] / named[node] / below] if node in named else []
                else:
                    places = [Path(name.replace("/final_log", str(results)))]
                assert any(is_whole(path, name) for path in places), (ending, name, done.output)
            # The handler needs the image's programs.
            if ending in ("requeue", "time limit"):
                assert f"/tmp_log/last-0-{rank}" in ledger.read_text(), (ending, done.output)
        if ending == "requeue":
            assert done.output.count("the image ID is") == 2


@pytest.mark.parametrize("rank", [0, 1])
def test_results_that_do_not_fit_fail_the_job_and_stay_on_their_node(cluster, small, quota, rank):
    script = f'[ "$RANK" != {rank} ] || head -c {QUOTA + 1} /dev/zero >/tmp_log/big; echo small >/tmp_log/log'
    text = job(small["sif"], "--nodes=2", f"--results={quota}/results", "--", "sh", "-c", script)
    done = submit(cluster, text, user=True)
    [(path, node)] = re.findall(r"/tmp/(job-\S+/tmp_log) on (\w+)", done.output)
    assert (done.status, node) == (1, NODES[rank]) and "the results are in" not in done.output, done.output
    assert (cluster.disks[rank] / path / "big").stat().st_size == QUOTA + 1 and not list(quota.rglob("big"))
    assert len(list(quota.rglob("log"))) == 2 and path in run(*cluster(), "scontrol", "show", "job", done.number).stdout
    assert submit(cluster, job(small["sif"], "--nodes=2", "--", "true"), user=True).status == 0
    assert os.listdir((cluster.disks[rank] / path).parent) == ["tmp_log"]  # noqa: PTH208


@pytest.mark.parametrize("kind", RUNTIMES)
def test_each_signal_reaches_the_command_once_and_the_image_stays_mounted(cluster, small, kind):
    script = 'for s in USR1 USR2 TERM; do trap "echo $s | gzip >>/final_log/got" $s; done; touch up; '
    script += "until [ -e stop ]; do sleep 0.1; done"
    number, ended = submit(cluster, job(small[kind], "--", "sh", "-c", script), user=True, wait=False)
    wait_until(Path("up").exists, "the command")
    sent = [["--signal=USR1"], ["--batch", "--signal=USR1"], ["--signal=USR2"], ["--batch", "--signal=TERM"]]
    for count, options in enumerate(sent, 1):
        run(*cluster(), "scancel", *options, number)
        wait_until(lambda n=count: run("zcat", f"job-{number}/got", status=None).stdout.count("\n") == n, options, 20)
    write("stop", "")
    assert wait_until(ended, "the end").state == "COMPLETED"
    assert run("zcat", f"job-{number}/got").stdout.split() == ["USR1", "USR1", "USR2", "TERM"]


@pytest.mark.parametrize("kind", RUNTIMES)
@pytest.mark.parametrize(("death", "status"), [("exit 7", 7), ("kill -SEGV $$", 139)])
def test_one_failed_task_ends_the_job_with_its_status(cluster, small, kind, death, status):
    script = f'[ "$RANK" = 0 ] || {{ until [ -e up ]; do sleep 0.1; done; {death}; }}; touch up; exec sleep 999'
    done = submit(cluster, job(small[kind], "--nodes=2", "--", "sh", "-c", script), user=True)
    assert (done.state, done.status) == ("FAILED", status), done.output


def test_after_a_sigkill_the_command_is_gone_and_the_next_job_cleans_the_node(cluster, small):
    script = "trap '' TERM; echo kept >/tmp_log/f; touch up; exec sleep 94"
    text = job(small["sif"], "--nodelist=one", "--", "sh", "-c", script)
    number, ended = submit(cluster, text, user=True, wait=False)
    wait_until(Path("up").exists, "the command")
    run(*cluster(), "scancel", "--signal=TERM", number)
    wait_until(Path(f"job-{number}/f").exists, "the copy")
    wait_until(lambda: list(cluster.disks[0].glob(f"job-{number}.*/copied")), "its end")
    run(*cluster(), "scancel", "--signal=KILL", "--full", number)
    wait_until(lambda: ended() and run("pgrep", "-fx", "sleep 94", status=None).returncode, "the end")
    submit(cluster, job(small["sif"], "--nodelist=one", "--", "true"), user=True)
    assert not left_on_nodes(cluster) and not list(cluster.disks[0].glob("imgbuild-job.*"))


def test_jobs_on_one_node_each_have_their_own_tmp(cluster, small):
    script = "mkdir /tmp/.X1-lock && touch up-$ARRAY_TASK_ID && until [ -e up-0 -a -e up-1 ]; do sleep 0.1; done"
    text = job(small["sif"], "--array=0-1", "--nodelist=one", "--oversubscribe", "--time=1", "--", "sh", "-c", script)
    assert submit(cluster, text, user=True).status == 0 and len(list(Path().glob("up-*"))) == 2
