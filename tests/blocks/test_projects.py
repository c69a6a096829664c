"""The blocks for people's own projects: python, conda, autotools and slim, and what a lock file pins of them."""

from pathlib import Path

import pytest

from testbed.catalog import TWO_RANKS, complaints, leftovers, ranks
from testbed.indexes import commit, git, repository, wheel
from testbed.machine import imgbuild, imgbuild_json, write
from testbed.projects import build, inside, recipe
from testbed.runtimes import docker_run, mounted
from testbed.services import web_server

pytestmark = pytest.mark.usefixtures("work")
VERSIONS = "import demo, helper; print(demo.version, helper.version)"


def edit_lock(old, new):
    text = Path("imgbuild.lock").read_text()
    assert old in text
    write("imgbuild.lock", text.replace(old, new))


def locked_project(python_base, index):
    """Returns its git repository, its entry in the lock, and the pin of its apt package."""
    for release in (("demo", "1.0", ["helper"]), ("helper", "1.0"), ("loose", "1.0")):
        index.publish(*release)
    write("requirements.txt", "\ufeffdemo>=1  # with a comment\r\n")
    source = repository({"version": "1"})
    recipe(
        python_base,
        "packages: [bc]",
        f"{{use: python, with: {{requirements: requirements.txt, index: '{index.url}'}}}}",
        f"run: pip install -q --index-url {index.url} loose",
        f"git: {{url: {source}, ref: main, to: /opt/source}}",
    )
    [entry] = imgbuild_json("lock", "--engine", "builtin")
    pins = {found["wanted"] if found["manager"] == "apt" else "pip": found["pins"] for found in entry["packages"]}
    assert [pin.partition(":")[0] for pin in pins["pip"]] == ["demo==1.0 --hash=sha256", "helper==1.0 --hash=sha256"]
    [bc] = pins["bc"]
    assert entry["others"] == ["pip /opt/venv loose 1.0"] and index.address not in Path("imgbuild.lock").read_text()
    return source, entry, bc


def test_a_locked_build_has_the_same_packages_after_newer_releases(python_base, index):
    source, _, bc = locked_project(python_base, index)
    for release in (("demo", "2.0", ["helper"]), ("helper", "2.0"), ("loose", "2.0")):
        index.publish(*release)
    commit(source, {"version": "2"})
    assert "warning" not in build("--locked", "--no-cache").stderr
    shown = inside("sh", "-c", f"python -c '{VERSIONS}; import loose; print(loose.version)'; cat /opt/source/version")
    assert shown.split() == ["1.0", "1.0", "1.0", "1"]
    imgbuild("generate", "--locked")
    assert bc in Path("images/latest/Dockerfile").read_text()


@pytest.mark.heavy
def test_a_pin_that_can_no_longer_be_had_is_named(python_base, index):
    _, entry, bc = locked_project(python_base, index)
    edit_lock("helper==1.0", "helper==0.9")
    said = build("--locked", status=1).stderr
    assert "imgbuild.yaml:5:" in said and "helper==0.9" in said and "can no longer be had" in said
    edit_lock(bc, "bc=0.1")
    said = build("--locked", status=1).stderr
    assert "can no longer get: bc 0.1" in said and f"/archive/debian/{entry['time']}" in said
    with web_server(lambda request: (404, {}, b"")) as snapshot:
        build("--locked", "--snapshot", f"http://{snapshot.address}/archive/debian/{entry['time']}/", status=1)
    assert f"/archive/debian/{entry['time']}/dists/trixie/InRelease" in snapshot.seen
    write("requirements.txt", "demo>=2")
    assert "imgbuild.lock is stale" in build("--locked", status=1).stderr


@pytest.mark.heavy
def test_a_conda_environment_is_locked_with_its_hashes(python_base):
    write("environment.yml", "dependencies: [zlib=1.2.13]")
    recipe(python_base, "{use: conda, with: {file: environment.yml}}")
    [entry] = imgbuild_json("lock", "--engine", "builtin")
    [pins] = [found["pins"] for found in entry["packages"] if found["manager"] == "conda"]
    [zlib] = [pin for pin in pins if pin.startswith("zlib ==1.2.13 ")]
    build("--locked")
    assert len(inside("sh", "-c", "ls /opt/conda/conda-meta/*.json").split()) == len(pins)
    edit_lock(zlib, f"{zlib.partition('=sha')[0].partition('[')[0]}[sha256={'0' * 64}]")
    said = build("--locked", status=1).stderr
    assert "zlib" in said and "can no longer be had" in said


@pytest.mark.heavy
def test_a_setup_py_project_with_local_wheels_installs_no_dependency_again(python_base):
    name, data = wheel("demo", "1.0")
    write(f"wheels/{name}", data)
    write("wheels/" + wheel("helper", "3.0")[0], wheel("helper", "3.0")[1])
    write("requirements.txt", f"--find-links wheels\nwheels/{name}\n-e .[more]\n")
    setup = (
        "import setuptools\nsetuptools.setup(name='app', py_modules=['app'], extras_require={'more': ['helper==3']})"
    )
    write("setup.py", setup)
    write("app.py", VERSIONS)
    first = build("--file", "requirements.txt", "--base", python_base, "--image", "localhost/project")
    assert "Install the dependencies" in first.stderr and inside("sh", "-c", "cd /tmp && python -m app") == "1.0 3.0"
    write("app.py", "print('edited')")
    second = build("--file", "requirements.txt", "--base", python_base, "--image", "localhost/project")
    assert not [line for line in second.stderr.splitlines() if "running" in line and "Install the dep" in line]
    assert inside("sh", "-c", "cd /tmp && python -m app") == "edited" and "imgbuild" not in inside("pip", "list")


def test_pip_install_user_works_on_a_base_that_imgbuild_has_built(python_base):
    name, data = wheel("helper", "3.0")
    write(name, data)
    recipe(python_base, "env: {LAYER: first}")
    build("--image", "localhost/first")
    install = f"pip install --user --break-system-packages /src/{name} && python3 -c 'import helper'"
    recipe("localhost/first:latest", f"copy: {{from: {name}, to: /src/}}", f"run: {install}")
    build()
    assert inside("python3", "-c", "import helper; print(helper.version)") == "3.0"


@pytest.mark.heavy
def test_slim_gives_way_to_a_step_that_asks_for_rocm(debian):
    recipe(debian, "use: slim", "packages: [libucx0]", "packages: [libhsa-runtime64-1]")
    build()
    assert "libhsa-runtime64.so.1" in inside("sh", "-c", "ls /usr/lib/*/libhsa*")


@pytest.mark.heavy
def test_a_package_compiles_against_the_images_mpi(debian):
    python = "{packages: [--no-binary mpi4py, mpi4py], build_packages: [gcc, libmpich-dev, python3-dev]}"
    recipe(debian, "use: mpich", "env: {CFLAGS: -O0}", f"{{use: python, with: {python}}}")
    [built] = imgbuild_json("build", "--engine", "docker", "--format", "sqsh", timeout=1800)
    script = "from mpi4py import MPI; w = MPI.COMM_WORLD; print(f'rank {w.rank} of {w.size}\\n', end='')"
    assert ranks(docker_run(built["image"], "mpiexec", "-n", "2", "python", "-c", script).stdout) == TWO_RANKS
    assert leftovers(built["sqsh"]) == []


@pytest.mark.heavy
def test_a_package_that_brings_another_mpi_is_named(debian):
    recipe(debian, "use: mpich", "packages: [python3-mpi4py]")
    said = imgbuild("build", "--engine", "docker", status=None).stderr
    assert "imgbuild.yaml:5:5: the package python3-mpi4py has brought in Open MPI, beside the recipe's MPICH" in said


@pytest.mark.heavy
def test_conda_and_then_pip_are_two_pythons(python_base):
    conda = "{use: conda, with: {packages: [python=3.12, pip]}}"
    recipe(python_base, conda, "{use: python, with: {packages: [tqdm]}}", "packages: [python3-six]")
    said = build().stderr
    assert "imgbuild.yaml:5:5: the image has two Pythons" in said and "{use: conda, with: {pip:" in said
    assert "imgbuild.yaml:6:5: the image has two Pythons. Only /usr/bin/python3 can import python3-six" in said


@pytest.mark.heavy
def test_autotools_builds_a_repository_and_the_image_gets_its_libraries(remote_debian):
    files = {
        "configure.ac": "AC_INIT([fft], [1])\nAM_INIT_AUTOMAKE([foreign])\nAC_PROG_CC\n"
        "AC_CONFIG_FILES([Makefile])\nAC_OUTPUT\n",
        "Makefile.am": "bin_PROGRAMS = fft\nfft_LDADD = -lfftw3\ndist_man_MANS = fft.1\ndoc_DATA = COPYING\n",
        "fft.c": '#include <fftw3.h>\nint main(void) { fftw_free(fftw_malloc(8)); return puts("transformed") < 0; }\n',
        "fft.1": "manual",
        "COPYING": "terms",
    }
    git(source := repository(files), "tag", "v1")
    step = f"{{use: autotools, with: {{git: {source}, ref: v1, prefix: /opt/fft, build_packages: [libfftw3-dev]}}}}"
    recipe(remote_debian, "use: slim", step)
    build("--format", "sqsh")
    assert inside("fft") == "transformed"
    assert inside("sh", "-c", "find /opt/fft/share/man /opt/fft/share/doc -type f") == "/opt/fft/share/doc/fft/COPYING"
    assert leftovers("out/project-latest.sqsh") == []


@pytest.mark.heavy
@pytest.mark.parametrize(("variant", "limit"), [("mpich", 100e6), ("isaaclab-slim", 0.75 * 1050e6)])
def test_slim_variants_pass_their_checks_within_their_sizes(bundled, remote_debian, variant, limit):
    built = bundled(variant, "--set=slim=true", "--engine=builtin")
    assert Path(built["sqsh"]).stat().st_size < limit
    with mounted(built["sqsh"]) as root:
        assert (root / "usr/share/doc/libc6/copyright").exists() and not list(root.glob("usr/lib/*/libamdhip*"))
    assert complaints(built["sif"]) == set()
