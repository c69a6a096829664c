"""What a day's work needs of the python block, and the python, conda and cmake blocks on older bases."""

import functools
import io
import tarfile

import pytest

from testbed.indexes import wheel
from testbed.machine import imgbuild, new_directory, write
from testbed.projects import build, inside, installed, recipe

pytestmark = [pytest.mark.usefixtures("work", "pruned_afterwards"), pytest.mark.heavy]
SETUP = "import setuptools\nsetuptools.setup(name={!r}, version='1', {})\n"


def test_what_asks_to_be_editable_has_its_whole_tree_in_the_image(python_base):
    write("setup.py", SETUP.format("pkg", "packages=['pkg']"))
    write(
        "pkg/__init__.py", "import pathlib\nprint((pathlib.Path(__file__).parent / 'configs/train.yaml').read_text())"
    )
    write("pkg/configs/train.yaml", "rate: 1")
    write("requirements.txt", "-e .\n")
    recipe(python_base, "{use: python, with: {requirements: requirements.txt}}")
    build()
    assert inside("python", "-Ic", "import pkg") == "rate: 1"


def test_a_setup_py_alone_is_a_project_whatever_is_said_of_wheels(python_base):
    write("setup.py", SETUP.format("app", "py_modules=['app'], install_requires=['six']"))
    write("app.py", "")
    recipe(python_base, "{use: python, with: {project: ., packages: [--no-binary iniconfig]}}")
    build()
    assert set(installed()) == {"app", "six"}


def test_a_package_whose_build_imports_another_builds_without_isolation(python_base):
    write("wheels/" + wheel("torch", "1.0")[0], wheel("torch", "1.0")[1])
    files = {"setup.py": "import torch\n" + SETUP.format("flash", "py_modules=['flash']"), "flash.py": ""}
    with tarfile.open("wheels/flash-1.tar.gz", "w:gz") as archive:
        for name, text in files.items():
            (member := tarfile.TarInfo(f"flash-1/{name}")).size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    recipe(python_base, "{use: python, with: {packages: [-f wheels, torch==1.0, flash==1], no_isolation: [flash]}}")
    build()
    assert set(installed()) == {"torch", "flash"}


def test_a_group_is_added_to_a_project_without_a_lock(python_base, index):
    for name in ("demo", "checker"):
        index.publish(name, "1.0")
    project = '[project]\nname = "a"\nversion = "1"\ndependencies = ["demo"]\n[dependency-groups]\ndev = ["checker"]'
    write("pyproject.toml", project)
    recipe(python_base, f"{{use: python, with: {{project: ., index: '{index.url}'}}}}")
    build()
    index.publish("demo", "2.0")
    script = "import checker, demo; print(demo.version)"
    assert imgbuild("run", "--engine=builtin", "--group=dev", "--", "python", "-c", script).stdout == "1.0\n"
    assert set(installed()) == {"demo"}


@pytest.fixture(scope="module")
def release(machine):
    """Gives `release(name)`: a bare Debian in the built-in engine."""

    @functools.cache
    def bootstrap(name):
        file = write(new_directory("debian") / "imgbuild.yaml", f"name: empty\nbase: debian:{name}-slim\n")
        imgbuild("build", "--recipe", file, "--bootstrap", "--engine", "builtin")
        return f"localhost/imgbuild-bootstrap/debian:{name}-slim"

    return bootstrap


RELEASES = {"bullseye": "3.9", "bookworm": "3.11", "trixie": "3.13"}
VERSION = "import six, ssl, sys; print('%d.%d' % sys.version_info[:2])"
TOOLS = "ls -d /opt/imgbuild-tools /src 2>/dev/null; command -v uv cmake g++; :"


@pytest.mark.parametrize("name", RELEASES)
def test_the_python_block_takes_the_bases_python_or_brings_the_projects(release, name):
    recipe(release(name), "{use: python, with: {packages: [six]}}")
    build()
    assert inside("python", "-c", VERSION) == RELEASES[name] and not inside("sh", "-c", TOOLS)
    write(
        "pyproject.toml", '[project]\nname = "a"\nversion = "1"\ndependencies = ["six"]\nrequires-python = "~=3.12.0"'
    )
    recipe(release(name), "{use: python, with: {project: .}}")
    build()
    assert inside("python", "-c", VERSION) == "3.12"


@pytest.mark.parametrize("name", RELEASES)
def test_the_conda_block_needs_nothing_of_the_base(release, name):
    recipe(release(name), "{use: conda, with: {packages: [python=3.12], pip: [six]}}")
    build()
    assert inside("python", "-c", VERSION) == "3.12" and not inside("sh", "-c", f"ls /usr/bin/python3* 2>&-; {TOOLS}")


@pytest.mark.parametrize("name", RELEASES)
def test_the_libraries_that_a_cmake_project_loads_come_along(release, name):
    text = """
        cmake_minimum_required(VERSION 3.16)
        project(fft C)
        find_package(PkgConfig)
        pkg_check_modules(FFTW REQUIRED IMPORTED_TARGET fftw3)
        add_executable(fft fft.c)
        target_link_libraries(fft PkgConfig::FFTW)
        install(TARGETS fft)
        """
    write("CMakeLists.txt", text)
    write("fft.c", '#include <fftw3.h>\nint main(void) { fftw_free(fftw_malloc(8)); return puts("transformed") < 0; }')
    imgbuild("init", "--from", ".")
    build("--base", release(name), "--image", "localhost/project")
    assert inside("fft") == "transformed" and not inside("sh", "-c", TOOLS)
