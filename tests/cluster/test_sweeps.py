"""Sweeps and training jobs, and what a job finds out on its node."""

import os
import re
from pathlib import Path

import pytest

from testbed.layouts import entry, layout
from testbed.machine import TOOLS, USER, imgbuild, imgbuild_command, imgbuild_json, new_directory, run, write
from testbed.services import docker_registry, wait_until
from testbed.slurm import RUNTIMES, needs_pyxis, submit, wait_for_queue

pytestmark = pytest.mark.usefixtures("work")


@pytest.fixture
def make(busybox_root):
    """Gives `make(text)`, which writes app.sif and app.sqsh with that text in /text, and returns the image's ID."""
    root = run("tar", "-C", busybox_root, "-cf", "-", ".", text=False).stdout

    def make(text="text"):
        run("rm", "-rf", "layout")
        layout(
            "layout",
            [root, [entry("text", text.encode()), "kit/cache/"]],
            {"Labels": {"imgbuild.writable": "/kit/cache"}},
        )
        return imgbuild_json("convert", "layout", "--sif", "app.sif", "--sqsh", "app.sqsh")["digest"]

    return make


def job(*argv):
    return imgbuild("job", *argv).stdout


def sweep(cluster, script, *options):
    """Submit, and return the job's number. The logs have their default names."""
    return run(*cluster(), "APPTAINER_USERNS=1", "sbatch", "--parsable", *options, typed=script).stdout.strip()


WAIT = 'cat /text; echo; touch started; until [ -e go ]; do sleep 0.1; done; echo "$ARRAY_TASK_ID" >/tmp_log/seed'


def test_a_rebuild_during_a_sweep_changes_no_task_and_each_has_its_results(cluster, make):
    first = make("first")
    number = sweep(cluster, job("app.sif", "--array=0-2%1", "--", "sh", "-c", WAIT))
    wait_until(Path("started").exists, "the first task")
    assert make("second") != first
    write("go", "")
    wait_for_queue(cluster)
    for task in range(3):
        log = Path(f"slurm-{number}_{task}.out").read_text()
        assert "first\n" in log and f"the image ID is {first}" in log
        assert Path(f"job-{number}_{task}/seed").read_text() == f"{task}\n"
    assert not list(Path().glob(".imgbuild-*"))


def test_an_image_that_is_overwritten_in_place_stops_the_sweep(cluster, make):
    make("first")
    number = sweep(cluster, job("app.sif", "--", "sh", "-c", WAIT), "--array=0-1%1")
    wait_until(Path("started").exists, "the first task")
    run("cp", "app.sqsh", "app.sif")
    write("go", "")
    wait_for_queue(cluster)
    assert "overwritten in place" in Path(f"slurm-{number}_1.out").read_text()


def test_a_sweep_runs_the_digest_that_a_tag_had(cluster, make):
    with docker_registry(inside=cluster()) as registry:
        push = [*cluster(), "skopeo", "copy", "--dest-tls-verify=false", "oci:layout", f"docker://{registry}/app:1"]
        make("first")
        run(*push)
        argv = ["job", f"{registry}/app:1", "--runtime=apptainer", "--array=0", "--", "cat", "/text"]
        script = run(*cluster(), *imgbuild_command(), *argv).stdout
        make("second")
        run(*push)
        number = sweep(cluster, script)
        wait_for_queue(cluster)
    assert "first" in Path(f"slurm-{number}_0.out").read_text()


@pytest.mark.parametrize(("given", "made"), [("out", "out/job-{}_4"), ("out/%A/seed-%2a", "out/{}/seed-04")])
def test_named_results_have_a_directory_for_each_task(cluster, make, given, made, monkeypatch):
    Path("100%a").mkdir()
    monkeypatch.chdir("100%a")
    make()
    number = sweep(cluster, job("app.sif", "--array=4", "--results", given, "--", "touch", "/tmp_log/f"))
    wait_for_queue(cluster)
    assert Path(made.format(number), "f").exists()


def test_a_variable_that_stays_text_gets_a_warning_whose_advice_works(cluster, make):
    make()
    done = imgbuild("job", "app.sif", "--array=7", "--", "echo", "--seed=$SLURM_ARRAY_TASK_ID", "$HOME it's")
    advised = run("sh", "-c", f'printf "%s\\0" {done.stderr.partition("write: --")[2]}').stdout.split("\0")[:-1]
    again = imgbuild("job", "app.sif", "--array=7", "--", *advised)
    logs = [f"slurm-{sweep(cluster, script)}_7.out" for script in (done.stdout, again.stdout)]
    wait_for_queue(cluster)
    assert "--seed=$SLURM_ARRAY_TASK_ID $HOME it's\n" in Path(logs[0]).read_text()
    assert "--seed=7 $HOME it's\n" in Path(logs[1]).read_text() and not again.stderr


@pytest.mark.parametrize("kind", RUNTIMES)
def test_each_task_gets_the_variables_of_torch_distributed_unless_they_are_set(cluster, make, kind):
    make()
    show = ["sh", "-c", 'echo "task $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR $MASTER_PORT"']
    written = imgbuild("job", f"app.{kind}", "--nodes=2", "--ntasks=4", "--", *show)
    done = submit(cluster, written.stdout, user=True)
    found = sorted(line.split()[1:] for line in done.output.splitlines() if line.startswith("task"))
    assert found == [[str(rank), str(rank % 2), "4", "one", found[0][4]] for rank in range(4)], done.output
    assert 1024 < int(found[0][4]) < 32768 and not written.stderr
    script = job(f"app.{kind}", "--ntasks=2", "--env=MASTER_PORT=1234", "--setup=export MASTER_ADDR=mine", "--", *show)
    assert " 2 mine 1234\n" in submit(cluster, script, user=True).output


def test_a_failing_setup_line_stops_the_job(cluster, make):
    make()
    done = submit(cluster, job("app.sif", "--setup", "module load absent", "--", "echo", "ran"))
    assert done.status == 1 and "--setup failed: module load absent" in done.output and "ran\n" not in done.output


def test_a_setup_line_that_exports_everything_does_not_export_the_scripts_own(cluster, make):
    make()
    done = submit(cluster, job("app.sif", "--setup", "set -a; A=given", "--", "env"))
    assert "A=given\n" in done.output and "job_work=" not in done.output


def test_a_node_copies_an_image_once_and_keeps_only_a_few(cluster, make, work):
    (node := work / "node").mkdir()

    def inode_seen(text):
        done = submit(
            cluster,
            job("app.sif", "--bind", node, "--", "sh", "-c", f"cat /text; stat -c ' %i' {node}/job-*/image"),
            env=[f"TMPDIR={node}"],
        )
        return re.search(rf"{text} (\d+)", done.output)[1]

    make("0")
    copy = inode_seen("0")
    assert [str(path.stat().st_ino) for path in node.glob("*/[0-9]*")] == [copy] == [inode_seen("0")]
    for text in "123":
        make(text)
        inode_seen(text)
    assert len(list(node.glob("*/[0-9]*"))) == 3


def test_a_store_that_another_user_has_planted_is_not_used(cluster, make, work):
    make()
    (node := work / "node").mkdir()
    node.chmod(0o1777)
    (planted := node / f"imgbuild-images-{run('id', '-u', USER).stdout.strip()}").mkdir()
    planted.chmod(0o777)
    done = submit(cluster, job("app.sif", "--", "true"), user=True, env=[f"TMPDIR={node}"])
    assert done.status == 0 and not list(planted.iterdir())


@pytest.mark.parametrize("kind", RUNTIMES)
def test_caches_are_carried_from_job_to_job_and_used_on_the_node(centre, make, kind, work):
    make()
    caches = '"$CUDA_CACHE_PATH" "$WARP_CACHE_PATH" "$MESA_SHADER_CACHE_DIR" "$__GL_SHADER_DISK_CACHE_PATH" /kit/cache'
    script = f'for d in {caches}; do echo x >>"$d/f"; echo "seen $(wc -l <"$d/f") $(stat -fc %T "$d")"; done'
    text = job(f"app.{kind}", "--keep-caches", "--", "sh", "-c", script)
    for count in (1, 2):
        # Only the nodes' own /tmp is a tmpfs.
        assert submit(centre, text, user=True, env=[f"SCRATCH={work}"]).output.count(f"seen {count} tmpfs") == 5
    next(work.glob("imgbuild-caches/*")).write_text("damaged" * 999)
    done = submit(centre, text, user=True, env=[f"SCRATCH={work}"])
    assert done.output.count("seen 1 tmpfs") == 5 and "the caches start empty" in done.output


def recording(name):
    """A PATH on which this program is a stand-in that prints its arguments and the variables for NVIDIA's hook."""
    directory = new_directory("programs")
    write(directory / name, '#!/bin/sh\necho "stand-in $1 $NVIDIA_VISIBLE_DEVICES $* "\n', 0o755)
    return f"PATH={directory}:{os.environ['PATH']}"


@pytest.mark.parametrize(
    ("options", "env", "flag"),
    [([], [], None), (["--gpus=1"], [], "--nv"), (["--gpus=1"], ["ROCR_VISIBLE_DEVICES=0"], "--rocm")],
)
def test_the_node_decides_on_the_gpu(centre, make, options, env, flag):
    make()
    said = submit(centre, job("app.sif", "--", "true"), *options, env=[*env, recording("apptainer")]).output
    assert [found for found in ("--nv", "--rocm") if f" {found} " in said] == ([flag] if flag else []), said


@needs_pyxis
def test_under_pyxis_only_a_job_with_an_nvidia_gpu_turns_the_hook_on(centre, make):
    """This machine has none of NVIDIA's tools, so the hook fails whenever it is on."""
    make()
    script = job("app.sqsh", "--", "true")
    assert "nvidia-container-cli" in submit(centre, script, "--gpus=1", user=True).output
    assert submit(centre, script, "--gpus=1", user=True, env=["ROCR_VISIBLE_DEVICES=0"]).status == 0
    assert submit(centre, script, user=True).status == 0


@pytest.mark.parametrize(
    ("options", "env", "flag"),
    [([], [], ""), (["--gpus=1"], [], "--nv"), (["--gpus=1"], ["ROCR_VISIBLE_DEVICES=0"], "--rocm")],
)
def test_so_it_does_in_an_interactive_job(centre, make, options, env, flag):
    make()
    line = job("app.sif", "--interactive", *options)
    said = run(*centre(), *env, recording("apptainer"), "script", "-qec", line, os.devnull, timeout=60).stdout
    assert "stand-in exec" in said and "".join(found for found in ("--nv", "--rocm") if f" {found} " in said) == flag


def test_local_rank_names_a_gpu_that_the_task_has(centre, make):
    make()
    show = ["sh", "-c", 'echo "task $RANK $LOCAL_RANK $CUDA_VISIBLE_DEVICES"']
    done = submit(centre, job("app.sif", "--gpus=1", "--ntasks-per-gpu=2", "--", *show))
    assert sorted(re.findall(r"task \d.*", done.output)) == ["task 0 0 0", "task 1 0 0"], done.output


@pytest.mark.parametrize("kind", RUNTIMES)
def test_where_tmp_is_ram_the_image_and_the_data_are_used_in_place(centre, make, kind):
    make()
    write("data/f", "staged")
    script = job(
        f"app.{kind}",
        "--stage=data",
        "--bind=/tmp:/node",
        "--",
        "sh",
        "-c",
        "stat -c 'inode %i' /dataset/f; find /node/job-* /node/imgbuild-images-* -size +500k",
    )
    done = submit(centre, script, user=True)
    assert f"inode {Path('data/f').stat().st_ino}\n" in done.output and not re.search(r"(?m)^/node/", done.output), (
        done.output
    )


def test_where_a_user_may_not_mount_images_they_are_unpacked(cluster, make):
    make("unpacked")
    script = job("app.sif", "--", "cat", "/text")
    # A stand-in for srun starts the tasks on this machine, whose /dev/fuse is not the nodes'.
    srun = '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nSLURM_NODEID=0 SLURMD_NODENAME=here exec "$@"\n'
    path = f"PATH={write('bin/srun', srun, 0o755).parent.absolute()}:/usr/bin:/bin:{TOOLS}/bin"
    done = run(*cluster(True), path, "SLURM_TMPDIR=/tmp", "salloc", "--ntasks=1", "bash", write("job", script.encode()))
    # Left to itself, Apptainer would unpack it again for every task, and say so.
    assert done.stdout == "unpacked" and "temporary sandbox" not in done.stderr and "every task" not in done.stderr


def test_singularity_pulls_onto_the_node_and_runs_the_interactive_line(cluster, make, work):
    make("pulled")
    env = [f"PATH=/usr/bin:/bin:{TOOLS}/singularity/bin", f"HOME={work}/home", "SINGULARITY_USERNS=1"]
    with docker_registry(inside=cluster()) as registry:
        run(*cluster(), "skopeo", "copy", "--dest-tls-verify=false", "oci:layout", f"docker://{registry}/app:1")
        done = submit(
            cluster, job(f"{registry}/app:1", "--runtime=apptainer", "--", "cat", "/text"), user=True, env=env
        )
    assert "pulled" in done.output and not list(work.glob("home/.singularity/cache/*/*")), done.output
    line = job("app.sif", "--interactive", "--", "cat", "/text")
    assert "pulled" in run(*cluster(True), *env, "script", "-qec", line, os.devnull, timeout=60).stdout


def test_a_missing_mpi_is_mentioned_only_with_a_sign_of_one():
    write("root/opt/intel-mpi/lib/libmpi.so.99", "")
    run("mksquashfs", "root", "mpi.sqsh")
    write("plain/opt/compiler/bin/train", "")
    run("mksquashfs", "plain", "plain.sqsh")
    assert "no MPI was found" in imgbuild("job", "mpi.sqsh", "--ntasks=2", "--", "solver").stderr
    assert "no MPI was found" in imgbuild("job", "plain.sqsh", "--ntasks=2", "--", "./mpi_solver").stderr
    assert not imgbuild("job", "plain.sqsh", "--ntasks=2", "--", "train", "--compile").stderr


ALL_REDUCE = """
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.tensor([dist.get_rank() + 1.0])
    dist.all_reduce(total)
    print(f"rank {dist.get_rank()} of {dist.get_world_size()} has {total.item()}\\n", end="")
    dist.destroy_process_group()
"""


@pytest.mark.heavy
def test_two_nodes_run_an_all_reduce(cluster, debian):
    # Debian's PyTorch is built without libuv, which its torchrun needs too. The nodes have only loopback.
    steps = "[packages: [python3-torch], env: {USE_LIBUV: 0, GLOO_SOCKET_IFNAME: lo}]"
    write("imgbuild.yaml", f"name: torch\nbase: {debian}\nsteps: {steps}")
    imgbuild("build", "--engine=docker", "--format=sif", timeout=3600)
    write("reduce.py", ALL_REDUCE)
    done = submit(cluster, job("out/torch-latest.sif", "--nodes=2", "--time=2", "--", "python3", "reduce.py"))
    totals = sorted(re.findall(r"rank \d of 2 has .*", done.output))
    assert totals == ["rank 0 of 2 has 3.0", "rank 1 of 2 has 3.0"], done.output
