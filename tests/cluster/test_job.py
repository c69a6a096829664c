"""`imgbuild job`: scripts that a real Slurm runs, and submit files that HTCondor's own parser reads."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from testbed.awkward import AWKWARD, SHOW
from testbed.catalog import TWO_RANKS, ranks
from testbed.layouts import entry, layout
from testbed.machine import OWN_LOOPBACK, TOOLS, imgbuild, imgbuild_json, new_directory, run, write
from testbed.services import free_port, wait_until
from testbed.slurm import RUNTIMES, needs_pyxis, submit

pytestmark = pytest.mark.usefixtures("work")


@pytest.fixture(scope="module")
def empty():
    """For tests that only read the script."""
    directory = new_directory("empty")
    files = {"sqsh": directory / "a.sqsh", "sif": directory / "a.sif"}
    image = layout(directory / "image", [[entry("noise", os.urandom(200_000))]])
    imgbuild("convert", image, "--sqsh", files["sqsh"], "--sif", files["sif"])
    return files


def job(*argv, **options):
    return imgbuild("job", *argv, **options).stdout


def directives(script):
    return re.findall(r"(?m)^#SBATCH (.*)", script)


@pytest.mark.parametrize("kind", RUNTIMES)
@pytest.mark.parametrize("variant", ["mpich", "openmpi"])
def test_a_submitted_script_forms_one_world(cluster, bundled, variant, kind):
    done = submit(cluster, job(bundled(variant)[kind], "--ntasks", "2", "--", "mpi-selftest"), user=kind == "sqsh")
    assert (done.status, ranks(done.output)) == (0, TWO_RANKS), done.output


@needs_pyxis
def test_pyxis_forms_one_world_on_two_nodes(cluster, bundled):
    script = job(bundled("mpich")["sqsh"], "--nodes=2", "--ntasks=2", "--", "mpi-selftest")
    done = submit(cluster, script, user=True)
    assert (done.status, ranks(done.output)) == (0, TWO_RANKS), done.output


@pytest.mark.parametrize("kind", RUNTIMES)
def test_a_failing_job_keeps_its_status_results_and_awkward_text(cluster, small, kind, work):
    odd = work / """it's "odd", a:b $(x)"""
    write(odd / "data/f", "staged ")
    write(odd / "extra/g", "bound")
    odd.chmod(0o777)
    options = ["--stage", odd / "data", "--results", odd / "results", "--home", odd / "home", "--job-name", 'a "b" #c']
    options += ["--bind", f"{odd}/extra:/extra:ro", "--env", f"A={' '.join(AWKWARD)}", "--env", "B"]
    script = f'{SHOW} /kit/cache/f here && ! touch /extra/h && echo "$SLURM_JOB_NAME" && exit 3'
    text = job(small[kind], *options, "--", "sh", "-c", script, "sh", *AWKWARD)
    run("shellcheck", "--severity=warning", "--exclude=SC2034", "-", typed=text)
    (work / "node").mkdir()
    (work / "node").chmod(0o777)
    env = ["B=host", "PYTHONPATH=/host", f"SLURM_TMPDIR={work}/node"]
    done = submit(cluster, text, user=True, env=env)
    assert done.status == 3 and 'a "b" #c\n' in done.output, done.output
    shown = [*AWKWARD, " ".join(AWKWARD), "host", "", "staged bound"]
    assert (odd / "results/log").read_text() == "".join(f"[{word}]" for word in shown)
    assert all(path.exists() for path in (odd / "results/direct", odd / "home/made", work / "here"))
    assert not list((work / "node").iterdir())


def test_every_node_gets_the_data_and_sends_its_logs_back(cluster, small, work):
    write("data/f", "staged")
    command = ["sh", "-c", 'echo "$(cat /dataset/f) $SLURMD_NODENAME" >/tmp_log/log']
    done = submit(cluster, job(small["sif"], "--nodes=2", "--stage=data", "--", *command), env=[f"SCRATCH={work}/s"])
    logs = {str(path.relative_to(f"s/job-{done.number}")): path.read_text() for path in Path("s").rglob("log")}
    assert logs == {"log": "staged one\n", "two/log": "staged two\n"}


def test_results_come_back_at_the_warning_and_when_the_job_is_cancelled(cluster, small):
    script = "echo early >/tmp_log/early; cd /final_log; touch up; until [ -e go ]; do sleep 0.1; done; "
    script += "echo late >/tmp_log/late; touch written; sleep 99"
    text = job(small["sif"], "--time", "1:00:00", "--", "sh", "-c", script)
    assert "--signal=B:URG@120" in directives(text)
    number, ended = submit(cluster, text, wait=False)
    results = Path(f"job-{number}")
    wait_until((results / "up").exists, "the command")
    run(*cluster(), "scancel", "--batch", "--signal=URG", number)
    wait_until((results / "early").exists, "the first copy")
    assert not ended()
    write(results / "go", "")
    wait_until((results / "written").exists, "the second file")
    run(*cluster(), "scancel", number)
    assert wait_until(ended, "the end").state == "CANCELLED" and (results / "late").read_text() == "late\n"


def test_missing_data_fails_the_job_before_its_command(cluster, small):
    done = submit(cluster, job(small["sif"], "--stage", "absent", "--", "echo", "ran"))
    assert done.status == 1 and "absent" in done.output and "ran" not in done.output.split()


@pytest.mark.parametrize("kind", RUNTIMES)
def test_the_interactive_line_runs(cluster, small, kind):
    write("my data/f", "staged")
    line = job(
        small[kind],
        "--interactive",
        "--stage",
        "my data",
        "--env",
        "A=$B",
        "--",
        "sh",
        "-c",
        'cat /dataset/f; echo "$A"',
    )
    assert line.count("\n") == 1
    shown = run(*cluster(kind == "sqsh"), "APPTAINER_USERNS=1", "script", "-qec", line, os.devnull, timeout=60)
    assert "staged$B" in shown.stdout


def test_it_requests_only_what_was_asked_for(empty):
    assert directives(job(empty["sqsh"], "--", "true")) == ["--signal=B:URG@120", "--open-mode=append"]
    options = ["--gpus", "a100:2", "--mem=4G", "-Aproject", "--exclusive", "--qos", "high", "--signal", "TERM@5"]
    asked = ["--mem=4G", "--gpus=a100:2", "-A project", "--exclusive", "--qos=high", "--signal=TERM@5"]
    assert directives(job(empty["sqsh"], *options, "--", "true")) == ["--open-mode=append", *asked]


@pytest.mark.parametrize(
    ("options", "added"),
    [
        (["--nodes=2", "--ntasks=8", "--gpus=8"], ["--ntasks-per-node=4", "--gpus-per-node=4"]),
        (["--nodes=2", "--gpus=a100:8"], ["--gpus-per-node=a100:4"]),
        (["--nodes=2", "--ntasks=3"], []),
        (["--nodes=2-4", "--ntasks=8"], []),
        (["--nodes=2", "--ntasks=8", "--distribution=cyclic"], []),
    ],
)
def test_tasks_and_gpus_are_split_evenly_where_they_divide(empty, options, added):
    assert [line for line in directives(job(empty["sif"], *options, "--", "true")) if "-per-node" in line] == added


def test_it_says_when_sbatch_would_prefer_a_variable(empty):
    argv = ["job", empty["sif"], "--account=mine", "--time=5", "--", "true"]
    assert "env -u SBATCH_ACCOUNT" in imgbuild(*argv, env={"SBATCH_ACCOUNT": "other"}).stderr
    assert not imgbuild(*argv, env={"SBATCH_ACCOUNT": "mine", "SBATCH_QOS": "low"}).stderr


@pytest.mark.parametrize("variable", ["LD_LIBRARY_PATH=/opt/openmpi/lib:/usr/lib", ""])
def test_it_finds_every_mpi_that_doctor_finds(variable):
    write("root/opt/openmpi/lib/libmpi.so.40", "")
    write("root/etc/environment", variable)
    run("mksquashfs", "root", "a.sqsh")
    assert "--mpi=pmix" in imgbuild("doctor", "a.sqsh", status=None).stdout
    assert imgbuild_json("job", "a.sqsh", "--ntasks=2", "--interactive")["mpi"] == "pmix"


@pytest.mark.parametrize("compression", ["gzip", "lzo", "zstd"])
@pytest.mark.parametrize(("library", "mpi"), [("libmpi.so.40", "pmix"), ("libmpich.so.12", "pmi2"), ("libc.so", None)])
def test_it_finds_the_mpi_in_somebody_elses_file(compression, library, mpi):
    for name in [library, *(f"lib{number}.so" for number in range(900))]:
        write(f"root/usr/lib/x86_64-linux-gnu/{name}", "")
    write("root/etc/environment", f"NOISE={os.urandom(100_000).hex()}\nNVIDIA_DRIVER_CAPABILITIES=all\n")
    run("mksquashfs", "root", "a.sqsh", "-comp", compression, "-always-use-fragments")
    made = json.loads(job("a.sqsh", "--gpus=1", "--json", "--", "true"))
    assert made["mpi"] == mpi and "\nlaunch_sets_capabilities=yes\n" in made["script"]


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["--mpi=pmix", "--", "solver"], "starts with --mpi pmi2"),
        (["--", "mpiexec", "-n", "2", "solver"], "its own mpiexec"),
        (["--mpi=pmix", "--", "/opt/launchers/mpich.sh", "solver"], None),
        (["--mpi=none", "--", "solver"], None),
        (["--", "solver"], None),
    ],
)
def test_it_warns_of_tasks_that_would_not_form_one_world(argv, words):
    write("root/usr/lib/x86_64-linux-gnu/libmpich.so.12", "")
    run("mksquashfs", "root", "a.sqsh")
    said = imgbuild("job", "a.sqsh", "--ntasks=2", *argv).stderr
    assert words in said if words else not said


def test_an_image_that_cannot_be_read_needs_mpi_only_for_several_tasks():
    absent = f"127.0.0.1:{free_port()}/app"
    assert "Say which MPI" in imgbuild("job", absent, "--ntasks=2", "--", "true", status=1).stderr
    assert "\nlaunch_mpi=pmix\n" in job(absent, "--ntasks=2", "--mpi=pmix", "--", "true") and job(absent, "--", "true")


def test_a_reference_is_spelled_for_each_runtime_and_read_from_its_registry(registry):
    layout("image", [[entry("a=1")]], {"Labels": {"imgbuild.srun-mpi": "pmix"}})
    run("skopeo", "copy", "--dest-tls-verify=false", "oci:image", f"docker://{registry}/job/app:1")
    assert f"\nlaunch_image='{registry}#job/app:1'\nlaunch_mpi=pmix\n" in job(f"{registry}/job/app:1", "--", "true")
    script = job(f"{registry}#job/app:1", "--runtime=apptainer", "--", "true")
    assert f"\nlaunch_image=docker://{registry}/job/app:1\n" in script


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["--", "true"], "IMAGE"),
        (["--variant", "mpich", "--", "true"], "job takes no --variant"),
        (["a.sif"], "say what to run"),
        (["a.sif", "mpi-selftest"], "The command goes after --"),
        (["absent.sif", "--", "true"], 'no file "absent.sif"'),
        (["localhost/hpc:mpich", "--", "true"], "in no registry"),
        (["cut.sif", "--", "true"], "truncated or damaged"),
        (["a.sif", "--runtime=pyxis", "--", "true"], "cannot run a SIF"),
        (["a.sif", "--scheduler=condor", "--", "true"], 'Did you mean "htcondor"'),
        (["a.sif", "--time=2h", "--", "true"], "--time takes"),
        (["a.sif", "--comment=a\nrm x", "--", "true"], "line break"),
        (["a.sif", "--bind=/a,/b", "--", "true"], "once for each directory"),
        (["a.sif", "--bind=/a:../b", "--", "true"], "inside the working directory"),
        (["a.sif", "--bind=/a:/tmp_log/", "--", "true"], "the job itself mounts"),
        (["a.sif", "--env-file=absent", "--", "true"], "cannot read absent"),
        (["a.sif", "--env=1A=b", "--", "true"], "--env takes"),
        (["a.sif", "--scheduler=htcondor", "--ntasks=2", "--", "true"], "one task on one node"),
    ],
)
def test_bad_usage_is_named(empty, argv, words):
    write("cut.sif", Path(shutil.copy(empty["sif"], "a.sif")).read_bytes()[:100_000])
    failed = imgbuild("job", *argv, status=None)
    assert failed.returncode in (1, 2) and words in failed.stderr and not failed.stdout


def test_htcondor_accepts_the_submit_file(small, work):
    write("my data/f", "staged ")
    options = [
        "--stage",
        "my data",
        "--results",
        "the results",
        "--cpus-per-task=2",
        "--mem=4G",
        "--request-disk",
        "1G",
    ]
    command = ["echo", *AWKWARD, "last\\"]
    ad = condor_ad(job(small["sif"], "--scheduler=htcondor", *options, '+Project="a b"', "--", *command))
    asked = [ad[name] for name in ("RequestCpus", "RequestMemory", "RequestDisk", "Project", "Iwd", "TransferOutput")]
    assert asked == [2, 4096, 1 << 20, "a b", str(work), "the results"] and "RequestGPUs" not in ad


def test_htcondor_gets_gpus_and_a_directory_under_scratch(small, work):
    ad = condor_ad(job(small["sif"], "--scheduler=htcondor", "--gpus=2", "--", "true", env={"SCRATCH": work}))
    assert (ad["RequestGPUs"], ad["Iwd"], ad["TransferOutput"]) == (2, str(work), "job-1.0")


def condor_ad(text):
    """The job as condor_submit would queue it. It has no network here, and so looks for no pool."""
    words = [TOOLS / "htcondor/bin/condor_submit", "-dry-run", "ad", write("job.sub", text.encode())]
    run(*OWN_LOOPBACK, *words, env={"CONDOR_CONFIG": write("pool", "NETWORK_INTERFACE = 127.0.0.1").absolute()})
    pairs = re.findall(r'(?m)^(\w+) ?= ?(".*"|\d+)$', Path("ad").read_text())
    return {name: value[1:-1].replace('\\"', '"') if value[0] == '"' else int(value) for name, value in pairs}
