"""Every bundled variant and general block, built and run. Vendors' payloads are the stand-ins of testbed/vendors.py."""

import hashlib
from pathlib import Path

import pytest
import yaml

from testbed.catalog import TWO_RANKS, complaints, leftovers, ranks
from testbed.machine import CHECKOUT, imgbuild, imgbuild_json, new_directory, write
from testbed.runtimes import apptainer, docker_config, docker_run
from testbed.slurm import srun, submit
from testbed.vendors import PARAVIEW_PROGRAMS, isaac_sim_base, isaaclab_wheels, library, package_index

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("work", "pruned_afterwards")]
MPIS = {"mpich": ["mpich"], "openmpi": ["openmpi"], "mpich-pmix": ["mpich"], "hpcx": ["hpcx"]}
MPIS["mpich-hpcx"] = ["mpich", "hpcx"]


@pytest.mark.parametrize("gl", ["", "-glvnd", "-osmesa"])
@pytest.mark.parametrize("mpi", MPIS)
def test_an_mpi_variant_forms_one_world_and_renders(cluster, bundled, mpi, gl):
    built, native = bundled(mpi + gl), "pmi2" if mpi == "mpich" else "pmix"
    for name in MPIS[mpi]:
        assert ranks(srun(cluster, built["sif"], f"/opt/launchers/{name}.sh", "mpi-selftest").stdout) == TWO_RANKS
        loading = ["bash", "-c", f"module load mpi/{name} && exec mpi-selftest"]
        assert ranks(srun(cluster, built["sif"], *loading, mpi=native).stdout) == TWO_RANKS
    script = imgbuild("job", built["sif"], "--ntasks=2", "--", "mpi-selftest").stdout
    assert ranks(submit(cluster, script).output) == TWO_RANKS
    assert not gl or "llvmpipe" in apptainer("exec", built["sif"], "gl-selftest").stdout
    assert complaints(built["sif"]) == complaints(f"docker-daemon:{built['image']}") == set()
    assert built["gpu"] == (gl == "-glvnd") and leftovers(built["sqsh"]) == []


def test_a_benchmark_runs_on_each_mpi_or_on_the_chosen_one(cluster, bundled):
    sif = bundled("mpich-hpcx")["sif"]
    for launcher, name in (("osu.sh", "osu_bibw"), ("imb.sh", "IMB_MPI1")):
        both = srun(cluster, sif, f"/opt/launchers/{launcher}", name, "a b").stdout.splitlines()
        assert [line.split("/")[3] for line in both if line.endswith("[a b] on 2 ranks")] == ["mpich", "hpcx"]
        assert srun(cluster, sif, f"/opt/launchers/{launcher}", "--hpcx", name).stdout.count("/opt/mpi/") == 1
    assert "srun --mpi=pmix" in apptainer("exec", sif, "/opt/launchers/osu.sh", "--mpich", "osu_bibw", status=1).stderr


def test_hpcx_is_loaded_as_by_its_own_script_and_its_plain_osu_is_chosen(bundled):
    image, shown = bundled("hpcx")["image"], ["printenv", "OPAL_PREFIX", "PMIX_INSTALL_PREFIX"]
    assert docker_run(image, *shown).stdout == docker_run(image, "/opt/launchers/hpcx.sh", *shown).stdout
    assert "/osu-micro-benchmarks/osu_bibw [] on 2" in docker_run(image, "/opt/launchers/osu.sh", "osu_bibw").stdout


@pytest.mark.parametrize("mpi", ["mpich", "openmpi", "hpcx"])
def test_osu_can_be_added_to_any_mpi(cluster, bundled, mpi):
    built = bundled(mpi, "--set=osu=true")
    output = srun(cluster, built["sif"], "/opt/launchers/osu.sh", "osu_bibw").stdout
    assert f"/opt/mpi/{mpi}/benchmarks/" in output and "on 2 ranks" in output and leftovers(built["sqsh"]) == []


@pytest.mark.parametrize(
    ("setting", "options"),
    [
        ("device=libfabric", {"--with-device=ch4:ofi", "--with-libfabric=/usr", "--without-cuda"}),
        ("cuda=true", {"--with-ucx=embedded", "--with-cuda=/usr/local/cuda", "--with-cuda-sm=80,86,89,90,100,120"}),
    ],
)
def test_the_source_build_takes_a_device_and_cuda(cluster, bundled, work, setting, options):
    built = bundled("mpich-pmix", f"--set={setting}")
    given = docker_run(built["image"], "cat", "/opt/mpi/mpich/lib/options").stdout.split()
    assert {*options, "--with-pmi=pmix", "--with-pm=no"} <= set(given)
    # The node brings the driver. A stub that was left in the image could hide it.
    assert docker_run(built["image"], "find", "/", "-xdev", "-name", "libcuda.so*").stdout == ""
    library(work, "libcuda.so.1", "int cuInit(unsigned flags) { return 0; }")
    output = srun(cluster, built["sif"], "env", f"LD_LIBRARY_PATH={work}", "mpi-selftest").stdout
    assert ranks(output) == TWO_RANKS and leftovers(built["sqsh"]) == []


@pytest.mark.parametrize(("variant", "window"), [("pv-egl", "vtkEGL"), ("pv-osmesa", "vtkOSOpenGL")])
def test_kitwares_paraview_takes_the_images_mpich(cluster, bundled, variant, window):
    built = bundled(variant)
    output = srun(cluster, built["sif"], "pvbatch", "script.py").stdout
    assert ranks(output) == TWO_RANKS and f"{window}RenderWindow" in output and leftovers(built["sqsh"]) == []
    assert complaints(built["sif"]) == set()


@pytest.mark.parametrize("program", PARAVIEW_PROGRAMS)
def test_kitwares_paraview_gets_system_mpi_once(cluster, bundled, program):
    given = ["--system-mpi", "a b"] if program == "pvbatch" else ["a b"]
    output = srun(cluster, bundled("pv-osmesa")["sif"], program, *given).stdout
    assert ranks(output) == TWO_RANKS and "RenderWindow 1 [a b]" in output


def test_debians_paraview_renders_with_two_ranks(cluster, bundled, work):
    built = bundled("pv-xvfb")
    done = srun(cluster, built["sif"], "pvbatch", "--system-mpi", "/usr/local/share/pv-selftest.py", work / "a.png")
    assert "rendered by 2 ranks" in done.stdout and leftovers(built["sqsh"]) == []
    assert complaints(built["sif"]) == set()
    count = "from matplotlib.image import imread; r, _, b = imread('a.png').T[:3]\n"
    count += "print((r > b + 0.4).sum(), (b > r + 0.4).sum())"
    red, blue = map(int, apptainer("exec", built["sif"], "python3", "-c", count).stdout.split())
    assert min(red, blue) > 5000


@pytest.fixture(scope="module")
def isaaclab(debian):
    """The variant isaaclab, built on a stand-in for Isaac Sim's image."""
    base = isaac_sim_base(debian)
    wheels = isaaclab_wheels(base)
    checksum = hashlib.sha256(wheels["isaaclab-3.0.0-py3-none-any.whl"]).hexdigest()
    options = [f"--recipe={CHECKOUT}/recipes/isaaclab.yaml", "--variant=isaaclab", "--engine=docker", f"--base={base}"]
    options += ["--format=sif", f"--output={new_directory('isaaclab')}"]
    options += ["--set=isaaclab.accept_licence=true", f"--set=isaaclab.sha256={checksum}"]
    with package_index(wheels) as index:
        [built] = imgbuild_json("build", *options, env={"PIP_INDEX_URL": f"http://{index.address}/"})
    return built


def test_isaac_lab_on_a_base_with_isaac_sims_traps(isaaclab):
    built = isaaclab
    config = docker_config(built["image"])
    assert not config["Entrypoint"] and config["Healthcheck"]["Test"] == ["NONE"] and built["gpu"]
    assert complaints(built["sif"]) == set()
    expected = "stand-in isaaclab /opt/isaaclab-venv ['a b']\n"
    assert docker_run(built["image"], "isaaclab", "a b", options=["--user", "1457"]).stdout == expected
    assert apptainer("exec", built["sif"], "python3", "-m", "isaaclab", "a b", user=True).stdout == expected
    shown = apptainer("exec", built["sif"], "printenv", "WARP_CACHE_PATH", "XDG_CACHE_HOME", "CUDA_CACHE_PATH", "TZ")
    assert shown.stdout.split() == [*(f"/tmp/imgbuild-0/{name}" for name in ("warp", "xdg-cache", "cuda")), "UTC"]


def test_isaac_lab_keeps_the_bases_driver_capabilities(isaaclab):
    assert "all" in docker_run(isaaclab["image"], "printenv", "NVIDIA_DRIVER_CAPABILITIES").stdout.strip().split(",")


def test_isaac_lab_has_its_own_packages_and_leaves_isaac_sims_alone(isaaclab):
    image, bundle = isaaclab["image"], "/isaac-sim/exts/{}/pip_prebundle/torch/__init__.py"
    assert '"1.0"' in docker_run(image, "cat", bundle.format("robot")).stdout
    script = "import hydra, isaacsim, torch; print(torch.__version__)"
    assert docker_run(image, "python", "-c", script).stdout == "2.0\n"
    assert "stand-in isaaclab" in docker_run(image, "/isaac-sim/python.sh", "-m", "isaaclab").stdout
    checks = yaml.safe_load((CHECKOUT / "recipes/blocks/isaaclab.yaml").read_text())["checks"]
    [check] = [check["run"] for check in checks if "pip_prebundle" in check["run"]]
    damaged = docker_run(image, "bash", "-ec", f"rm {bundle.format('archive')}; {check}", status=1)
    assert bundle.format("robot") in damaged.stdout


def test_isaac_labs_python_gets_signals_and_gives_its_own_status(isaaclab):
    # Docker signals the container's first process, as Slurm signals a task.
    script = "import os, signal, sys, time; signal.signal(signal.SIGTERM, lambda *_: sys.exit(42)); "
    script += "print(os.environ['LD_LIBRARY_PATH']); os.kill(1, signal.SIGTERM); time.sleep(5)"
    assert docker_run(isaaclab["image"], "python", "-c", script, status=42).stdout == "/isaac-sim/kit\n"


def test_isaac_lab_without_isaac_sim_drops_a_cube(bundled, remote_debian, work):
    built = bundled("isaaclab-slim", "--engine=builtin")
    (work / "home").mkdir()
    output = apptainer("exec", built["sif"], "isaaclab-selftest", options=["--home", work / "home"]).stdout
    assert "fell from 10 m to 5.0" in output and not list((work / "home").iterdir())
    assert complaints(built["sif"]) == set()
    assert leftovers(built["sqsh"]) == []


def built_with(debian, step):
    write("imgbuild.yaml", f"name: block\nbase: {debian}\nsteps: [{step}]")
    [built] = imgbuild_json("build", "--engine", "docker", "--format", "sqsh,sif", timeout=3600)
    assert leftovers(built["sqsh"]) == []
    return lambda *command: apptainer("exec", built["sif"], *command).stdout


def test_the_python_block(debian):
    start = built_with(debian, "{use: python, with: {packages: ['six>=1.16'], build_packages: [gcc], prefix: /opt/v}}")
    assert start("python", "-c", "import six; print(six.__file__)").startswith("/opt/v/")


def test_the_conda_block_is_active_without_a_shell(debian):
    start = built_with(debian, "{use: conda, with: {packages: [python=3.12, proj]}}")
    assert start("python", "--version").startswith("Python 3.12")
    assert start("printenv", "PROJ_DATA") == "/opt/conda/share/proj\n"


def test_the_cuda_block(debian):
    start = built_with(debian, "{use: cuda, with: {architectures: [8.6, 10.0], packages: [cuda-cudart]}}")
    assert "libcudart.so.13" in start("sh", "-c", "LD_PRELOAD=libcudart.so.13 cat /proc/self/maps")
    shown = start("printenv", "CUDAARCHS", "TORCH_CUDA_ARCH_LIST", "NVIDIA_DRIVER_CAPABILITIES")
    assert shown == "86;100\n8.6 10.0+PTX\ncompute,graphics,utility\n"


@pytest.mark.parametrize(
    ("given", "cmake", "torch"),
    [
        ("{}", "80;86;89;90;100;120", "8.0 8.6 8.9 9.0 10.0 12.0+PTX"),
        ("{version: 12.6}", "80;86;89;90", "8.0 8.6 8.9 9.0+PTX"),  # nvcc knows 10.0 and 12.0 from 12.8 on.
        ("{architectures: [8.0, 9.0+PTX]}", "80;90", "8.0 9.0+PTX"),
    ],
)
def test_the_cuda_block_compiles_for_new_gpus_and_keeps_ptx_for_newer_ones(given, cmake, torch):
    write("imgbuild.yaml", f"name: block\nbase: localhost/none\nsteps: [{{use: cuda, with: {given}}}]")
    imgbuild("generate", "--output", "generated")
    dockerfile = Path("generated/latest/Dockerfile").read_text()
    assert f'CUDAARCHS="{cmake}"' in dockerfile and f'TORCH_CUDA_ARCH_LIST="{torch}"' in dockerfile
