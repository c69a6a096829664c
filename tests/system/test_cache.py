"""The cache: shared by several processes, hard to break, and of a limited size."""

import hashlib
import json
import os
import random
import stat
import subprocess
import threading
from pathlib import Path

import pytest

from testbed.layouts import blob_path, entry, layout, manifest_of
from testbed.machine import imgbuild, imgbuild_command, imgbuild_json, run, spawn, write
from testbed.runtimes import mounted
from testbed.services import serving, wait_until, web_server

BOTH = ("--sqsh", "a.sqsh", "--sif", "a.sif")
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@pytest.fixture(autouse=True)
def own_cache(work, monkeypatch):
    monkeypatch.setenv("IMGBUILD_CACHE", str(work / "cache"))


def noise(seed, size=1_000_000):
    return entry(f"noise{seed}", random.Random(seed).randbytes(size))


def mixed_image():
    generator = random.Random(1)
    texts = [entry(f"d/{n}", b"%d " % n * generator.randrange(60_000)) for n in range(120)]
    return layout("image", [[noise(1), *texts], ["d/.wh.7", noise(2)]])


def reference_bytes():
    imgbuild("convert", "image", "--sqsh", "reference.sqsh", env={"IMGBUILD_CACHE": "other"})
    return Path("reference.sqsh").read_bytes()


def test_one_core_gives_the_same_bytes_as_all():
    mixed_image()
    core = min(os.sched_getaffinity(0))
    run("taskset", "--cpu-list", core, *imgbuild_command(), "convert", "image", *BOTH)
    assert Path("a.sqsh").read_bytes() == reference_bytes()


def test_processes_can_share_it_while_another_prunes():
    mixed_image()
    commands = [*(["convert", "image", "--sqsh", f"{n % 3}.sqsh"] for n in range(4)), *[["cache", "prune"]] * 2]
    processes = [spawn(*imgbuild_command(), *command, **QUIET) for command in commands]
    assert [process.wait(120) for process in processes] == [0] * 6
    assert {Path(f"{n}.sqsh").read_bytes() for n in range(3)} == {reference_bytes()}


@pytest.mark.parametrize("position", [0, 500_000, -40, -28, -20, -1])
def test_an_entry_that_is_damaged_anywhere_is_made_again(position):
    imgbuild("convert", layout("image", [[noise(1)]]), *BOTH)
    [cached] = Path("cache/layers").iterdir()
    data = bytearray(cached.read_bytes())
    data[position] ^= 1
    cached.write_bytes(data)
    assert imgbuild_json("convert", "image", "--sqsh", "b.sqsh")["compressed"] == 1
    assert Path("b.sqsh").read_bytes() == Path("a.sqsh").read_bytes()


def test_a_killed_conversion_leaves_nothing_and_the_next_one_fetches_only_the_rest():
    layout("image", [[noise(1)], [noise(2, 20_000_000)]])
    first, last = manifest_of("image")["layers"]
    write("a.sqsh", "old")
    halfway, killed = threading.Event(), threading.Event()

    def respond(request):
        if "/manifests/" in request.path:
            return 200, {}, json.dumps(manifest_of("image")).encode()
        data = blob_path("image", {"digest": request.path.rpartition("/")[2]}).read_bytes()
        if request.path.endswith(last["digest"]) and not killed.is_set():
            request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data[:-9]))
            halfway.set()
            killed.wait(60)
        return 200, {}, data

    with web_server(respond) as server:
        source = f"docker://{server.address}/app:1"
        with spawn(*imgbuild_command(), "convert", source, *BOTH, **QUIET) as process:
            assert halfway.wait(60)
            wait_until(lambda: list(Path("cache/layers").iterdir()), "the first layer")
            process.kill()
        killed.set()
        assert Path("a.sqsh").read_text() == "old" and len(list(Path("cache/layers").iterdir())) == 1
        assert sorted(path.name for path in Path().iterdir()) == ["a.sqsh", "cache", "image"]
        imgbuild("convert", source, *BOTH)
    assert sum(path.endswith(first["digest"]) for path in server.seen) == 1
    assert Path("a.sqsh").read_bytes() == reference_bytes()


@pytest.mark.parametrize("size", ["50m", "1500k"])
def test_it_may_be_on_another_filesystem_even_a_full_one(tmpfs, size):
    tmpfs("cache", size)
    done = imgbuild("convert", mixed_image(), *BOTH)
    assert ("is full" in done.stderr) == (size == "1500k")
    assert Path("a.sqsh").read_bytes() == reference_bytes()


@pytest.mark.testbed
def test_a_job_that_has_the_old_file_mounted_keeps_it():
    imgbuild("convert", layout("old", [["a=old"]]), *BOTH)
    with mounted("a.sif") as root:
        imgbuild("convert", layout("new", [["a=new", noise(1)]]), *BOTH)
        assert (root / "a").read_text() == "old"


def test_the_layers_used_longest_ago_go_when_it_is_over_its_limit():
    def compressed(seed):
        image, limit = layout(f"image{seed}", [[noise(seed)]]), {"IMGBUILD_CACHE_LIMIT": "2.5MB"}
        return imgbuild_json("convert", image, *BOTH, env=limit)["compressed"]

    assert [compressed(seed) for seed in (1, 2, 1, 3, 1, 2)] == [1, 1, 0, 1, 0, 1]
    assert sum(path.stat().st_size for path in Path("cache").glob("*/*")) < 2_500_000


def test_an_image_that_is_larger_than_the_limit_still_converts():
    imgbuild("convert", mixed_image(), *BOTH, env={"IMGBUILD_CACHE_LIMIT": "0"})
    assert not list(Path("cache").glob("*/*")) and Path("a.sqsh").read_bytes() == reference_bytes()


def test_cache_shows_and_prunes_only_what_is_its_own():
    assert imgbuild_json("cache")["size"] == 0
    imgbuild("convert", layout("image", [[noise(1)], [noise(2)]]), *BOTH)
    foreign = [write(f"cache/{name}", "mine") for name in ("logs/job.log", "downloads/paper.pdf", "tmp/tmp1234/a")]
    shown = imgbuild_json("cache")
    layers = {"entries": 2, "size": sum(path.stat().st_size for path in Path("cache/layers").iterdir())}
    assert (shown["parts"]["layers"], shown["limit"]) == (layers, 20_000_000_000)
    assert "holds 2 MB; its limit is 20.00 GB" in imgbuild("cache").stdout
    assert imgbuild_json("cache", "prune", "--keep", "1.5 MB")["parts"]["layers"]["entries"] == 1
    assert "Freed 1 MB" in imgbuild("cache", "prune").stdout
    assert {path for path in Path("cache").rglob("*") if path.is_file()} == set(foreign)


def test_the_scratch_of_a_killed_process_goes_and_a_running_ones_stays():
    hold = "from imgbuild.system import cache\nwith cache.scratch() as path:\n print(path, flush=True); input()"
    with spawn(imgbuild_command()[0], "-c", hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        scratch = Path(process.stdout.readline().strip())
        imgbuild("cache", "prune")
        assert scratch.is_dir()
        process.kill()
    imgbuild("convert", layout("image", [["a=1"]]), *BOTH)
    assert not scratch.exists()


@pytest.mark.testbed
def test_it_is_private_and_takes_no_entry_from_another_user():
    layout("image", [["a=1"]])
    imgbuild("convert", "image", "--sqsh", "theirs.sqsh", user=True, env={"IMGBUILD_CACHE": "cache"})
    assert {stat.S_IMODE(path.stat().st_mode) for path in [Path("cache"), *Path("cache").rglob("*")]} == {0o700, 0o600}
    assert imgbuild_json("convert", "image", *BOTH)["compressed"] == 1


@pytest.mark.parametrize(
    ("argv", "env", "words"),
    [
        (["prun"], {}, 'Did you mean "prune"'),
        (["prune", "--keep", "lots"], {}, '--keep is "lots"'),
        ([], {"IMGBUILD_CACHE_LIMIT": "-1"}, 'IMGBUILD_CACHE_LIMIT is "-1"'),
    ],
)
def test_bad_usage_is_named(argv, env, words):
    assert words in imgbuild("cache", *argv, env=env, status=2).stderr


def test_pruning_comes_last_and_spares_a_file_that_was_put_there_by_hand(remote_busybox):
    contents = {name: random.Random(name).randbytes(1_000_000) for name in ("by-hand", "served")}
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
    by_hand = write(f"cache/downloads/{digests['by-hand']}", contents["by-hand"])
    with serving({"/served": contents["served"]}) as server:
        steps = [
            {"fetch": {"url": f"http://{server.address}/{n}", "sha256": d, "to": f"/{n}"}} for n, d in digests.items()
        ]
        recipe = {"name": "app", "base": remote_busybox, "steps": steps, "variants": {"a": {}, "b": {}}}
        write("imgbuild.yaml", json.dumps(recipe))
        said = imgbuild("build", "--all", "--format", "sqsh", env={"IMGBUILD_CACHE_LIMIT": "1kB"}).stderr
    assert server.seen == ["/served"] and said.count("IMGBUILD_CACHE_LIMIT raises") == 1
    imgbuild("cache", "prune")
    assert list(Path("cache/downloads").iterdir()) == [by_hand]
