"""Our .sqsh and SIF beside those of `enroot import` and `apptainer build`, on each way to start an image."""

import functools

import pytest

from testbed.layouts import entry, layout
from testbed.machine import imgbuild, new_directory, run, write
from testbed.runtimes import apptainer, enroot_container, needs_enroot
from testbed.traps import python_layer

pytestmark = pytest.mark.usefixtures("work")
MAIN = b"import sys\nprint('main', *(open(name).read().count('\\n') for name in sys.argv[1:]))\n"
ECHO = ["/bin/sh", "-c", 'printf "[%s]" "$@"', "sh"]
AWKWARD = ["a b", "$HOME", "it's", ""]
# Each has a config, and arguments with what they must print. `reads.txt` is in the user's directory.
SHAPES = {
    "a tool": ({"Entrypoint": ["/bin/wc", "-l"]}, [(["reads.txt"], "2 reads.txt\n"), (["data"], "1 data\n")]),
    "a script": ({"Entrypoint": ["python3", "main.py"]}, [([], "main\n"), (["reads.txt"], "main 2\n")]),
    "a module": (
        {"Entrypoint": ["python3", "-m", "main"], "Cmd": ["data"]},
        [([], "main 1\n"), (["reads.txt"], "main 2\n")],
    ),
    "arguments": ({"Entrypoint": ECHO, "Cmd": ["x y"]}, [([], "[x y]"), (AWKWARD, "[a b][$HOME][it's][]")]),
    "a command": ({"Cmd": ["cat", "data"]}, [([], "image\n"), (["wc", "-l", "reads.txt"], "2 reads.txt\n")]),
}


@pytest.fixture(scope="module")
def made(busybox_root):
    root = run("tar", "-C", busybox_root, "-cf", "-", ".", text=False).stdout

    @functools.cache
    def make(name):
        directory, config = new_directory("shape"), {"WorkingDir": "/app", "Env": ["PATH=/usr/bin:/bin"]}
        app = [entry("app/main.py", MAIN), "app/data=image\n"]
        layers = [root, app, *([python_layer()] if "python3" in str(SHAPES[name][0]) else [])]
        layout(directory / "image", layers, config | SHAPES[name][0], "")
        imgbuild("convert", directory / "image", "--sif", directory / "ours.sif", "--sqsh", directory / "ours.sqsh")
        return directory

    return make


@pytest.mark.parametrize("name", SHAPES)
def test_our_sif_does_all_that_apptainers_own_does_and_keeps_the_workdir(made, name):
    write("reads.txt", "a\nb\n")
    run("apptainer", "build", "stock.sif", f"oci:{made(name)}/image")
    for arguments, expected in SHAPES[name][1]:
        assert apptainer("run", made(name) / "ours.sif", *arguments).stdout == expected
        stock = apptainer("run", "stock.sif", *arguments, status=None)
        # Apptainer's own run script ignores WORKDIR, and evaluates the arguments once more.
        assert stock.stdout == expected or stock.returncode or arguments is AWKWARD


@needs_enroot
@pytest.mark.parametrize("name", SHAPES)
def test_our_sqsh_does_what_enroots_own_does(made, registry, name):
    path = f"shapes/{name.split()[-1]}:1"
    run(
        "skopeo",
        "copy",
        "--format=v2s2",
        "--dest-tls-verify=false",
        f"oci:{made(name)}/image",
        f"docker://{registry}/{path}",
    )
    run("enroot", "import", "-o", "stock.sqsh", f"docker://{registry}#{path}", env={"ENROOT_ALLOW_HTTP": "y"})
    with enroot_container(made(name) / "ours.sqsh", False) as ours, enroot_container("stock.sqsh", False) as stock:
        for arguments, expected in SHAPES[name][1]:
            first, second = (start(*arguments, status=None) for start in (ours, stock))
            assert (first.returncode, first.stdout) == (second.returncode, second.stdout)
            assert "reads.txt" in arguments or first.stdout == expected
