"""conda_install.py PREFIX SPEC...: installs conda-forge packages on a machine that has no conda."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def main(prefix: str, *specs: str) -> None:
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    os.umask(0o022)
    asyncio.run(main(*sys.argv[1:]))
    # rattler's threads can crash the interpreter while it shuts down.
    os._exit(0)
