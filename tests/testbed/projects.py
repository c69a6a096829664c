"""A project in the current directory, the tools that people lock theirs with, and what an environment holds."""

import json
import sys

import pytest

from testbed.machine import CHECKOUT, imgbuild, new_directory, run, write

IMAGE = "builtin:localhost/project:latest"
# Each distribution with its version and, if it is one of `wheel`'s, the build that its module names.
LISTING = """
import importlib.metadata as metadata, json, re
def build(found):
    texts = (file.read_text() for file in found.files or () if re.fullmatch(r"\\w+\\.py", str(file)))
    return "".join(name for text in texts for name in re.findall("build = '(.*)'", text))
names = {re.sub("[-_.]", "-", found.name.lower()): [found.version, build(found)] for found in metadata.distributions()}
print(json.dumps({name: facts for name, facts in names.items() if name not in ("pip", "setuptools")}))
"""


def recipe(base, *steps):
    write("imgbuild.yaml", f"name: project\nbase: {base}\nsteps:\n" + "".join(f"  - {step}\n" for step in steps))


def build(*options, **more):
    return imgbuild("build", "--engine", "builtin", *options, **more)


def inside(*command):
    return imgbuild("run", IMAGE, "--runtime", "namespace", "--", *command).stdout.strip()


def installed(python=None):
    """What an interpreter has, or else the image's."""
    return json.loads(run(python, "-Ic", LISTING).stdout if python else inside("python", "-Ic", LISTING))


def from_pypi(name):
    run(sys.executable, "-m", "pip", "install", "-q", "--target", directory := new_directory(name), name)
    return directory


@pytest.fixture(scope="session")
def uv():
    directory = from_pypi("uv")
    env = {"UV_CACHE_DIR": directory / "cache", "UV_PYTHON": sys.executable, "UV_PYTHON_DOWNLOADS": "never"}

    def call(*words, **more):
        return run(directory / "bin/uv", *words, env=env | more)

    return call


@pytest.fixture(scope="session")
def poetry():
    directory = from_pypi("poetry")
    env = {"PYTHONPATH": directory, "POETRY_CACHE_DIR": directory / "cache", "POETRY_KEYRING_ENABLED": "false"}

    def call(*words, **more):
        return run(sys.executable, "-m", "poetry", "--no-interaction", *words, env=env | more)

    return call


@pytest.fixture(scope="session")
def pixi():
    run(sys.executable, CHECKOUT / "scripts/conda_install.py", directory := new_directory("pixi"), "pixi")
    return lambda *words: run(directory / "bin/pixi", *words, env={"PIXI_HOME": directory, "PIXI_CACHE_DIR": directory})
