"""Stand-ins for what only a vendor's site has, served on loopback. `standins/` holds their sources."""

import hashlib
import io
import tarfile
import zipfile
from pathlib import Path

import pytest

from testbed.bases import derive
from testbed.runtimes import docker_run
from testbed.services import serving

SOURCES = Path(__file__).with_name("standins")
PVBATCH = """#!/bin/sh
# Stands in for Kitware's launcher, which uses its own MPICH unless it is told to take the system's.
[ "$1" = --system-mpi ] || exec echo rank 0 of 1
/sbin/ldconfig -p | grep -q libmpi.so.12 && echo "$VTK_DEFAULT_OPENGL_WINDOW" && gl-selftest && exec mpi-selftest
"""
PARAVIEW = {
    "bin/pvbatch": PVBATCH,
    "bin/pvpython": "#!/bin/sh\necho stand-in paraview version 6.2.1\n",
    "bin/mpiexec": "#!/bin/sh\nexit 1\n",
}
ISAAC_SIM = """
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv && python3 -m venv /isaac-sim/kit/python
COPY *.sh /isaac-sim/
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
        for name, text in sorted(files.items()):
            member = tarfile.TarInfo(f"stand-in/{name}")
            member.size, member.mode = len(text.encode()), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def isaaclab_wheel():
    files = {
        "isaaclab/__main__.py": "import sys; print('stand-in isaaclab', sys.prefix, sys.argv[1:])",
        "isaaclab-3.0.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: isaaclab\nVersion: 3.0.0\n",
        "isaaclab-3.0.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "isaaclab-3.0.0.dist-info/RECORD": "",
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        for name, text in files.items():
            wheel.writestr(zipfile.ZipInfo(name), text)
    return buffer.getvalue()


def hpcx_tarball(base):
    install = "RUN apt-get update && apt-get install -y --no-install-recommends bzip2 gcc libc6-dev libopenmpi-dev"
    files = {f"files/{name}": text for name, text in files_of("hpcx").items()}
    image = derive("hpcx", f"FROM {base}\n{install}\nCOPY files/ /stand-in/\nRUN /stand-in/assemble", files)
    return docker_run(image, "tar", "-C", "/", "-cjf", "-", "hpcx", text=False).stdout


def isaac_sim_base(base):
    files = {
        "python.sh": '#!/bin/sh\nPATH=/isaac-sim/kit/python/bin:$PATH exec python3 "$@"\n',
        "runheadless.sh": "#!/bin/sh\necho simulator\nexec sleep 1000\n",
    }
    return derive("isaac-sim", f"FROM {base}{ISAAC_SIM}", files)


@pytest.fixture(scope="session")
def stand_ins(debian):
    """Gives `stand_ins(block...)`: the options that make those blocks fetch a stand-in."""
    makers = {
        "mpich-pmix": lambda: tarball(files_of("mpich")),
        "osu": lambda: tarball(files_of("osu")),
        "imb": lambda: tarball(files_of("imb")),
        "paraview": lambda: tarball(PARAVIEW),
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
