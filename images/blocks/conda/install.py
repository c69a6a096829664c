"""install.py FILE: makes the conda environment that the block's parameters in FILE describe."""

import asyncio
import json
import os
import sys
from pathlib import Path

from rattler import Channel, ChannelConfig, MatchSpec, VirtualPackage, VirtualPackageOverrides, install, solve


async def main(wanted):
    alias = os.environ.get("CONDA_CHANNEL_ALIAS")
    config = ChannelConfig(alias.rstrip("/") + "/") if alias else ChannelConfig()
    # What counts is the cluster, not the driver and processor of the machine that builds.
    os.environ["CONDA_OVERRIDE_CUDA"] = wanted["cuda"]
    detected = VirtualPackage.detect(VirtualPackageOverrides.from_env())
    machine = [package for package in detected if package.into_generic().name.normalized != "__archspec"]
    channels = [Channel(name, config) for name in wanted["channels"]]
    records = await solve(channels, list(map(MatchSpec, wanted["packages"])), virtual_packages=machine)
    await install(records, target_prefix=wanted["prefix"], execute_link_scripts=True, show_progress=False)


try:
    asyncio.run(main(dict(json.loads(Path(sys.argv[1]).read_text()))))
except Exception as error:  # rattler's errors have no common class.
    print(f"cannot make the conda environment: {error}", file=sys.stderr, flush=True)
    os._exit(1)
# rattler's threads can crash the interpreter while it shuts down.
os._exit(0)
