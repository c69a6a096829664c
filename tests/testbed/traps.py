"""Start-up files and settings that break on a cluster, for images that imgbuild bakes and ones that it does not."""

import json
import os

import pytest

from testbed.bases import derive
from testbed.machine import imgbuild_json, new_directory, write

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
