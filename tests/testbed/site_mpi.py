"""MPIs that a site may have, outside any image, and stand-ins for a fabric's devices and its provider."""

import contextlib
import functools
import re
import sys
from pathlib import Path

import pytest

from testbed.machine import CHECKOUT, new_directory, run, write

OVER_LOOPBACK = "--env=OMPI_MCA_btl_tcp_if_include=lo"  # Open MPI would ignore the nodes' only interface.
# It prints its rank, and then the libraries that it has mapped.
MAPS_IN_C = r"""
#include <mpi.h>
#include <stdio.h>
#include <string.h>
int main(void) {
    char line[1000];
    int rank, size;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Barrier(MPI_COMM_WORLD);
    setlinebuf(stdout);
    printf("rank %d of %d\n", rank, size);
    for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);)
        if (strstr(line, "r-xp") && strchr(line, '/')) printf("mapped %s", strchr(line, '/'));
    MORE;
    return MPI_Finalize();
}
"""


def mapped(output, pattern):
    return {path for path in re.findall(r"(?m)^mapped (\S+)", output) if re.search(f"/{pattern}[^/]*$", path)}


def has_only_mpi_of(output, prefix):
    found = mapped(output, r"lib(mpi[.cf_]|uc[pst]\.|fabric)")
    return bool(mapped(output, r"libmpi\.so")) and all(path.startswith(f"{prefix}/") for path in found)


def compiled(output, source, *options):
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    run("gcc", "-x", "c", "-", "-x", "none", "-o", output, *options, typed=source)
    return Path(output).absolute()


def install_mpi(name):
    """`name` is a conda-forge package with its version, or "intel"."""
    prefix = new_directory("site") / "mpi"
    if name == "intel":
        run(
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--ignore-installed",
            "--prefix",
            prefix,
            "impi-rt==2021.16.1",
        )
    else:
        run(sys.executable, CHECKOUT / "scripts/conda_install.py", prefix, f"{name}.*")
    return prefix


@pytest.fixture(scope="session")
def site_mpi(machine):
    return functools.cache(install_mpi)


@contextlib.contextmanager
def with_port(cluster, kind, state="4: ACTIVE"):
    """Both nodes show a port in sysfs, as its driver would. There is no device behind it."""
    classes = new_directory("classes")
    run("cp", "-a", "/sys/class/.", classes, status=None)
    if kind == "Slingshot":
        write(classes / "cxi/cxi0/device/net/hsn0/operstate", "up\n" if "ACTIVE" in state else "down\n")
    else:
        name, layer = {
            "InfiniBand": ("mlx5_0", kind),
            "EFA": ("rdmap0s6", "Unspecified"),
            "RoCE": ("mlx5_0", "Ethernet"),
        }[kind]
        write(classes / f"infiniband/{name}/ports/1/state", f"{state}\n")
        write(classes / f"infiniband/{name}/ports/1/link_layer", f"{layer}\n")
    nodes = [["nsenter", "--mount", f"--target={pid.read_text().strip()}"] for pid in cluster.node_pids]
    for node in nodes:
        run(*node, "mount", "--bind", classes, "/sys/class")
    try:
        yield
    finally:
        for node in nodes:
            run(*node, "umount", "--lazy", "/sys/class")
