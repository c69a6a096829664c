"""dist.py DIRECTORY: writes an archive of imgbuild with its own Python, for this processor and glibc 2.28 or later.

imgbuild-VERSION/
    bin/            the launcher, and pyxis's importer
    python/         conda-forge's Python, with imgbuild and its libraries in site-packages
    licenses/       those of the conda packages; each library has its own in site-packages
"""

import asyncio
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

import rattler

from imgbuild.system import git

CHECKOUT = Path(__file__).resolve().parents[1]
PYTHON = "3.13"
GLIBC_MINOR = 28
LIBRARY = Path(f"lib/python{PYTHON}")
UNUSED = (
    *("test", "idlelib", "tkinter", "turtledemo", "ensurepip", "sqlite3", "curses", "dbm", "pydoc_data", "config-*"),
    *(f"lib-dynload/{name}*" for name in ("_test", "_tkinter", "_sqlite3", "_curses", "readline", "_dbm", "_gdbm")),
)


async def install_python(prefix: Path) -> None:
    oldest = rattler.VirtualPackageOverrides(libc=rattler.Override.string(f"2.{GLIBC_MINOR}"))
    machine = rattler.VirtualPackage.detect(oldest)
    records = await rattler.solve(
        ["conda-forge"], [f"python {PYTHON}.* *_cp{PYTHON.replace('.', '')}"], virtual_packages=machine
    )
    # Python finds its files from where it runs. The path that conda writes into them only has to be harmless.
    await rattler.install(records, prefix, show_progress=False, alternative_target_prefix="/opt/imgbuild/python")


def copy_python(prefix: Path, target: Path) -> None:
    """Copy the interpreter, the parts of its library that a command line uses, and the libraries that they load."""
    (target / "bin").mkdir(parents=True)
    shutil.copy(prefix / "bin/python3", target / "bin")
    shutil.copytree(prefix / LIBRARY, target / LIBRARY, ignore=shutil.ignore_patterns("__pycache__"))
    for path in [path for pattern in UNUSED for path in (target / LIBRARY).glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    programs = [prefix / path.relative_to(target) for path in elf_files(target)]
    loaded = subprocess.run(["ldd", *programs], check=True, capture_output=True, text=True).stdout
    for path in {Path(name).parent.resolve() / Path(name).name for name in re.findall(r"=> (/.*) \(", loaded)}:
        if path.is_relative_to(prefix):
            shutil.copy(path, target / "lib")


def copy_licences(prefix: Path, python: Path, target: Path) -> None:
    for record in (json.loads(path.read_text()) for path in prefix.glob("conda-meta/*.json")):
        if any((python / name).exists() for name in record["files"]):
            shutil.copytree(Path(record["extracted_package_dir"], "info/licenses"), target / record["name"])


def install_imgbuild(python: Path, scratch: Path) -> None:
    pip, site = [sys.executable, "-m", "pip", "--quiet"], python / LIBRARY / "site-packages"
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", scratch, CHECKOUT], check=True)
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, GLIBC_MINOR + 1))]
    options = [f"--platform={tag}_{platform.machine()}" for tag in tags]
    options += [f"--python-version={PYTHON}", "--only-binary=:all:", "--no-compile", "--root-user-action=ignore"]
    subprocess.run([*pip, "install", *options, "--upgrade", "--target", site, *scratch.glob("*.whl")], check=True)
    shutil.rmtree(site / "bin")
    # pip has recorded the scratch directory. `init --github` needs to know where the source is published.
    origin = {"url": git.web_address(CHECKOUT), "vcs_info": {"vcs": "git", "commit_id": git.revision(CHECKOUT)}}
    next(site.glob("imgbuild-*/direct_url.json")).write_text(json.dumps(origin))
    # Unchecked, because copying the archive's files changes their times, and its user may not be able to write here.
    compiling = ["-q", "-j0", "--invalidation-mode=unchecked-hash", "-s", python, python / LIBRARY]
    subprocess.run([python / "bin/python3", "-I", "-B", "-m", "compileall", *compiling], check=True)


def elf_files(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("*") if path.is_file() and path.read_bytes().startswith(b"\x7fELF")]


def check_glibc(directory: Path) -> None:
    for path in elf_files(directory):
        if (minor := max(map(int, re.findall(rb"\0GLIBC_2\.(\d+)", path.read_bytes())), default=0)) > GLIBC_MINOR:
            sys.exit(f"{path.relative_to(directory)} needs glibc 2.{minor}")


def owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return member


def main(output: Path, scratch: Path) -> None:
    version = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
    prefix, top = scratch / "conda", scratch / f"imgbuild-{version}"
    asyncio.run(install_python(prefix))
    copy_python(prefix, top / "python")
    copy_licences(prefix, top / "python", top / "licenses")
    install_imgbuild(top / "python", scratch)
    check_glibc(top)
    (top / "bin").mkdir()
    shutil.copy(CHECKOUT / "scripts/launcher.sh", top / "bin/imgbuild")
    shutil.copy(CHECKOUT / "scripts/imgbuild-pyxis.sh", top / "bin/imgbuild-pyxis")
    shutil.copy(CHECKOUT / "LICENSE", top)
    with tarfile.open(scratch / "archive", "w:gz", compresslevel=6) as archive:
        archive.add(top, top.name, filter=owned_by_root)
    output.mkdir(parents=True, exist_ok=True)
    print(shutil.move(scratch / "archive", output / f"{top.name}-linux-{platform.machine()}.tar.gz"), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(sys.argv[1]), Path(directory).resolve())
    # rattler's threads can crash the interpreter while it shuts down.
    os._exit(0)
