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
    write("environment.yml", json.dumps({"channels": ["defaults"], "dependencies": specs, "prefix": "C:\\envs"}))
    assert requests()["conda"]["specs"] == specs and requests()["conda"]["channels"] == ["conda-forge"]
    assert "Anaconda's defaults" in imgbuild("show").stderr


@pytest.mark.parametrize(
    ("name", "text", "line", "words"),
    [
        ("requirements.txt", "six\nnumpy=1.2\n", 2, 'with "=="'),
        ("requirements.txt", "six\n\n--no-bianry x\n", 3, 'Did you mean "--no-binary"'),
        ("requirements.txt", "six\n-r missing.txt\n", 2, "there is no missing.txt"),
        ("requirements.txt", "-r requirements.txt\n", 1, "includes itself"),
        ("requirements.txt", "# made by conda\nzlib=1.2=h5_0\n", 2, "conda's syntax"),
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


def test_a_project_that_needs_another_python_gets_condas():
    assert (
        from_file("pyproject.toml", PYPROJECT + 'requires-python = ">=3.9,<3.12"')["conda"]["specs"][0] == "python=3.11"
    )
