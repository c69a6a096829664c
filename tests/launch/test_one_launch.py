"""One probe, started in every way that there is, finds what the table in docs/clusters.md says."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from testbed import htcondor, slurm
from testbed.machine import ROOT, USER, WITH_FUSE, imgbuild, imgbuild_command, run, write
from testbed.runtimes import needs_enroot
from testbed.slurm import needs_pyxis
from testbed.ssh import HOST, LoginNode

PROBE = """
    say() { echo "probe $1=$2"; }
    mount_of() { awk -v path="$1" '$5 == path { found = $4 } END { print found }' /proc/self/mountinfo; }
    say directory "$(pwd -P)"
    say project "$(cat scripts/beside)"
    say results_here "$([ . -ef /final_log ] && echo yes)"
    say home "$HOME"
    say home_mode "$(stat -c %a "$HOME")"
    say passwd_home "$(awk -F: -v uid="$(id -u)" '$3 == uid { print $6; exit }' /etc/passwd)"
    say staged "$(cat /dataset/f data/f | xargs)"
    say writes_data "$({ touch /dataset/g || touch data/g; } 2>/dev/null && echo yes)"
    say bound "$(cat corpus/f)"
    say tmp "$(ls -A /tmp)"
    say tmp_source "$(mount_of /tmp)"
    say tmp_log_source "$(mount_of /tmp_log)"
    say variables "$GIVEN, $FROM_FILE, $TMPDIR, $PYTHONUNBUFFERED"
    mkdir -p outputs ~/runs ~/.cache/model
    for file in outputs/relative ~/runs/best ~/.cache/model/weights /tmp/temporary /tmp_log/log /final_log/direct; do
        echo "$file" >"$file" || exit
    done
    echo copied >/tmp_log/both
    echo direct >/final_log/both
    exit 3
"""
OPTIONS = ["--stage=data", "--env=GIVEN=it's $text", "--env-file=.env"]
COMMAND = ["--", "sh", "scripts/probe.sh"]


@dataclass
class Outcome:
    status: int
    output: str
    workdir: Path | None  # None where that is not on this filesystem.
    results: Path
    kept_home: Path | None = None


def by_run(request, kind, options, runtime):
    user = runtime not in ("docker", "podman")
    request.getfixturevalue("dockerd" if runtime == "docker" else "machine")
    small, scratch = request.getfixturevalue("small"), ROOT / f"scratch-{runtime}"
    scratch.mkdir(exist_ok=True)
    scratch.chmod(0o777)
    argv = [*imgbuild_command(user), "run", f"oci:{small['layout']}", f"--runtime={runtime}", *options, *COMMAND]
    who = [*WITH_FUSE, *request.getfixturevalue("cluster")(True)] if user else ["env"]
    done = run(*who, f"IMGBUILD_SCRATCH={scratch}", *argv, status=None)
    return Outcome(done.returncode, done.stdout + done.stderr, Path.cwd(), Path.cwd(), next(scratch.glob("*/home")))


def by_submit(request, image, options, host):
    cluster = request.getfixturevalue("cluster")
    argv = ["submit", image, *options, "--follow", "--json", *COMMAND]
    if host:
        done = imgbuild(*argv[:2], f"--host={HOST}", *argv[2:], env=LoginNode(cluster).env, status=None)
    else:
        done = run(*cluster(True), *imgbuild_command(True), *argv, status=None)
    results = Path(json.loads(done.stdout)["results"])
    return Outcome(done.returncode, done.stderr, results, results)


def by_job(request, image, options):
    done = slurm.submit(
        request.getfixturevalue("cluster"), imgbuild("job", image, *options, *COMMAND).stdout, user=True
    )
    return Outcome(done.status, done.output, Path.cwd(), Path.cwd() / f"job-{done.number}")


def by_terminal(request, image, options, scheduler):
    line = imgbuild("job", image, f"--scheduler={scheduler}", "--interactive", *options, *COMMAND).stdout
    who = request.getfixturevalue("cluster")(True) if scheduler == "slurm" else request.getfixturevalue("pool")
    done = run(*who, "script", "-qec", line, os.devnull, timeout=120, status=None)
    [results] = (path for path in Path.cwd().glob("job-*") if path.is_dir())
    return Outcome(done.returncode, done.stdout.replace("\r", ""), Path.cwd(), results)


def by_htcondor(request, image, options, is_shared):
    pool = request.getfixturevalue("pool")
    number = htcondor.queue(pool, image, *options, *([] if is_shared else [htcondor.NOT_SHARED]), *COMMAND)
    htcondor.finish(pool, number)
    status = int(run(*pool, "condor_history", "-limit", "1", number, "-af", "ExitCode").stdout)
    output = "".join(Path(f"job-{number}.0.{ending}").read_text() for ending in ("out", "err"))
    return Outcome(status, output, Path.cwd() if is_shared else None, Path.cwd() / f"job-{number}.0")


def ways():
    for runtime in ("docker", "podman", "apptainer", "namespace", "enroot"):
        yield pytest.param(
            by_run, "layout", [runtime], id=f"run {runtime}", marks=[needs_enroot] * (runtime == "enroot")
        )
    for runtime, kind, marks in (("apptainer", "sif", []), ("pyxis", "sqsh", [needs_pyxis])):
        yield pytest.param(by_submit, kind, [True], id=f"submit --host {runtime}", marks=marks)
        yield pytest.param(by_submit, kind, [False], id=f"submit {runtime}", marks=marks)
        yield pytest.param(by_job, kind, [], id=f"job {runtime}", marks=marks)
        yield pytest.param(by_terminal, kind, ["slurm"], id=f"interactive {runtime}", marks=marks)
    yield pytest.param(by_htcondor, "sif", [True], id="htcondor")
    yield pytest.param(by_htcondor, "sif", [False], id="htcondor without a shared filesystem")
    yield pytest.param(by_terminal, "sif", ["htcondor"], id="interactive htcondor")


def files_in(directory):
    found = (path.relative_to(directory) for path in directory.rglob("*") if not path.is_dir())
    return {str(path) for path in found if not path.parts[0].startswith(".imgbuild-")}


@pytest.mark.parametrize(("way", "kind", "arguments"), list(ways()))
def test_the_probe_finds_the_table(request, small, work, way, kind, arguments):
    write("imgbuild.yaml", "name: probed\nbase: localhost/unused")
    write("scripts/probe.sh", PROBE)
    write("scripts/beside", "as it is")
    write("data/f", "staged\n")
    write(".env", 'FROM_FILE="a b"')
    corpus = write(ROOT / "corpus/f", "bound").parent
    run("chown", "-R", f"{USER}:", work)
    before = files_in(work)

    done = way(request, small[kind], [*OPTIONS, f"--bind={corpus}:corpus:ro"], *arguments)

    assert done.status == 3 and "not writeable" not in done.output, done.output
    seen, results = dict(re.findall(r"probe (\w+)=(.*)", done.output)), done.results
    workdir, home = done.workdir or results, done.kept_home or results / "home"
    directory, home_inside, *sources = (
        seen.pop(name) for name in ("directory", "home", "tmp_source", "tmp_log_source")
    )
    assert seen == {
        "project": "as it is",
        "results_here": "yes" if workdir == results else "",
        "home_mode": seen["home_mode"] if done.kept_home else "700",
        "passwd_home": home_inside,
        "staged": "staged staged",
        "writes_data": "",
        "bound": "bound",
        "tmp": "",
        "variables": "it's $text, a b, /tmp, 1",
    }, done.output
    if done.workdir:
        assert (directory, home_inside) == (str(workdir), "/home/imgbuild" if done.kept_home else str(home))

    # The node's directories were the job's own, and are gone.
    assert all(re.search(r"/job-[\d.]+\.\w+/tmp(_log)?$", source) and not Path(source).exists() for source in sources)
    [aside] = results.glob("tmp_log-*")
    assert [path.read_text() for path in (results / "both", aside / "both")] == ["direct\n", "copied\n"]
    written = {workdir / "outputs/relative", home / "runs/best", results / "log", results / "direct"}
    written |= {results / "both", aside / "both"}
    assert all(path.exists() for path in written) and (home / ".cache/model/weights").exists() == bool(done.kept_home)
    if results != work:
        assert {results / name for name in files_in(results)} == {path for path in written if results in path.parents}
    assert before <= files_in(work)
