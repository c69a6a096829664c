"""The shell functions that copy /tmp_log and the project, on plain directories."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from imgbuild import shell
from imgbuild.launch.script import SCRIPTS, bundle
from testbed.machine import new_directory, run, write
from testbed.runtimes import listing

pytestmark = pytest.mark.usefixtures("work")
LIBRARY = bundle(SCRIPTS / "main.sh")
NAMES = ["a", "-n", "b c", "two\nlines", "é*[x]", "@", "$(id)", "back\\slash", os.fsdecode(b"\xff"), "it's ]"]


def call(*words, status=0):
    return run("bash", "-c", f"{LIBRARY}\n{shell.join(map(str, words))}", status=status)


def collect(node, results, job="one", **more):
    record = Path(results, ".imgbuild-copies", job).absolute()
    return call("collect", Path(node).absolute(), Path(results).absolute(), record, "./", f"tmp_log-{job}/", **more)


def restore(results, job="one"):
    node = new_directory("node") / "tmp_log"
    node.mkdir()
    call("restore", Path(results).absolute(), Path(results, ".imgbuild-copies", job).absolute(), node)
    return node


def contents(directory):
    return {name: facts[1] for name, facts in listing(directory).items() if not name.startswith(".imgbuild-copies")}


paths = st.lists(st.sampled_from(NAMES), min_size=1, max_size=3).map(lambda parts: Path(*parts))
steps = st.tuples(st.sampled_from(["write", "write", "link", "directory", "delete", "collect", "requeue"]), paths)


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(st.lists(steps, min_size=3, max_size=12))
def test_a_requeued_job_finds_exactly_what_it_left_and_the_results_have_it_all(steps):
    node, results = new_directory("node"), new_directory("results")
    for number, (action, path) in enumerate([*steps, ("requeue", None)]):
        if action in ("collect", "requeue"):
            collect(node, results)
            left, kept = contents(node), contents(results)
            assert all(content in (kept.get(name), kept.get(f"tmp_log-one/{name}")) for name, content in left.items())
            if action == "requeue":
                node = restore(results)
                assert contents(node) == left
        elif action == "delete":
            run("rm", "-rf", "--", node / path.parts[0])
        elif all((node / parent).is_dir() or not os.path.lexists(node / parent) for parent in path.parents):
            if action == "write" and not (node / path).is_dir() and not (node / path).is_symlink():
                write(node / path, f"version {number}")
            elif not os.path.lexists(node / path):
                (node / path).parent.mkdir(parents=True, exist_ok=True)
                (node / path).mkdir() if action == "directory" else (node / path).symlink_to(f"nowhere {number}")


def test_a_copy_replaces_its_own_last_version_and_no_other_file():
    write("results/direct", "the job's")
    write("results/blocks", "a file")
    for text in ("one", "two"):
        for name in ("direct", "blocks/below", "own"):
            write(f"node/{name}", text)
        said = collect("node", "results").stdout
        assert ("/tmp_log/direct is copied to tmp_log-one/direct" in said) == (text == "one")
    write("results/own", "then written directly")
    write("node/own", "three")
    collect("node", "results")
    files = {name: content for name, content in contents("results").items() if content}
    aside = {"tmp_log-one/direct": b"two", "tmp_log-one/blocks/below": b"two", "tmp_log-one/own": b"three"}
    assert files == {"direct": b"the job's", "blocks": b"a file", "own": b"then written directly", **aside}


def test_of_two_jobs_that_share_the_results_the_later_has_the_name_and_each_gets_its_own_back():
    Path("results").mkdir()
    for job in ("one", "two"):
        collect(write(f"{job}/checkpoint", f"of {job}").parent, "results", job)
    assert contents("results") == {"checkpoint": b"of two", "checkpoint.~1~": b"of one"}
    assert [(restore("results", job) / "checkpoint").read_text() for job in ("one", "two")] == ["of one", "of two"]


def test_a_full_disk_keeps_the_last_whole_version_and_the_small_files(tmpfs):
    tmpfs("results", "3m")
    write("node/model", old := os.urandom(2_000_000))
    collect("node", "results")
    write("node/model", os.urandom(2_000_000))
    write("node/log", "small")
    assert "No space left" in collect("node", "results", status=1).stderr
    assert contents("results") == {"model": old, "log": b"small"}
    run("mount", "-o", "remount,size=9m", "results")
    collect("node", "results")
    assert contents("results") == contents("node")


def test_only_copies_that_are_still_as_submitted_are_removed(work):
    for name in (*NAMES, "deep/untouched", "deep/edited", "same size and time", "written again"):
        os.utime(write(f"project/{name}", "as sent"), (1e9, 1e9))
    Path("project/link").symlink_to("a")
    Path("project/empty").mkdir()
    write("job/deep/edited", "by the last attempt")
    mark = write("job/.imgbuild-job", "job-1\n")
    call("copy_project", work / "project", work / "job")
    assert contents("job") == contents("project") | {
        "deep/edited": b"by the last attempt",
        mark.name: b"job-1\ncopied\n",
    }
    os.utime(write("job/same size and time", "altered"), (1e9, 1e9))
    write("job/written again", "as sent")
    call("remove_project", work / "project", work / "job")
    assert set(contents("job")) == {mark.name, "deep", "deep/edited", "same size and time", "written again"}
