"""A project's own lock, made by its real tool. The image has what that tool installs."""

import json
import sys
from pathlib import Path

import pytest

from testbed.indexes import wheel
from testbed.machine import imgbuild, imgbuild_json, new_directory, run, write
from testbed.projects import build, inside, installed, recipe
from testbed.runtimes import apptainer

pytestmark = pytest.mark.usefixtures("work")
FLIT = '[build-system]\nrequires = ["flit_core"]\nbuild-backend = "flit_core.buildapi"\n'


def project(name, *lines):
    return "\n".join(
        [f'[project]\nname = "{name}"\nversion = "1"\ndescription = ""\nrequires-python = ">=3.10"', *lines]
    )


@pytest.fixture
def indexes(index, other_index):
    """As PyPI and PyTorch's index do, both have a triton 1.0, and the files differ."""
    for server, build_name in ((index, "usual"), (other_index, "vendor")):
        server.publish("torch", "1.0", ["triton"], build_name)
        server.publish("triton", "1.0", [], build_name)
    for name in ("demo", "helper", "unused", "checker", "elsewhere"):
        index.publish(name, "1.0")
    return f"""
[[tool.uv.index]]
name = "vendor"
url = "{other_index.url}"
explicit = true
[[tool.uv.index]]
name = "usual"
url = "{index.url}"
"""


def release_more(*servers):
    for server in servers:
        for name in {file.partition("-")[0] for file in server.wheels}:
            server.publish(name, "2.0")


def synced(uv, *options):
    uv("sync", "--frozen", "--no-default-groups", *options, UV_PROJECT_ENVIRONMENT=(own := new_directory("own") / "v"))
    return installed(own / "bin/python")


def test_a_member_of_a_uv_workspace_gets_what_uv_installs(python_base, uv, indexes, index, other_index):
    root = '[tool.uv.workspace]\nmembers = ["packages/*"]\n[tool.uv]\nrequired-version = ">=0.5,!=0.13.15"\n'
    sources = '[tool.uv.sources]\ntorch = {index = "vendor"}\nlibrary = {workspace = true}\n'
    write("pyproject.toml", root.partition("[tool.uv]")[0] + sources + indexes)
    needs = """dependencies = ["torch", "library", "elsewhere; sys_platform == 'win32'"]"""
    extras = 'optional-dependencies = {more = ["helper"], other = ["unused"]}'
    write("packages/app/pyproject.toml", project("app", needs, extras, '[dependency-groups]\ndev = ["checker"]', FLIT))
    write("packages/library/pyproject.toml", project("library", 'dependencies = ["demo"]', FLIT))
    write("packages/apart/pyproject.toml", project("apart", 'dependencies = ["unused"]', FLIT))
    for name in ("app", "library", "apart"):
        write(f"packages/{name}/{name}.py", "")
    uv("lock")
    release_more(index, other_index)
    expected = synced(uv, "--package=app", "--extra=more")
    assert (expected["torch"], expected["triton"]) == (["1.0", "vendor"], ["1.0", "usual"])
    write("pyproject.toml", root + sources + indexes)
    recipe(python_base, "{use: python, with: {project: packages/app, extras: [more]}}")
    build()
    assert installed() == expected

    command = [
        "--engine",
        "builtin",
        "--runtime",
        "namespace",
        "--",
        "python",
        "-c",
        "import checker as c; print(c.version)",
    ]
    assert imgbuild("run", "--group", "dev", *command).stdout == "1.0\n"
    assert installed() == expected


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["docker", "apptainer"])
def test_other_engines_follow_a_uv_lock(python_base, registry, uv, indexes, index, engine):
    write("pyproject.toml", project("app", 'dependencies = ["demo"]\nscripts = {app = "app:main"}', FLIT, indexes))
    write("app.py", "def main():\n    import demo\n    print(demo.version)\n")
    uv("lock")
    release_more(index)
    recipe(python_base.replace("localhost", registry), "{use: python, with: {project: .}}")
    [built] = imgbuild_json("build", "--engine", engine, "--format", "sif", user=engine == "apptainer")
    assert apptainer("exec", built["sif"], "app").stdout == "1.0\n"


@pytest.mark.heavy
def test_a_pylock_gives_what_uv_installs(python_base, uv, indexes, index, other_index):
    sources = '[tool.uv.sources]\ntorch = {index = "vendor"}'
    write("pyproject.toml", project("app", 'dependencies = ["torch", "demo"]', FLIT, sources, indexes))
    write("app.py", "")
    uv("export", "--output-file=pylock.toml")
    expected = synced(uv)
    Path("uv.lock").unlink()
    release_more(index, other_index)
    recipe(python_base, "{use: python, with: {project: .}}")
    build()
    assert installed() == expected


@pytest.mark.heavy
@pytest.mark.parametrize("has_lock", [True, False])
def test_our_lock_keeps_the_index_that_the_project_chooses_for_linux(python_base, uv, indexes, other_index, has_lock):
    other_index.publish("torch", "1.0+cpu", ["triton"], "cpu")
    write("wheels/" + wheel("local", "3.0")[0], wheel("local", "3.0")[1])
    flat = '[[tool.uv.index]]\nname = "flat"\nurl = "wheels"\nformat = "flat"\nexplicit = true'
    sources = """[tool.uv.sources]\ntorch = {index = "vendor", marker = "sys_platform != 'linux'"}\n"""
    sources += 'local = {index = "flat"}'
    write("pyproject.toml", project("app", 'dependencies = ["torch", "local"]', sources, indexes, flat))
    uv("lock")
    expected = synced(uv)
    assert expected["torch"] == ["1.0", "usual"]
    if not has_lock:
        Path("uv.lock").unlink()
    recipe(python_base, "{use: python, with: {project: .}}")
    imgbuild("lock", "--engine", "builtin")
    build("--locked")
    assert installed() == expected


@pytest.mark.heavy
@pytest.mark.parametrize("is_package", [True, False])
def test_a_poetry_project_gets_what_poetry_installs(python_base, poetry, indexes, index, other_index, is_package):
    text = f"""
        [tool.poetry]
        {'name = "app"' if is_package else "package-mode = false"}
        version = "1"
        [tool.poetry.dependencies]
        python = "^3.10"
        demo = "*"
        torch = {{version = "*", source = "vendor"}}
        elsewhere = {{version = "*", platform = "win32"}}
        [tool.poetry.group.lint.dependencies]
        checker = "*"
        [tool.poetry.group.docs.dependencies]
        unused = "*"
        [[tool.poetry.source]]
        name = "usual"
        url = "{index.url}"
        [[tool.poetry.source]]
        name = "vendor"
        url = "{other_index.url}"
        priority = "explicit"
        [build-system]
        requires = ["poetry-core"]
        build-backend = "poetry.core.masonry.api"
        """
    write("pyproject.toml", text)
    write("app.py", "")
    run(sys.executable, "-m", "venv", own := new_directory("own"))
    poetry("lock", VIRTUAL_ENV=own)
    release_more(index, other_index)
    poetry("install", "--only=main,lint", VIRTUAL_ENV=own)
    expected = installed(own / "bin/python")
    assert (expected["torch"], expected["triton"]) == (["1.0", "vendor"], ["1.0", "usual"])
    recipe(python_base, "{use: python, with: {project: ., groups: [lint]}}")
    build()
    assert installed() == expected
    write("pyproject.toml", text.replace('demo = "*"', 'demo = ">=2"'))
    assert "poetry lock" in build(status=1).stderr


def conda_records(listing):
    return sorted(Path(name).name for name in listing if str(name).endswith(".json"))


@pytest.mark.heavy
@pytest.mark.parametrize("manifest", ["pixi.toml", "pyproject.toml"])
def test_a_pixi_workspace_gets_what_pixi_installs(python_base, pixi, indexes, index, manifest):
    text = f"""
[workspace]
channels = ["conda-forge"]
platforms = ["linux-64"]
conda-pypi-map = {{}}
[dependencies]
python = "3.12.*"
six = "*"
[pypi-options]
index-url = "{index.url}"
[pypi-dependencies]
demo = "*"
[activation.env]
SOLVER = "exact"
"""
    in_pyproject = project("app", 'dependencies = ["helper"]', text.replace("\n[", "\n[tool.pixi."))
    write(manifest, text if manifest == "pixi.toml" else in_pyproject)
    pixi("install")
    release_more(index)
    own = Path(".pixi/envs/default").absolute()
    imgbuild("init", "--from", ".")
    build("--base", python_base, "--image", "localhost/project")
    assert installed() == installed(own / "bin/python") and inside("printenv", "SOLVER") == "exact"
    records = conda_records(own.glob("conda-meta/*"))
    assert conda_records(inside("ls", "/opt/conda/conda-meta").split()) == records

    urls = [json.loads((own / "conda-meta" / name).read_text()) for name in records if "zlib" in name]
    write("explicit.txt", "@EXPLICIT\n" + "".join(f"{record['url']}#{record['md5']}\n" for record in urls))
    recipe(python_base, "{use: conda, with: {file: explicit.txt}}")
    build()
    assert conda_records(inside("ls", "/opt/conda/conda-meta").split()) == [one for one in records if "zlib" in one]
