"""What the installers share. They run on Python 3.8, in a build stage, and nothing of theirs reaches the image.

tools.py NAME RELEASE installs a tool.
"""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

TOOLS = Path("/opt/imgbuild-tools")
# What this step has left for its next run, if the engine can resume it. It is empty unless this run is such a one.
NOTE = Path("/run/imgbuild-resume/note")


def downloads(name):
    """Return a directory that outlasts the build, if the engine has mounted one."""
    return kept if (kept := Path(f"/var/cache/imgbuild-{name}")).is_dir() else Path("/tmp", name)


def run(*words, **options):
    """Return what a program prints. Its messages go to stderr, and its failure is ours."""
    done = subprocess.run(list(map(str, words)), stdout=subprocess.PIPE, text=True, **options)
    if done.returncode:
        sys.exit(done.stdout or done.returncode)
    return done.stdout


def fetch(name, *requirements):
    """Install a tool from the host's package index, unless that has been done. Return its directory."""
    target = TOOLS / name
    install = [sys.executable, "-Es", "-m", "pip", "install", "-q", "--no-cache-dir", "--disable-pip-version-check"]
    install += ["--no-compile", "--only-binary=:all:", f"--target={target}", *requirements]
    env = {**os.environ, "PIP_ROOT_USER_ACTION": "ignore", "PIP_CONSTRAINT": ""}
    if not target.exists() and subprocess.run(install, env=env).returncode:
        if not env.pop("PIP_INDEX_URL", None):
            sys.exit(1)
        print(f"The host's package index lacks {requirements[0]}, so pip's default index is asked.", flush=True)
        run(*install, env=env)
    return target


def library(module, requirement):
    sys.path.insert(0, str(fetch(f"{module}-{sys.version_info[1]}", requirement)))
    importlib.invalidate_caches()
    return importlib.import_module(module)


def parse_toml(text):
    module = importlib.import_module("tomllib") if sys.version_info[1] >= 11 else library("tomli", "tomli")
    return module.loads(text)


def write_manifests():
    """Write the files that imgbuild has decoded, and return all that it has read from the projects."""
    read = json.loads(Path("/src/manifests.json").read_text())
    for path, text in read["files"].items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text, encoding="utf-8")
    return read


def version_if_outside(python, wanted):
    """Return an interpreter's version if it is not in that range, and otherwise ""."""
    from pip._vendor.packaging.specifiers import SpecifierSet

    asked = subprocess.run([python, "-c", "import sys; print('%d.%d.%d' % sys.version_info[:3])"], capture_output=True)
    version = asked.stdout.decode().strip() or "0"
    return "" if version in SpecifierSet(wanted) else version


if __name__ == "__main__":
    fetch(sys.argv[1], "==".join(sys.argv[1:]))
