"""install.py REQUEST RELEASE: makes the conda environment that a JSON file describes, with that py-rattler."""

import asyncio
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

TOOLS = "/opt/imgbuild-rattler"
CACHE = "/tmp/rattler"


def get_rattler(version):
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-cache-dir", "--disable-pip-version-check"]
    install += ["--only-binary=:all:", f"--target={TOOLS}", f"py-rattler=={version}"]
    subprocess.run(install, env={**os.environ, "PIP_ROOT_USER_ACTION": "ignore"}, check=True)
    sys.path.insert(0, TOOLS)
    return importlib.import_module("rattler")


async def main(request, rattler):
    alias = os.environ.get("CONDA_CHANNEL_ALIAS")
    config = rattler.ChannelConfig(alias.rstrip("/") + "/") if alias else rattler.ChannelConfig()
    # What counts is the cluster, not the driver and processor of the machine that builds.
    os.environ["CONDA_OVERRIDE_CUDA"] = request["cuda"]
    detected = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
    machine = [package for package in detected if package.into_generic().name.normalized != "__archspec"]
    named = [spec.partition("::")[0] for spec in request["specs"] if "::" in spec]
    names = dict.fromkeys([*request["channels"], *(name for name in named if "/" not in name)])
    channels = [rattler.Channel(name, config) for name in names]
    specs = [rattler.MatchSpec(spec) for spec in request.get("pins", request["specs"])]
    priority = rattler.ChannelPriority.Flexible  # conda's default
    records = await rattler.solve(channels, specs, virtual_packages=machine, channel_priority=priority)
    await rattler.install(records, target_prefix=request["prefix"], execute_link_scripts=True, show_progress=False)
    if "record" in request:  # For `imgbuild lock`.
        Path(request["record"]).parent.mkdir(parents=True, exist_ok=True)
        Path(request["record"]).write_text("".join(sorted(map(pin, records))))


def pin(record):
    digest = f"sha256={record.sha256.hex()}" if record.sha256 else f"md5={record.md5.hex()}"
    return f"{record.name.normalized} =={record.version} {record.build}[{digest}]\n"


os.environ["RATTLER_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = CACHE
try:
    asyncio.run(main(json.loads(Path(sys.argv[1]).read_text()), get_rattler(sys.argv[2])))
except Exception as error:  # rattler's errors have no common class.
    print(f"cannot make the conda environment: {error}", file=sys.stderr, flush=True)
    os._exit(1)
subprocess.run(["rm", "-rf", CACHE, TOOLS], check=False)
# rattler's threads can crash the interpreter while it shuts down.
os._exit(0)
