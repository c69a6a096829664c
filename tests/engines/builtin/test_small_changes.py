"""A small change to a large project, to its dependencies or to its compiled code costs what it changes."""

import os
import random
import re
from pathlib import Path

import pytest

from imgbuild.render import context
from imgbuild.system import digests
from testbed.machine import imgbuild, imgbuild_json, in_process, run, write
from testbed.projects import IMAGE, build, inside, installed, recipe
from testbed.runtimes import docker_run, listing, mounted

pytestmark = pytest.mark.usefixtures("work")


def cached_bytes(cache):
    return sum(path.stat().st_size for path in (cache / "layers").iterdir())


def test_an_edit_stores_neither_a_large_file_nor_most_small_ones_again(remote_busybox, work):
    write("project/data.bin", random.Random(0).randbytes(17 << 20))
    for number in range(2400):
        write(f"project/part-{number % 40}/{number}", random.Random(number).randbytes(2000))
    sizes, env = [], {"IMGBUILD_CACHE": work / "cache"}
    for edit in ("700", "750"):
        write("project/part-0/code", edit)
        recipe(remote_busybox, f"run: mkdir -m {edit} /app", "copy: {from: project, to: /app}")
        build("--format=sqsh", env=env)
        sizes.append(cached_bytes(work / "cache"))
    assert sizes[1] - sizes[0] < 1_500_000
    with mounted("out/project-latest.sqsh") as root:
        assert listing(root / "app") == listing("project") and (root / "app").stat().st_mode & 0o777 == 0o750


def test_docker_gets_a_large_file_without_a_new_copy_until_that_changes(busybox, monkeypatch, work):
    monkeypatch.setattr(context, "SETTLED_SECONDS", -1)
    monkeypatch.setenv("IMGBUILD_CACHE", str(work / "cache"))
    recipe(busybox, "copy: {from: project, to: /app}")
    inodes = []
    for number, (edit, letter) in enumerate([("one", b"a"), ("two", None), ("two", b"b")]):
        write("project/code", edit)
        if letter:
            data = write("project/data.bin", letter * (17 << 20))
        in_process("build", "--engine=docker")
        seen = docker_run("localhost/project", "sh", "-c", "cat /app/code; tail -c 1 /app/data.bin").stdout
        assert seen == edit + data.read_text()[-1] and data.stat().st_nlink == 1
        [copy] = (work / "cache/copies").iterdir()
        os.link(copy, f"held-{number}")  # So that no later file gets its inode.
        inodes.append(copy.stat().st_ino)
    assert inodes[0] == inodes[1] != inodes[2]


def test_a_large_file_is_hashed_again_only_when_it_has_changed(monkeypatch, work):
    monkeypatch.setattr(digests, "SETTLED_SECONDS", -1)
    first = digests.file_digest(path := write(work / "data", bytes(5 << 20)))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda one, *words, own=Path.open: own(one, *words) if one != path else None)
        assert digests.file_digest(path) == first
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        os.utime(write(path, b"x" * status.st_size), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert digests.file_digest(path) == f"sha256:{run('sha256sum', path).stdout.split()[0]}"


def test_an_edit_reads_few_of_the_other_files_again_and_misses_no_credential(remote_busybox, monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_SECONDS", -1)
    for number in range(2400):
        write(f"project/part-{number % 40}/{number}.txt", str(number))
    recipe(remote_busybox, "copy: {from: project, to: /app}")
    in_process("build", "--engine=builtin")
    write("project/part-7/7.txt", "edited")
    opened, own = set(), Path.open
    monkeypatch.setattr(Path, "open", lambda path, *words, **more: opened.add(path) or own(path, *words, **more))
    in_process("build", "--engine=builtin")
    assert 0 < len([path for path in opened if path.suffix == ".txt"]) < 600
    assert inside("cat", "/app/part-7/7.txt") == "edited"
    write("project/part-8/8.txt", "password = hunter2hunter2")
    assert "is not in git: project/part-8/8.txt" in in_process("build", "--engine=builtin", status=2).stderr


def environment():
    imgbuild("convert", IMAGE, "--sqsh", "now.sqsh")
    with mounted("now.sqsh") as root:
        return {path: facts for path, facts in listing(root / "opt/venv").items() if not path.endswith(".pyc")}


def installs(*lines):
    """Build with these requirements, and return the packages that uv has installed."""
    write("requirements.txt", "\n".join(lines))
    build()
    log = Path(os.environ["IMGBUILD_CACHE"], "logs/project-latest.build.log").read_text()
    return sorted(re.findall(r"\]  \+ (\w+)==", log))


@pytest.mark.heavy
def test_a_new_dependency_is_all_that_is_installed_and_any_other_change_starts_afresh(python_base, index, other_index):
    for server, name in ((index, "usual"), (other_index, "other")):
        for release in (("demo", "1.0", ["helper"]), ("helper", "1.0", []), ("more", "1.0", [])):
            server.publish(*release, name)
    recipe(python_base, "{use: python, with: {requirements: requirements.txt}}")
    usual = f"-i {index.url}"
    assert installs(usual, "demo") == ["demo", "helper"]
    assert installs(usual, "demo", "more") == ["more"]
    resumed = environment()
    assert installs(usual, "helper", "more") == ["helper", "more"] and set(installed()) == {"helper", "more"}
    assert installs(f"-i {other_index.url}", "demo", "more") == ["demo", "helper", "more"]
    assert {build_name for _, build_name in installed().values()} == {"other"}
    index.publish("helper", "2.0")
    installs(usual, "demo", "more", "helper<2")
    assert {path for path, facts in environment().items() if resumed.get(path) != facts} <= {
        f"lib/python3.13/site-packages/helper-1.0.dist-info/{name}" for name in ("RECORD", "REQUESTED")
    }
    assert installs(usual, "more", "demo") == ["demo", "helper", "more"] and installed()["helper"][0] == "2.0"


@pytest.mark.heavy
def test_a_new_conda_package_leaves_the_others_layer_alone(python_base):
    layers = []
    for packages in ("zlib", "zlib, bzip2", "bzip2"):
        recipe(python_base, f"{{use: conda, with: {{packages: [{packages}]}}}}")
        build()
        assert ("zlib" in inside("ls", "/opt/conda/conda-meta")) == ("zlib" in packages)
        layers.append(imgbuild_json("convert", IMAGE, "--sqsh=a.sqsh")["layers"])
    assert layers[1] == layers[0] + 1 == layers[2] + 1


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["builtin", "docker"])
def test_an_edit_compiles_what_it_changes_and_gives_a_clean_builds_program(python_base, engine):
    for number in range(4):
        write(f"part{number}.c", f'const char *part{number}(void) {{ return "{engine} {number}"; }}')
    write("main.c", "int puts(const char *); const char *part0(void); int main(void) { return puts(part0()) < 0; }")
    count = 'COMMAND grep -c \\"Result: cache_miss\\" /src/log OUTPUT_FILE /staged/usr/local/misses'
    count = f'install(CODE "execute_process({count})")'
    text = "cmake_minimum_required(VERSION 3.20)\nproject(a C)\nfile(GLOB all *.c)\nadd_executable(a ${all})\n"
    write("CMakeLists.txt", f"{text}install(TARGETS a)\n{count}\n")
    recipe(python_base, "env: {CCACHE_LOGFILE: /src/log}", "use: cmake")

    def built(*options):
        script = "a; cat /usr/local/misses; sha256sum /usr/local/bin/a"
        return imgbuild("run", "--engine", engine, *options, "--", "sh", "-c", script).stdout.split("\n")

    first = built()
    write("part0.c", 'const char *part0(void) { return "edited"; }')
    second, clean = built(), built("--no-cache")
    assert second[0] == "edited" and int(first[1]) - int(second[1]) >= 4 and second[2] == clean[2]
