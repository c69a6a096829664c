"""The projects in examples/, built and run as the README says."""

import re
import shutil
from pathlib import Path

import pytest

from testbed.catalog import leftovers
from testbed.machine import CHECKOUT, imgbuild, imgbuild_json, write

BUILTIN = ("--engine", "builtin")
RUN = ("run", *BUILTIN, "--runtime", "namespace")


@pytest.fixture
def example(work):
    return lambda name: shutil.copytree(CHECKOUT / "examples" / name, work, dirs_exist_ok=True)


def running(said):
    return "\n".join(line for line in said.splitlines() if line.startswith("  running  "))


@pytest.mark.heavy
def test_a_mujoco_project_renders_and_an_edit_installs_nothing(example, python_base):
    example("mujoco")
    shipped = Path("imgbuild.yaml").read_text()
    Path("imgbuild.yaml").unlink()
    imgbuild("init", "--from", ".")
    write("imgbuild.yaml", Path("imgbuild.yaml").read_text() + "  - use: osmesa\n")
    assert re.findall(r"use: \S+$", shipped, re.M) == re.findall(
        r"(?m)(?<=^  - )use: \S+$", Path("imgbuild.yaml").read_text()
    )
    first = imgbuild(*RUN, "--base", python_base, "--", "pendulum", "frame.png")
    assert "after 0.25 s" in first.stdout and "pip-dependencies" in running(first.stderr)
    red = (
        "import numpy, PIL.Image\nr, g, _ = numpy.array(PIL.Image.open('frame.png'), int).T\nprint((r > g + 80).sum())"
    )
    assert int(imgbuild(*RUN, "--base", python_base, "--", "python", "-c", red).stdout) > 300

    code = Path("src/pendulum/__init__.py")
    code.write_text(code.read_text().replace("0.25", "0.5"))
    nowhere = dict.fromkeys(("http_proxy", "https_proxy"), "http://127.0.0.1:9")
    second = imgbuild(*RUN, "--base", python_base, "--", "pendulum", "frame.png", env=nowhere)
    assert "after 0.50 s" in second.stdout and not re.search(
        "pip-dependencies|packages:|osmesa", running(second.stderr)
    )

    sizes = imgbuild_json("size", "--base", python_base)
    by_name = {package["name"]: package for package in sizes["packages"]}
    assert by_name["numpy"]["pulled_in_by"] == ["pendulum", "mujoco"] and by_name["numpy"]["size"] > 10e6
    assert (
        sizes["packages"][0]["name"].startswith("libllvm") and sizes["packages"][0]["pulled_in_by"][0] == "libosmesa6"
    )


@pytest.mark.heavy
def test_a_conda_project_has_its_pip_section_and_its_variables(example, python_base):
    example("conda")
    done = imgbuild(*RUN, "--base", python_base, "--", "python", "/app/orbit.py")
    assert done.stdout == "Python 3.12: radius 1.00 after 1000 steps\n" and "warning" not in done.stderr


@pytest.mark.heavy
def test_an_mpi_code_is_built_with_cmake_and_its_compilers_stay_out(example, remote_debian):
    example("mpi-cmake")
    [built] = imgbuild_json("build", *BUILTIN, "--base", remote_debian, "--format", "sqsh", "--output", Path.cwd())
    done = imgbuild(*RUN, "--base", remote_debian, "--", "mpiexec", "-n", "2", "pi")
    assert done.stdout == "pi is 3.141593, from 2 ranks\n" and leftovers(built["sqsh"]) == []
    assert Path(built["sqsh"]).stat().st_size < 100e6
    names = {package["name"] for package in imgbuild_json("size", built["sqsh"])["packages"]}
    assert {"mpich", "ucx", "libfabric1"} <= names and not [
        name for name in names if re.match("libllvm|libamd|cmake|libmpich|patchelf", name)
    ]
