"""A job's image as a lower part and a top. The whole file, as the kernel mounts it, says what the job must see."""

import io
import json
import random
import shutil
import tarfile
from pathlib import Path

import pytest

from testbed.layouts import entry, layout
from testbed.machine import TOOLS, imgbuild, new_directory, run, write
from testbed.runtimes import listing, mounted, needs_enroot
from testbed.slurm import needs_pyxis, wait_for_queue
from testbed.ssh import HOST, LoginNode

pytestmark = pytest.mark.usefixtures("work")
NAMES = ["a", "b", "c d", "é", "-e"]
SHOW = ["sh", "-c", 'tar -cf tree.tar /data 2>/dev/null; echo "seen $EDIT ${GONE-unset}"']


class Versions:
    """Writes one image again and again. /data changes at random, and is all in one layer, as after a new install."""

    def __init__(self, busybox_root, seed):
        self._root = run("tar", "-C", busybox_root, "-cf", "-", ".", text=False).stdout
        self._bulk = [entry("bulk", random.Random(0).randbytes(4_000_000))]
        self._random, self._files, self.number = random.Random(seed), {}, 0
        self.source = f"oci:{Path('image').absolute()}"
        self._change(40)

    def _change(self, count):
        for _ in range(count):
            path = "/".join(["data", *self._random.choices(NAMES, k=self._random.randint(1, 3))])
            kind = self._random.choice(["file", "file", "large", "link", "directory", "nothing"])
            self._files = {name: one for name, one in self._files.items() if not f"{name}/".startswith(f"{path}/")}
            for parent in map(str, Path(path).parents[:-1]):
                if parent not in self._files or not self._files[parent][0].isdir():
                    self._files[parent] = entry(f"{parent}/")
            # Neither a file's size nor its time tells that it has changed.
            content = self._random.randbytes(8) * (20_000 if kind == "large" else 1)
            made = {
                "link": entry(
                    path, type=tarfile.SYMTYPE, mode=0o777, linkname=self._random.choice(["/etc", "..", "a"])
                ),
                "directory": entry(f"{path}/", mode=self._random.choice([0o755, 0o775])),
                "nothing": None,
            }.get(kind, entry(path, content, mode=self._random.choice([0o644, 0o755])))
            self._files |= {path: made} if made else {}

    def next(self):
        """Return what the job must print, and what it must find."""
        self._change(self.number and 12)
        self.number += 1
        shutil.rmtree("image", ignore_errors=True)
        env = ["PATH=/usr/bin:/bin", f"EDIT={self.number}", *["GONE=set"] * (self.number == 1)]
        layout("image", [self._root, self._bulk, [self._files[name] for name in sorted(self._files)]], {"Env": env})
        imgbuild("convert", self.source, "--sqsh", whole := new_directory("whole") / "a.sqsh")
        with mounted(whole) as root:
            found = tree_in(run("tar", "-C", root, "-cf", "-", "data", text=False).stdout)
        return f"seen {self.number} {'set' if self.number == 1 else 'unset'}\n", found


def tree_in(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {
            member.name: (member.type, member.mode, member.linkname or (member.mtime, tar.extractfile(member).read()))
            if not member.isdir()
            else member.mode
            for member in tar
        }


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.heavy) for seed in (1, 2, 3))])
@pytest.mark.parametrize("runtime", ["apptainer", "namespace", pytest.param("enroot", marks=needs_enroot)])
def test_run_sees_the_whole_image(busybox_root, work, runtime, seed):
    versions, env = Versions(busybox_root, seed), {"IMGBUILD_CACHE": work / "cache", "IMGBUILD_SCRATCH": work}
    lowers = set()
    for _ in range(3):
        printed, tree = versions.next()
        assert imgbuild("run", versions.source, "--runtime", runtime, "--", *SHOW, env=env).stdout == printed
        assert tree_in(Path("tree.tar").read_bytes()) == tree
        lowers |= {path for path in work.glob("cache/converted/*") if path.stat().st_size > 4_000_000}
        for root in work.glob(f"*/tree-*-run-{'?' * 64}/root"):
            with mounted(*lowers) as lower:
                assert listing(root / "data") == listing(lower / "data")
    assert len(lowers) == 1


WAYS = [
    pytest.param("apptainer", {}, id="apptainer"),
    pytest.param("apptainer", {"APPTAINER_UNSQUASH": 1}, id="apptainer-unpacked"),
    pytest.param("pyxis", {}, id="pyxis", marks=needs_pyxis),
]


def submit(login, source, *argv):
    end = argv.index("--")
    done = imgbuild(
        "submit", source, "--host", HOST, "--nodelist=one", "--json", *argv[:end], *argv[end:], env=login.env
    )
    return json.loads(done.stdout) | {"said": done.stderr}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.heavy) for seed in (1, 2, 3))])
@pytest.mark.parametrize(("runtime", "variables"), WAYS)
def test_each_queued_job_sees_its_own_whole_image(cluster, busybox_root, runtime, variables, seed):
    versions, login, jobs = Versions(busybox_root, seed), LoginNode(cluster, **variables), []
    for _ in range(4):
        expected = versions.next()
        jobs.append((submit(login, versions.source, f"--runtime={runtime}", "--hold", "--", *SHOW), *expected))
    first, *later = (job for job, _, _ in jobs)
    assert {job["lower"] for job in later} == {first["image"]} and max(job["sent"] for job in later) < 100_000
    run(*cluster(), "scontrol", "release", ",".join(job["job"] for job, _, _ in jobs))
    wait_for_queue(cluster)
    logs = [Path(job["log"]).read_text() for job, _, _ in jobs]
    for log, (job, printed, tree) in zip(logs, jobs, strict=True):
        assert printed in log and tree_in(Path(job["results"], "tree.tar").read_bytes()) == tree
    digest = run("sha256sum", first["image"]).stdout.split()[0]
    kept = list(cluster.disks[0].rglob(f".imgbuild-trees-*/0-{digest}*/root"))
    assert digest in first["image"] and len(kept) == (runtime == "pyxis" or bool(variables))
    assert sum("unpacking the image" in log for log in logs) <= len(kept)
    assert not list(cluster.disks[0].rglob(".imgbuild-job.*"))
    for root in kept:
        with mounted(first["image"]) as lower:
            assert listing(root / "data") == listing(lower / "data")
        (root / "bulk").unlink()  # As a cleaner of temporary files would.
        assert (
            "unpacking"
            in submit(login, versions.source, f"--runtime={runtime}", "--follow", "--", "ls", "/bulk")["said"]
        )


def test_a_large_top_gives_way_to_a_new_lower_part_and_the_old_ones_are_pruned(cluster, busybox_root):
    root, login, jobs = run("tar", "-C", busybox_root, "-cf", "-", ".", text=False).stdout, LoginNode(cluster), []
    for number, size in enumerate([0, 10, *(3_000_000 * count for count in (1, 3, 9))]):
        shutil.rmtree("image", ignore_errors=True)
        layout("image", [root, [entry(f"file-{number}", random.Random(0).randbytes(size))]])
        jobs.append(
            submit(login, "oci:image", "--runtime=apptainer", "--keep=0", "--hold", "--", "ls", f"/file-{number}")
        )
        if number != 1:
            run(*cluster(), "scancel", jobs[-1]["job"])
    assert [bool(job["lower"]) for job in jobs] == [False, True, False, False, False]
    assert jobs[-1]["sent"] < 20_000_000
    kept = {str(path) for path in (login.home / "imgbuild/images").iterdir()}
    assert kept == {jobs[1]["lower"], *(jobs[number]["image"] for number in (1, 3, 4))}
    run(*cluster(), "scontrol", "release", jobs[1]["job"])
    wait_for_queue(cluster)
    assert "\n/file-1\n" in Path(jobs[1]["log"]).read_text()


def test_a_site_without_overlays_gets_whole_files_and_says_so(cluster, busybox_root):
    refusing = f"""
        #!/bin/sh
        case "$*" in *--overlay*) exit 255 ;; buildcfg) exit ;; esac
        exec {TOOLS}/bin/apptainer "$@"
        """
    programs = write(new_directory("site") / "apptainer", refusing, 0o755).parent
    versions, login = Versions(busybox_root, 0), LoginNode(cluster, PATH=f"{programs}:/usr/bin:/bin:{TOOLS}/bin")
    for number in range(3):
        printed, _ = versions.next()
        job = submit(login, versions.source, "--runtime=apptainer", "--follow", "--", *SHOW)
        assert job["lower"] is None and printed in job["said"]
        assert job["said"].count("allows no overlay") == min(number, 1)
