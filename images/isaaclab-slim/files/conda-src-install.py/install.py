"""install.py FILE: makes the conda environment that the block's parameters in FILE describe."""

import asyncio
import json
import os
import sys
from pathlib import Path

from rattler import Channel, ChannelConfig, GenericVirtualPackage, PackageName, Version, VirtualPackage, install, solve


async def main(wanted):
    alias = os.environ.get("CONDA_CHANNEL_ALIAS")
    config = ChannelConfig(alias.rstrip("/") + "/") if alias else ChannelConfig()
    # What counts is the cluster, not the driver and processor of the machine that builds.
    detected = (package.into_generic() for package in VirtualPackage.detect())
    machine = [package for package in detected if package.name.normalized not in ("__cuda", "__archspec")]
    if wanted["cuda"]:
        machine.append(GenericVirtualPackage(PackageName("__cuda"), Version(wanted["cuda"]), "0"))
    channels = [Channel(name, config) for name in wanted["channels"]]
    records = await solve(channels, wanted["packages"], virtual_packages=machine)
    await install(records, target_prefix=wanted["prefix"], execute_link_scripts=True, show_progress=False)


try:
    asyncio.run(main(dict(json.loads(Path(sys.argv[1]).read_text()))))
except Exception as error:  # rattler's errors have no common class.
    print(f"cannot make the conda environment: {error}", file=sys.stderr, flush=True)
    os._exit(1)
# rattler's threads can crash the interpreter while it shuts down.
os._exit(0)
