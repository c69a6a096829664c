"""`imgbuild module`: a colleague runs the image's programs, with no imgbuild."""

import os
import shutil
from pathlib import Path

import pytest

from testbed.catalog import TWO_RANKS, ranks
from testbed.machine import TOOLS, WITH_FUSE, imgbuild, imgbuild_json, new_directory, run, write
from testbed.runtimes import docker_run, needs_enroot

pytestmark = pytest.mark.usefixtures("work")


@pytest.mark.parametrize("runtime", ["apptainer", pytest.param("enroot", marks=needs_enroot)])
def test_a_wrapper_behaves_like_a_plain_command_also_after_a_move(cluster, small, runtime):
    umask = os.umask(0o077)
    try:
        imgbuild("module", small["sqsh"], "--output=first", "sh", "cat")
    finally:
        os.umask(umask)
    tools = shutil.move("first", new_directory("shared") / "now moved")
    write("here", "relative ")
    far = write(new_directory("data") / "a b", "absolute ")
    path = "PATH=/usr/bin:/bin:" + (
        f"{TOOLS}/bin" if runtime == "apptainer" else str(Path(shutil.which("enroot")).parent)
    )
    colleague = [*WITH_FUSE, *cluster(True), path, "PYTHONPATH=/usr/lib", "name=it's $mine"]
    assert run(*colleague, tools / "bin/cat", "here", far, "-", typed="typed").stdout == "relative absolute typed"
    script = 'echo "$name [$PYTHONPATH] $B $0" >made; exit 7'
    run(*colleague, tools / "bin/sh", "-c", script, "a 'b'", status=7)
    assert Path("made").read_text() == "it's $mine [] image a 'b'\n"


def test_the_modulefile_loads_and_its_mpi_program_runs_under_srun(cluster, bundled, work):
    built = bundled("mpich")
    written = imgbuild_json("module", built["sif"], "--output=tools", "--name=tools/1.0", "mpi-selftest")
    load = f"module use {work}/tools/modulefiles && module load tools && type -p mpi-selftest && echo $SLURM_MPI_TYPE"
    shown = docker_run(
        built["image"], "bash", "-c", f"PATH=/usr/bin; {load}", options=[f"--volume={work}:{work}"]
    ).stdout
    assert shown.split() == [written["wrappers"][0], "pmi2"]
    srun = [*cluster(True), "SLURM_MPI_TYPE=pmi2", "srun", "--nodes=2", "--ntasks=2"]
    assert ranks(run(*srun, written["wrappers"][0]).stdout) == TWO_RANKS
    assert "Give srun --mpi=pmi2" in run(*srun, "--mpi=none", written["wrappers"][0], status=1).stderr


def test_a_second_module_replaces_the_first_and_no_file_of_the_users(small):
    imgbuild("module", small["sif"], "--output=tools", "cat", "ls")
    write("tools/bin/sed", "mine")
    imgbuild("module", small["sif"], "--output=tools", "/bin/cat")
    assert sorted(path.name for path in Path("tools/bin").iterdir()) == ["cat", "sed"]
    assert "imgbuild has not written it" in imgbuild("module", small["sif"], "--output=tools", "sed", status=2).stderr
    assert 'no program "absent"' in imgbuild("module", small["sif"], "--output=new", "absent", status=2).stderr
    assert Path("tools/bin/sed").read_text() == "mine" and not Path("new").exists()
