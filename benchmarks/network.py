"""Times conversions through a relay that limits each connection's rate, for docs/performance.md."""

import random
import shutil
import statistics

from convert import describe_machine, enroot, installed, measure, table
from testbed.layouts import entry
from testbed.machine import CHECKOUT, clean_up, new_directory, prepared
from testbed.network import Relay, upload
from testbed.services import docker_registry

RATE = 4_000_000
ROUNDS = 3
SHAPES = {"eight layers of 10 MB": [10_000_000] * 8, "one layer of 60 MB": [60_000_000]}


def converting(command, **variables):
    def convert(source, directory):
        words = ["convert", source, "--sqsh", directory / "a.sqsh", "--sif", directory / "a.sif"]
        return measure(*command, *words, env={"IMGBUILD_CACHE": directory / "cache", **variables})

    return convert


def skopeo(source, directory):
    """It uses one connection at a time here, and converts nothing."""
    return measure("skopeo", "copy", "--src-tls-verify=false", source, f"dir:{directory}/copy")


def main():
    with prepared(), docker_registry() as registry, Relay(registry, rate=RATE) as relay:
        describe_machine()
        tools = {"imgbuild": converting(installed(CHECKOUT))}
        tools["`skopeo copy`, which only downloads"] = skopeo
        if shutil.which("enroot"):
            tools["`enroot import`"] = lambda source, directory: enroot(source, directory, zstd=False)
        columns = []
        for number, sizes in enumerate(SHAPES.values()):
            layers = [[entry(f"f{n}", random.Random(f"{number} {n}").randbytes(size))] for n, size in enumerate(sizes)]
            upload(layers, f"{registry}/bench:{number}")
            times = {name: [] for name in tools}
            for name in list(tools) * ROUNDS:
                directory = new_directory("output")
                times[name].append(tools[name](f"docker://{relay.address}/bench:{number}", directory).seconds)
                shutil.rmtree(directory)
            medians = [statistics.median(seconds) for seconds in times.values()]
            columns.append([f"{median:.1f} s ({median / medians[0]:.1f} times)" for median in medians])
        table(f"Converting at {RATE / 1e6:g} MB/s a connection", ["", *SHAPES], *zip(tools, *columns, strict=True))


if __name__ == "__main__":
    try:
        main()
    finally:
        clean_up()
