"""Every bundled variant and general block, built and run. Vendors' payloads are the stand-ins of testbed/vendors.py."""

import hashlib

import pytest

from testbed.catalog import TWO_RANKS, complaints, leftovers, ranks
from testbed.machine import imgbuild, imgbuild_json, write
from testbed.runtimes import apptainer, docker_config, docker_run
from testbed.services import web_server
from testbed.slurm import srun, submit
from testbed.vendors import isaac_sim_base, isaaclab_wheel

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("work")]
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


@pytest.mark.parametrize("mpi", ["mpich", "openmpi", "hpcx"])
def test_osu_can_be_added_to_any_mpi(cluster, bundled, mpi):
    built = bundled(mpi, "--set=osu=true")
    output = srun(cluster, built["sif"], "/opt/launchers/osu.sh", "osu_bibw").stdout
    assert f"/opt/mpi/{mpi}/benchmarks/" in output and "on 2 ranks" in output and leftovers(built["sqsh"]) == []


@pytest.mark.parametrize(
    ("setting", "options"),
    [
        ("device=libfabric", {"--with-device=ch4:ofi", "--with-libfabric=/usr", "--without-cuda"}),
        ("cuda=true", {"--with-ucx=embedded", "--with-cuda=/usr/local/cuda", "--with-cuda-sm=80,86,89,90"}),
    ],
)
def test_the_source_build_takes_a_device_and_cuda(cluster, bundled, setting, options):
    built = bundled("mpich-pmix", f"--set={setting}")
    given = docker_run(built["image"], "cat", "/opt/mpi/mpich/lib/options").stdout.split()
    assert {*options, "--with-pmi=pmix", "--with-pm=no"} <= set(given)
    assert ranks(srun(cluster, built["sif"], "mpi-selftest").stdout) == TWO_RANKS and leftovers(built["sqsh"]) == []


@pytest.mark.parametrize(("variant", "window"), [("pv-egl", "vtkEGL"), ("pv-osmesa", "vtkOSOpenGL")])
def test_kitwares_paraview_takes_the_images_mpich(cluster, bundled, variant, window):
    built = bundled(variant)
    output = srun(cluster, built["sif"], "pvbatch", "script.py").stdout
    assert ranks(output) == TWO_RANKS and f"{window}RenderWindow" in output and leftovers(built["sqsh"]) == []
    assert complaints(built["sif"]) == set()


def test_debians_paraview_renders_with_two_ranks(cluster, bundled, work):
    built = bundled("pv-xvfb")
    done = srun(cluster, built["sif"], "pvbatch", "--system-mpi", "/usr/local/share/pv-selftest.py", work / "a.png")
    assert "rendered by 2 ranks" in done.stdout and leftovers(built["sqsh"]) == []
    assert complaints(built["sif"]) == set()
    count = "from matplotlib.image import imread; r, _, b = imread('a.png').T[:3]\n"
    count += "print((r > b + 0.4).sum(), (b > r + 0.4).sum())"
    red, blue = map(int, apptainer("exec", built["sif"], "python3", "-c", count).stdout.split())
    assert min(red, blue) > 5000


def test_isaac_lab_on_a_base_with_isaac_sims_traps(debian):
    wheel, name = isaaclab_wheel(), "isaaclab-3.0.0-py3-none-any.whl"
    page = (200, {"Content-Type": "text/html"}, f'<a href="/{name}">{name}</a>'.encode())
    options = ["--variant=isaaclab", "--engine=docker", "--format=sif", f"--base={isaac_sim_base(debian)}"]
    options += ["--set=isaaclab.accept_licence=true", f"--set=isaaclab.sha256={hashlib.sha256(wheel).hexdigest()}"]
    with web_server(lambda request: (200, {}, wheel) if name in request.path else page) as index:
        [built] = imgbuild_json("build", *options, env={"PIP_INDEX_URL": f"http://{index.address}/"})
    config = docker_config(built["image"])
    assert not config["Entrypoint"] and config["Healthcheck"]["Test"] == ["NONE"] and built["gpu"]
    assert complaints(built["sif"]) == set()
    expected = "stand-in isaaclab /isaac-sim/kit/python ['a b']\n"
    assert docker_run(built["image"], "isaaclab", "a b", options=["--user", "1457"]).stdout == expected
    assert apptainer("exec", built["sif"], "python3", "-m", "isaaclab", "a b", user=True).stdout == expected
    shown = apptainer("exec", built["sif"], "printenv", "WARP_CACHE_PATH", "XDG_CACHE_HOME", "CUDA_CACHE_PATH", "TZ")
    assert shown.stdout.split() == [*(f"/tmp/imgbuild-0/{name}" for name in ("warp", "xdg-cache", "cuda")), "UTC"]


def test_isaac_lab_without_isaac_sim_drops_a_cube(bundled, work):
    built = bundled("isaaclab-slim")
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
    assert shown == "86;100\n8.6 10.0\ncompute,graphics,utility\n"
