"""Times PingPong under --host-mpi, beside the same program and MPI outside the container, for docs/performance.md."""

import re
import statistics

from convert import describe_machine, table
from testbed.machine import CHECKOUT, clean_up, imgbuild, imgbuild_json, new_directory, prepared, run, write
from testbed.site_mpi import install_mpi
from testbed.slurm import PLUGIN, slurm, submit

PAIRS = 20
# Both nodes are one machine, so UCX would otherwise use shared memory between them too.
WAYS = {"TCP, under Apptainer": ("sif", 2, ["UCX_TLS=tcp"]), "shared memory, under Apptainer": ("sif", 1, [])}
WAYS |= {"shared memory, under pyxis": ("sqsh", 1, [])} if PLUGIN else {}


def figures(job):
    assert job.status == 0, job.output
    return [float(number) for number in re.search(r"pingpong (\S+) us (\S+) MB/s", job.output).groups()]


def main():
    with prepared(), slurm() as cluster:
        describe_machine()
        directory, prefix, rows = new_directory("pingpong"), install_mpi("mpich 5.0"), []
        recipe = write(directory / "imgbuild.yaml", "name: mpi\nbase: debian:trixie-slim\nsteps: [use: mpich]")
        [built] = imgbuild_json("build", "--recipe", recipe, "--bootstrap", "--engine=builtin", "--format=sif,sqsh")
        program, source = directory / "mpi-selftest", CHECKOUT / "recipes/blocks/mpi/mpi-selftest.c"
        run(prefix / "bin/mpicc", "-O2", f"-Wl,-rpath,{prefix}/lib", "-o", program, source, env={"MPICH_CC": "gcc"})
        for way, (kind, nodes, env) in WAYS.items():
            size = [f"--nodes={nodes}", "--ntasks=2"]
            options = [*size, f"--host-mpi={prefix}", f"--bind={program}", f"--results={directory}/%j"]
            inside = imgbuild("job", built[kind], *options, "--", program, "--pingpong").stdout
            outside = f"#!/bin/sh\nsrun --mpi=pmi2 {program} --pingpong"
            pairs = [
                [figures(submit(cluster, text, *size, user=True, env=env)) for text in (inside, outside)]
                for _ in range(PAIRS)
            ]
            for column, name in enumerate(("latency, us", "bandwidth, MB/s")):
                medians = [statistics.median(pair[side][column] for pair in pairs) for side in (0, 1)]
                ratio = statistics.median(one[column] / other[column] for one, other in pairs)
                rows.append([way, name, *(f"{median:g}" for median in medians), f"{ratio:.3f}"])
        table("PingPong with conda-forge's MPICH 5", ["through", "", "in the container", "outside", "ratio"], *rows)


if __name__ == "__main__":
    try:
        main()
    finally:
        clean_up()
