"""Start-up files and settings that break on a cluster, for images that imgbuild bakes and ones that it does not."""

import json
import os
from pathlib import Path

import pytest

from testbed.bases import derive
from testbed.layouts import entry, host_programs, layout, tar
from testbed.machine import imgbuild_json, new_directory, run, write

# A command line of its own, so that it is not mistaken for one of another worker's.
SIMULATOR = f"sleep 1000.{os.getpid()}"
BASHRC = r"""
case $- in *i*) ;; *) return;; esac
echo welcome
export LAB_PATH=/workspace/lab
alias python3=/sim/python.sh
alias pip='/sim/python.sh -m pip'
alias trainer='trainer --fast'
alias jupyter='python3 -m jupyter'
alias ls='ls --color=auto'
alias rm='rm -i'
alias ..='cd ..' 2>/dev/null
export PATH=/opt/app/bin:$PATH
export LD_LIBRARY_PATH=/opt/app/lib:$LD_LIBRARY_PATH
export FLAGS="$FLAGS -g"
export DATA=$HOME/data
export NODE=$(uname -n)
export WANDB_API_KEY=abc123
export TOKENIZERS_PARALLELISM=false
export TWO_LINES='one
it'\''s two'
. /opt/app/activate
"""
FILES = {
    "root/.bashrc": BASHRC,
    # Stands in for `conda activate`, `module load` and a ROS setup file.
    "opt/app/activate": 'module() { export LOADED="$1"; }\nmodule gcc/13\n',
    "etc/profile.d/blind.sh": "export PATH=/opt/site/bin:$PATH\n",
    "sim/python.sh": '#!/bin/sh\nexec python3 sim "$@"\n',
    "usr/bin/python3": "#!/bin/sh\nprintf '[%s]' python \"$@\"\n",
    "opt/app/bin/trainer": "#!/bin/sh\nprintf '[%s]' trainer \"$@\"\n",
    "opt/site/bin/site": "#!/bin/sh\n",
    "sim/runheadless.sh": f"#!/bin/sh\necho simulator\nexec {SIMULATOR}\n",
}
AWKWARD = {
    "SPACES": "-O2 -g",
    "QUOTES": 'say "hi", it\'s fine',
    "WRAPPED": '"wrapped"',
    "DOLLAR": "$ORIGIN/lib",
    "BRACES": "x${HOST_ONLY}y",
    "TICK": "`id`",
    "SLASH": "a\\b",
    "EMPTY": "",
    "ACCENTS": "é✓",
}
SIMULATOR = 'ENTRYPOINT ["/bin/sh", "-c", "/sim/runheadless.sh"]\nHEALTHCHECK CMD ["/sim/ready"]\n'
# What a Red Hat base does differently: no bash.bashrc, and profile.d is read by every bash.
RED_HAT = {
    "etc/profile": "PATH=/usr/local/sbin:$PATH\nexport HOSTNAME=$(uname -n) HISTSIZE=1000\n"
    'for i in /etc/profile.d/*.sh; do . "$i" >/dev/null; done\n[ -z "$BASH_VERSION" ] || . /etc/bashrc\n',
    "etc/bashrc": 'shopt -q login_shell || for i in /etc/profile.d/*.sh; do . "$i"; done\n',
    "root/.bash_profile": ". ~/.bashrc\nexport PATH=$HOME/.local/bin:$HOME/bin:$PATH\n",
    "root/.bashrc": ". /etc/bashrc\n" + BASHRC,
}


def trapped(name, base, more=SIMULATOR, files=None):
    copies = {f"tree/{path}": text for path, text in {**FILES, **(files or {})}.items()}
    return derive(name, f"FROM {base}\nCOPY tree/ /\nRUN chmod 700 /root\n{more}", copies)


def bake(name, base, recipe=""):
    """Build a recipe on a base, and give what `build --json` says, with the recipe's directory."""
    directory = new_directory(name)
    steps = f"steps:\n  - use: cluster-defaults\n  - env: {json.dumps(AWKWARD)}\n"
    write(directory / "imgbuild.yaml", f"name: {name}\nbase: {base}\n{steps}{recipe}")
    [built] = imgbuild_json("build", "--engine", "docker", "--format", "sqsh,sif", "--output", directory, cwd=directory)
    return {**built, "directory": directory}


@pytest.fixture(scope="session")
def baked_debian(debian):
    return bake("baked", trapped("debian", debian), "checks: [{run: trainer, expect: '[trainer][--fast]'}]")


@pytest.fixture(scope="session")
def handmade(busybox_root):
    """Gives `handmade(files, config)`: a layout with busybox, and with this machine's bash and setpriv."""
    root = run("tar", "-C", busybox_root, "-cf", "-", ".", text=False).stdout
    programs = tar([*host_programs("/bin/bash", "/usr/bin/setpriv"), entry("bin/.wh.setpriv")])

    def make(files, config, *layers):
        members = [entry(path, text.encode(), mode=0o755) for path, text in files.items()]
        env = dict(item.split("=", 1) for item in ["PATH=/usr/bin:/bin", *config.get("Env", ())])
        settings = {**config, "Env": [f"{name}={value}" for name, value in env.items()]}
        return layout(new_directory("handmade") / "image", [root, programs, members, *layers], settings, "")

    return make


def python_layer():
    """This machine's Python, with as little of the standard library as it needs to start."""
    [library] = [path.parent for path in Path("/usr/lib").glob("python3*/os.py")]
    modules = [library / "os.py", *(library / f"encodings/{name}.py" for name in ("__init__", "aliases", "utf_8"))]
    modules += [*library.glob("importlib/*.py"), library / "warnings.py", library / "types.py"]
    modules += [
        library / f"{name}.py"
        for name in ("contextlib", "functools", "operator", "keyword", "reprlib", "collections/__init__")
    ]
    members = [entry(str(path)[1:], path.read_bytes()) for path in modules]
    members += [entry(f"{str(library)[1:]}/lib-dynload/"), entry("usr/lib/python3/dist-packages/numpy.py=V='image'")]
    return [*host_programs("/usr/bin/python3"), *members]


def glvnd(glibc=b"GLIBC_2."):
    """A real library to stand in for libGLdispatch.so.0, which needs this series of glibc."""
    return next(Path("/usr/lib").glob("*/libz.so.1")).read_bytes().replace(b"GLIBC_2.", glibc)


@pytest.fixture(scope="session")
def vendors_image(handmade):
    """A layout with one trap of each kind that a job can meet."""
    files = {
        "start": '#!/bin/bash\nwords=("$@")\nexport SPARK_HOME=/opt/spark\nexec "${words[@]}"\n',
        "root/.bashrc": "export __GLX_VENDOR_LIBRARY_NAME=nvidia _JAVA_OPTIONS=-Xmx1g\n",
        "usr/lib/libvulkan.so.1": "",
    }
    more = [
        entry("opt/aligner/", mode=0o750),
        entry("opt/aligner/bin/align", b"#!/bin/sh\necho aligned\n", mode=0o700),
        entry("opt/aligner/.netrc=machine a password b", mode=0o644),
        entry("var/lib/aligner/", mode=0o777),
        entry("var/lib/aligner/index=seeded"),
        entry("var/lib/owned/", uid=1000),
        entry("usr/lib/libGLdispatch.so.0", glvnd(), mode=0o755),
    ]
    config = {"Entrypoint": ["/start"], "Volumes": {"/var/lib/aligner": {}, "/var/lib/owned": {}}}
    config["Env"] = ["PATH=/opt/aligner/bin:/usr/bin:/bin", "CUDA_VERSION=13.0", "NVIDIA_VISIBLE_DEVICES=all"]
    return handmade(files, config, python_layer(), more)
