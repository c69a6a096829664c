"""Requirements files, pyproject.toml and environment.yml: what is read from them, and how faults are reported."""

import json
from pathlib import Path

import pytest

from testbed.machine import imgbuild, imgbuild_json, write

pytestmark = pytest.mark.usefixtures("work")
REQUIREMENTS = (
    "# Ours\nnumpy>=2 ; python_version > '3'  # why\n--no-binary mpi4py\nsix==1.16 \\\n --hash=sha256:" + "a" * 64
)
PYPROJECT = '[project]\nname = "My_App"\nversion = "1"\ndependencies = ["numpy"]\n'
ENVIRONMENT = "name: x\nchannels: [bioconda, conda-forge]\ndependencies:\n  - python=3.10\n  - pip:\n      - tqdm\n"
FILES = {"requirements.txt": REQUIREMENTS + "\n", "pyproject.toml": PYPROJECT, "environment.yml": ENVIRONMENT}
SAVED = {
    "with a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "on Windows": lambda text: text.replace("\n", "\r\n").encode(),
    "by PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "without a last line break": lambda text: text.rstrip().encode(),
}


def requests(*options):
    [plan] = imgbuild_json("show", *options)
    files = [step["file"] for stage in plan["stages"] for step in stage["steps"] if "file" in step]
    return {Path(file["path"]).stem: json.loads(file["content"]) for file in files if file["path"].endswith(".json")}


def from_file(name, content):
    write(name, content)
    Path("imgbuild.yaml").unlink(missing_ok=True)
    imgbuild("init", "--from", name)
    return {kind: request for kind, request in requests().items() if kind != "manifests"}


def recipe(step):
    write("imgbuild.yaml", f"name: a\nbase: localhost/base\nsteps:\n  - {step}\n")


@pytest.mark.parametrize("name", FILES)
def test_a_file_means_the_same_however_it_was_saved(name):
    clean = from_file(name, FILES[name])
    assert clean["pip"]["requirements"] or clean["pip"]["projects"][0]["name"] == "my-app"
    for how, save in SAVED.items():
        assert from_file(name, save(FILES[name])) == clean, how


def test_requirements_files_include_each_other_and_name_the_project():
    write("deps/base.txt", f"{REQUIREMENTS}\n-c pins.txt\n")
    write("deps/pins.txt", "numpy<3")
    write("pyproject.toml", PYPROJECT + 'optional-dependencies.gpu = ["cupy"]')
    request = from_file("requirements.txt", "-r deps/base.txt\n--pre\n-i http://127.0.0.1:1/s\n-e .[gpu]\n")["pip"]
    assert request["requirements"] == ["numpy>=2 ; python_version > '3'", f"six==1.16 --hash=sha256:{'a' * 64}"]
    assert request["options"] == ["--no-binary=mpi4py", "--prerelease=allow", "--index-url=http://127.0.0.1:1/s"]
    assert request["constraints"] == ["numpy<3"] and request["projects"][0]["extras"] == ["gpu"]


def test_an_environment_keeps_its_channels_and_gains_pip():
    request = from_file("environment.yml", ENVIRONMENT)["conda"]
    assert (request["specs"], request["channels"]) == (["python=3.10", "pip"], ["bioconda", "conda-forge"])
    specs = ["conda-forge::numpy>=1.2,<3", "a=1.0=py_0", "b 1.2.* cpu*", "c[version='>=1']", "_libgcc_mutex=0.1=main"]
    write("environment.yml", json.dumps({"channels": ["defaults"], "dependencies": specs, "prefix": "/envs"}))
    assert requests()["conda"]["specs"] == specs and requests()["conda"]["channels"] == ["conda-forge"]
    assert "Anaconda's defaults" in imgbuild("show").stderr


@pytest.mark.parametrize(
    ("name", "text", "line", "words"),
    [
        ("requirements.txt", "six\nnumpy=1.2\n", 2, 'with "=="'),
        ("requirements.txt", "six\n\n--no-bianry x\n", 3, 'Did you mean "--no-binary"'),
        ("requirements.txt", "six\n-r missing.txt\n", 2, "there is no missing.txt"),
        ("requirements.txt", "-r requirements.txt\n", 1, "includes itself"),
        ("requirements.txt", "six\nzlib=1.2=h5_0\n", 2, "conda's syntax"),
        ("requirements.txt", "six @ file:///home/conda/build_artifacts/six_1/work\n", 1, "built a conda package"),
        ("requirements.txt", ENVIRONMENT, 1, "looks like a conda environment"),
        ("requirements.txt", PYPROJECT, 1, "looks like TOML"),
        ("requirements.txt", "six\nnumpy\u00a0>=2\n", 2, "invisible character"),
        ("pyproject.toml", PYPROJECT + "requires-python = >=3\n", 5, "not valid TOML"),
        ("pyproject.toml", PYPROJECT.replace('"numpy"', '\n"six",\n"numpy=2"'), 6, "not a requirement"),
        ("pyproject.toml", PYPROJECT.replace('["numpy"]', '"numpy"'), 4, "must be a list"),
        ("pyproject.toml", "# Lint\n[tool.ruff]\n", 2, "describes no project"),
        ("pyproject.toml", REQUIREMENTS, 2, "not valid TOML"),
        ("environment.yml", "dependencies:\n  - a\n  - numpy=>1\n", 3, "not a conda package"),
        ("environment.yml", "dependencies:\n  - a\n  - pip:\n    - b\n    - c=1\n", 5, "not a requirement"),
        ("environment.yml", "name: a\ndependancies: [a]\n", 2, 'Did you mean "dependencies"'),
        ("environment.yml", "numpy>=2\nsix\n", 1, "not a conda environment"),
    ],
)
def test_a_broken_file_is_named_with_its_line(name, text, line, words):
    write(name, text)
    said = imgbuild("init", "--from", name, status=2).stderr
    assert said.startswith(f"{name}:{line}:") and words in said and not Path("imgbuild.yaml").exists()


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (
            "use: conda\n    with:\n      packages:\n        - a\n        - b\n        - pip: [tqdm]",
            "a parameter of its own",
        ),
        ("packages:\n\n\n        - a\n        - b\n        - pip: [tqdm]", "this is a mapping"),
        ("packages:\n\n\n        - a\n        - b\n        - --force", "is not a package"),
        ("use: python\n    with:\n      packages:\n        - a\n        - b\n        - c=1", "not a requirement"),
    ],
)
def test_a_lists_fault_is_shown_at_its_item(step, words):
    recipe(step)
    said = imgbuild("show", status=2).stderr
    assert said.startswith("imgbuild.yaml:9:11:") and words in said


def test_an_error_inside_a_bundled_block_points_at_its_use():
    recipe("{use: cmake, with: {url: 'http://127.0.0.1:1/a.tar', sha256: short}}")
    assert imgbuild("show", status=2).stderr.startswith("imgbuild.yaml:4:5: a sha256 has 64")


def test_init_looks_at_a_directory_and_leaves_out_what_git_ignores():
    for name in ("main.py", "data/big", ".venv/pyvenv.cfg", "requirements.txt"):
        write(name, "six")
    for name in ("slurm-7.out", "job-7/result", "job-8.0.out", "job-8.0/result", "job-1/input", "tests/slurm-9.out"):
        write(name, "")
    write("pyproject.toml", "[tool.ruff]")
    write(".gitignore", "data")
    assert imgbuild_json("init")["found"] == ["requirements.txt"]
    Path("imgbuild.yaml").unlink()
    imgbuild("init", "--from", ".")
    write("imgbuild.yaml", Path("imgbuild.yaml").read_text() + "  - packages: [bc]\n")
    imgbuild("generate")
    assert requests()["pip"]["requirements"] == ["six"]
    copied = {path.name for path in Path("images/latest/files").rglob("*")}
    assert {"main.py", "input", "slurm-9.out"} <= copied
    assert not {"big", "pyvenv.cfg", "slurm-7.out", "job-8.0.out", "result"} & copied
    text = Path("images/latest/Dockerfile").read_text()
    assert text.index(" bc ") < text.index("COPY files/")

    Path("imgbuild.yaml").unlink()
    write("Dockerfile", "FROM localhost/own\n")
    imgbuild("init", "--from", ".")
    assert "base: localhost/own" in Path("imgbuild.yaml").read_text()


def test_a_project_that_needs_another_python_keeps_the_python_block():
    request = from_file("pyproject.toml", PYPROJECT + 'requires-python = ">=3.9,<3.12"')["python"]
    assert request["specs"][0].startswith("python >=3.11.0,") and "use: python" in Path("imgbuild.yaml").read_text()


def chain(length, times):
    files = {f"r{number}.txt": f"-r r{number + 1}.txt\n" * times for number in range(length)}
    return files | {"requirements.txt": "-r r0.txt\n", f"r{length}.txt": "six\n"}


UV_LOCK = 'version = 1\n[[package]]\nname = "my-app"\nsource = {virtual = "."}\n'
PIXI = '[tool.pixi.workspace]\nchannels = ["conda-forge"]\n[tool.pixi.dependencies]\nnumpy = "*"\n'


@pytest.mark.parametrize(
    ("files", "place", "words"),
    [
        (chain(500, 1), "r28.txt:1:", "deeper than the limit"),
        ({"requirements.txt": "six\n-r a\0b\n"}, "requirements.txt:2:", "NUL"),
        ({"requirements.txt": "six\npywin32==306\n"}, "requirements.txt:2:", "does not exist for Linux"),
        ({"requirements.txt": "six\n-e c:\\users\\a\\p\n"}, "requirements.txt:2:", "where `pip freeze` ran"),
        ({"requirements.txt": "six\nx @ file:///D:/bld/x\n"}, "requirements.txt:2:", "where `pip freeze` ran"),
        ({"pyproject.toml": PYPROJECT + f"size = {'1' * 5000}\n"}, "pyproject.toml:5:", "too many digits"),
        ({"pyproject.toml": PYPROJECT + f"{'a.' * 3000}b = 1\n"}, "pyproject.toml:5:", "more parts than the limit"),
        ({"pyproject.toml": PYPROJECT + "[tool.uv.workspace]\nmembers = ['a**b']"}, "pyproject.toml:6:", "no pattern"),
        ({"pyproject.toml": PYPROJECT, "uv.lock": UV_LOCK.replace('"my-app"', "1")}, "uv.lock:3:", "must be text"),
        ({"pyproject.toml": PYPROJECT, "uv.lock": UV_LOCK}, "", "uv.lock is stale: pyproject.toml differs in numpy"),
        ({"pyproject.toml": PYPROJECT, "pdm.lock": ""}, "", "pdm.lock would not be followed"),
        ({"pyproject.toml": PYPROJECT, "poetry.lock": "a = 1"}, "poetry.lock", "not Poetry's lock file"),
        (
            {"environment.yml": f"dependencies:\n  - numpy {' | '.join(f'1.{n}' for n in range(30))} ?\n"},
            "environment.yml:2:",
            "not a conda package",
        ),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused_with_its_place(files, place, words):
    for name, text in files.items():
        write(name, text)
    said = imgbuild("init", "--from", ".", status=2).stderr
    assert said.startswith(place) and words in said


def test_a_file_that_is_included_twice_is_read_once():
    for name, text in (files := chain(25, 2)).items():
        write(name, text)
    assert from_file("requirements.txt", files["requirements.txt"])["pip"]["requirements"] == ["six"]


def test_what_pip_accepts_is_accepted():
    text = "# -*- coding: latin-1 -*-\n# Müller\ntorch --index-url http://127.0.0.1:1/a\n--extra-index http://127.0.0.1:1/b\n"
    request = from_file("requirements.txt", text.encode("latin-1"))["pip"]
    assert (request["requirements"], request["options"]) == (["torch"], ["--extra-index-url=http://127.0.0.1:1/b"])


def test_the_python_block_does_not_pass_over_pixis_dependencies():
    assert "pixi" in from_file("pyproject.toml", PYPROJECT + PIXI)["conda"]
    recipe("{use: python, with: {project: .}}")
    assert "has pixi's dependencies, which this would leave out" in imgbuild("show", status=2).stderr
    recipe("{use: python, with: {project: ., lock: none}}")
    assert requests()["pip"]["projects"][0]["name"] == "my-app"


def test_an_environment_from_another_system_loses_its_builds_and_that_systems_packages():
    specs = ["numpy=1.26.4=py312h8753938_0", "vc14_runtime=14.38.33130=h82b7239_18", "nvidia/label/cuda-12.1.0::cuda"]
    write("environment.yml", json.dumps({"dependencies": specs}))
    assert "without vc14_runtime" in imgbuild("init", "--from", "environment.yml").stderr
    assert requests()["conda"]["specs"] == ["numpy=1.26.4", "nvidia/label/cuda-12.1.0::cuda"]
    recipe("{use: conda, with: {file: environment.yml}}")
    assert "exported on Windows or macOS" in imgbuild("show", status=2).stderr


def test_init_names_the_packages_that_cmake_looks_for():
    text = "find_package(HDF5 REQUIRED)\npkg_check_modules(FFTW REQUIRED fftw3>=3)\nfind_package(Rare REQUIRED)\n"
    write("CMakeLists.txt", text)
    assert "it looks for Rare" in imgbuild("init", "--from", ".").stderr
    assert "build_packages: [libhdf5-dev, libfftw3-dev]" in Path("imgbuild.yaml").read_text()


@pytest.mark.parametrize(("block", "name"), [("python", "poetry.lock"), ("python", "uv.lock"), ("conda", "pixi.toml")])
def test_an_empty_lock_is_not_taken_for_none(block, name):
    write("pyproject.toml", PYPROJECT)
    write(name, "")
    recipe(f"{{use: {block}, with: {{project: .}}}}")
    assert f"{name} is empty" in imgbuild("show", status=2).stderr
