"""Stand-ins for what only a vendor's site has, served on loopback. `standins/` holds their sources."""

import hashlib
import io
import tarfile
import zipfile
from pathlib import Path

import pytest

from testbed.bases import derive
from testbed.machine import new_directory, run, write
from testbed.runtimes import docker_run
from testbed.services import serving, web_server

SOURCES = Path(__file__).with_name("standins")
# What Kitware's programs take from the system.
PARAVIEW_NEEDS = ["libX11.so.6", "libXcursor.so.1", "libXfixes.so.3", "libXrender.so.1", "libxcb.so.1", "libGL.so.1"]
PARAVIEW_NEEDS += ["libGLX.so.0", "libcrypt.so.1", "libgomp.so.1", "libstdc++.so.6", "libmpi.so.12"]
PARAVIEW_PROGRAMS = ["pvbatch", "pvserver", "pvdataserver", "pvrenderserver"]
ISAAC_SIM = """
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv
COPY files/ /isaac-sim/
RUN /isaac-sim/assemble
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=all
RUN useradd --uid 1234 --home /isaac-sim isaac-sim && chown -R 1234 /isaac-sim && chmod -R o-rwx /isaac-sim
RUN echo 'export TZ=UTC; alias python=/isaac-sim/python.sh' >/isaac-sim/.bashrc
USER 1234
WORKDIR /isaac-sim
HEALTHCHECK CMD ["/isaac-sim/ready"]
ENTRYPOINT ["/bin/sh", "-c", "/isaac-sim/runheadless.sh"]
"""


def files_of(name):
    return {path.name: path.read_text() for path in [*(SOURCES / name).iterdir(), SOURCES / "benchmark.c"]}


def tarball(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in sorted(files.items()):
            data = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(f"stand-in/{name}")
            member.size, member.mode = len(data), 0o755
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def library(directory, soname, source=""):
    """A stand-in for a shared library, which defines only what the C source does."""
    path = directory / soname
    run("gcc", "-shared", "-fPIC", f"-Wl,-soname,{soname}", "-o", path, write(directory / "library.c", source))
    return path


def paraview_tarball():
    directory = new_directory("paraview")
    needed = [library(directory, soname) for soname in PARAVIEW_NEEDS]
    source = write(directory / "main.c", "int main(void) { return 0; }")
    run("gcc", "-o", directory / "program", source, "-Wl,--no-as-needed", *needed)
    files = {f"bin/{name}": files_of("paraview")["launcher"] for name in [*PARAVIEW_PROGRAMS, "pvpython"]}
    files |= {"bin/pvbatch-real": (directory / "program").read_bytes(), "bin/mpiexec": "#!/bin/sh\nexit 1\n"}
    return tarball(files)


def wheel(name, version, files, requires=()):
    """The file name and the bytes of a wheel."""
    stem, buffer = f"{name}-{version}", io.BytesIO()
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    about = {
        "METADATA": "\n".join(fields + [f"Requires-Dist: {requirement}" for requirement in requires]),
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, text in (files | {f"{stem}.dist-info/{key}": text for key, text in about.items()}).items():
            archive.writestr(zipfile.ZipInfo(path), text)
    return f"{stem}-py3-none-any.whl", buffer.getvalue()


def isaaclab_wheels(base):
    """Stand-ins for Isaac Lab and what it requires, and the base's own pip, by file name.

    Isaac Lab wants a newer torch than the base bundles. It sets no lower bound for hydra-core, and the newest
    hydra-core cannot be had with the newest omegaconf, so pip settles for one that does not import.
    """
    isaaclab = {
        "isaaclab/__init__.py": "",
        "isaaclab/__main__.py": "import sys; print('stand-in isaaclab', sys.prefix, sys.argv[1:])",
        "isaaclab/app.py": "class AppLauncher: pass",
    }
    pip = docker_run(base, "-c", "ls /usr/share/python-wheels/pip-*", options=["--entrypoint=sh"]).stdout.strip()
    return dict(
        [
            wheel("isaaclab", "3.0.0", isaaclab, ["torch==2.0", "omegaconf>=2", "hydra-core"]),
            wheel("torch", "2.0", {"torch/__init__.py": "__version__ = '2.0'"}),
            *(wheel("antlr", version, {}) for version in ("2.0", "3.0")),
            *(wheel("omegaconf", version, {}, [f"antlr=={version}"]) for version in ("2.0", "3.0")),
            wheel("hydra_core", "1.0", {"hydra.py": "raise ImportError('too old for this Python')"}),
            wheel("hydra_core", "1.3", {"hydra.py": ""}, ["antlr==2.0"]),
            (Path(pip).name, docker_run(base, pip, options=["--entrypoint=cat"], text=False).stdout),
        ]
    )


def package_index(wheels):
    """A web server whose every page lists all the wheels."""
    page = "".join(f'<a href="/{name}">{name}</a>' for name in wheels).encode()

    def answer(request):
        content = wheels.get(request.path.lstrip("/"))
        return (200, {}, content) if content else (200, {"Content-Type": "text/html"}, page)

    return web_server(answer)


def hpcx_tarball(base):
    install = "RUN apt-get update && apt-get install -y --no-install-recommends bzip2 gcc libc6-dev libopenmpi-dev"
    files = {f"files/{name}": text for name, text in files_of("hpcx").items()}
    image = derive("hpcx", f"FROM {base}\n{install}\nCOPY files/ /stand-in/\nRUN /stand-in/assemble", files)
    return docker_run(image, "tar", "-C", "/", "-cjf", "-", "hpcx", text=False).stdout


def isaac_sim_base(base):
    files = {f"files/{name}": text for name, text in files_of("isaac-sim").items()}
    return derive("isaac-sim", f"FROM {base}{ISAAC_SIM}", files)


@pytest.fixture(scope="session")
def stand_ins(debian):
    """Gives `stand_ins(block...)`: the options that make those blocks fetch a stand-in."""
    makers = {
        "mpich-pmix": lambda: tarball(files_of("mpich")),
        "osu": lambda: tarball(files_of("osu")),
        "imb": lambda: tarball(files_of("imb")),
        "paraview": paraview_tarball,
        "hpcx": lambda: hpcx_tarball(debian),
    }
    served = {}

    def options(*blocks):
        for block in blocks:
            if f"/{block}" not in served:
                served[f"/{block}"] = makers[block]()
            yield f"--set={block}.url=http://{server.address}/{block}"
            yield f"--set={block}.sha256={hashlib.sha256(served[f'/{block}']).hexdigest()}"

    with serving(served) as server:
        yield options
