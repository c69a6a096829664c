"""/opt/launchers, and the adapter between Debian's MPICH and PMIx, under a real Slurm."""

import signal
import subprocess

import pytest

from testbed.catalog import TWO_RANKS, leftovers, ranks
from testbed.machine import run, spawn, write
from testbed.runtimes import apptainer, docker_run
from testbed.site_mpi import compiled
from testbed.slurm import needs_pyxis, srun

PINGPONG = ("/opt/launchers/imb.sh", "IMB_MPI1", "PingPong", "-iter", "5")
MPICH = "/opt/launchers/mpich.sh"
# Calls MPI by upstream's library name, with no header. The number is MPICH's MPI_COMM_WORLD.
FAULTY = """
#include <dlfcn.h>
#include <stdlib.h>
#define CALL(name) ((int (*)(long, long))dlsym(mpi, name))
int main(int argc, char **argv) {
    void *mpi = dlopen("libmpi.so.12", RTLD_NOW | RTLD_GLOBAL);
    CALL("MPI_Init")(0, 0);
    if (*getenv("PMI_RANK") == '1') *argv[1] == 'a' ? CALL("MPI_Abort")(0x44000000, 7) : _Exit(9);
    return CALL("MPI_Barrier")(0x44000000, 0);
}
"""


@pytest.fixture(scope="module")
def mpich(bundled):
    return bundled("mpich")


@pytest.mark.parametrize("mpi", ["pmix", "pmi2"])
def test_pingpong_has_two_processes(cluster, mpich, mpi):
    table = srun(cluster, mpich["sif"], *PINGPONG, mpi=mpi).stdout
    assert table.count("# #processes = 2") == 1 and "4194304" in table


@needs_pyxis
@pytest.mark.parametrize("mpi", ["pmix", "pmi2"])
def test_pingpong_has_two_processes_under_pyxis(cluster, mpich, mpi):
    table = run(*cluster(user=True), "srun", "-n2", f"--mpi={mpi}", f"--container-image={mpich['sqsh']}", *PINGPONG)
    assert table.stdout.count("# #processes = 2") == 1


def test_a_launcher_without_a_usable_mpi_flag_names_the_right_one(cluster, mpich, bundled):
    failed = srun(cluster, mpich["sif"], *PINGPONG, mpi="none", status=1)
    assert "give srun --mpi=pmix or --mpi=pmi2" in failed.stderr and not failed.stdout
    failed = srun(cluster, bundled("openmpi")["sif"], "/opt/launchers/openmpi.sh", "mpi-selftest", mpi="pmi2", status=1)
    assert "give srun --mpi=pmix\n" in failed.stderr and not failed.stdout


def test_the_adapter_joins_ranks_on_two_nodes(cluster, mpich):
    output = srun(cluster, mpich["sif"], MPICH, "mpi-selftest", options=["--nodes=2", "--ntasks=4"]).stdout
    assert ranks(output) == [f"rank {rank} of 4" for rank in range(4)]


def test_the_adapter_passes_on_arguments_and_the_exit_status(cluster, mpich):
    done = srun(cluster, mpich["sif"], MPICH, "sh", "-c", 'mpi-selftest && echo "$0" && exit 5', "a 'b'", status=5)
    assert ranks(done.stdout) == TWO_RANKS and done.stdout.count("a 'b'\n") == 2
    assert "cannot run nothing" in srun(cluster, mpich["sif"], MPICH, "nothing", status=127).stderr


@pytest.mark.parametrize(("fault", "status"), [("abort", 7), ("crash", 9)])
def test_one_rank_that_fails_ends_the_job_with_its_status(cluster, mpich, fault, status, work):
    srun(cluster, mpich["sif"], MPICH, compiled("faulty", FAULTY, "-ldl"), fault, status=status)


def test_the_adapter_passes_on_a_signal(cluster, mpich):
    script = 'trap "exit 6" USR1; echo $PPID; sleep 60 >/dev/null 2>&1 & wait'
    words = [
        "srun",
        "--mpi=pmix",
        "-n1",
        "apptainer",
        "-s",
        "exec",
        "--userns",
        mpich["sif"],
        MPICH,
        "sh",
        "-c",
        script,
    ]
    with spawn(*cluster(), *words, stdout=subprocess.PIPE) as job:
        adapter = int(job.stdout.readline())
        assert run("ps", "-o", "comm=", adapter).stdout == "pmi-to-pmix\n"
        run("kill", f"-{signal.SIGUSR1:d}", adapter)
        assert job.wait(60) == 6


def test_a_benchmark_that_is_started_once_starts_its_own_ranks(cluster, mpich):
    assert "#processes = 2" in srun(cluster, mpich["sif"], *PINGPONG, options=["-n1", "-c2"]).stdout
    assert (
        "#processes = 2"
        in docker_run(mpich["image"], "/opt/launchers/imb.sh", "--mpich", "IMB-MPI1", *PINGPONG[2:]).stdout
    )


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["osu.sh", "osu_bibw"], "no OSU benchmark osu_bibw. imgbuild's variants mpich-pmix and hpcx have OSU"),
        (["imb.sh", "--hpcx", "IMB-MPI1"], "no hpcx; imgbuild's variant hpcx has it"),
        (["openmpi.sh", "true"], "no openmpi"),
    ],
)
def test_what_the_image_lacks_is_named(mpich, command, words):
    assert words in docker_run(mpich["image"], f"/opt/launchers/{command[0]}", *command[1:], status=1).stderr


@pytest.mark.parametrize("variant", ["mpich", "openmpi"])
def test_the_module_loads_in_a_plain_script_and_its_mpiexec_works_inside_a_job(cluster, bundled, variant, work):
    built = bundled(variant)
    script = write(work / "script", f"#!/bin/bash\nmodule load mpi/{variant} && mpiexec -n 2 mpi-selftest", 0o755)
    assert ranks(srun(cluster, built["sif"], script, mpi="none", options=["-n1", "-c2"]).stdout) == TWO_RANKS
    assert "--ib-dev" in apptainer("exec", built["sif"], "ibv_devinfo", "--help", status=None).stdout
    assert leftovers(built["sqsh"]) == []
