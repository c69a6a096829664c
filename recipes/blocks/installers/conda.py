"""conda.py REQUEST RELEASE: makes the conda environment that a JSON file describes, with that py-rattler."""

import asyncio
import json
import os
import re
import shutil
import sys
from pathlib import Path

from tools import NOTE, TOOLS, downloads, library, run, write_manifests

CACHE = downloads("conda")
ALIAS = os.environ.get("CONDA_CHANNEL_ALIAS", "").rstrip("/")
REQUEST = json.loads(Path(sys.argv[1]).read_text())


async def solve(rattler, specs, channels=("conda-forge",), constraints=()):
    config = rattler.ChannelConfig(f"{ALIAS}/") if ALIAS else rattler.ChannelConfig()
    # What counts is the cluster, not the driver and processor of the machine that builds.
    os.environ["CONDA_OVERRIDE_CUDA"] = REQUEST["cuda"]
    detected = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
    machine = [package for package in detected if package.into_generic().name.normalized != "__archspec"]
    priority = getattr(rattler.ChannelPriority, "Flexible", rattler.ChannelPriority.Strict)  # conda's default
    sources = [rattler.Channel(name, config) for name in dict.fromkeys(channels)]
    specs, limits = ([rattler.MatchSpec(text) for text in texts] for texts in (specs, constraints))
    return await rattler.solve(sources, specs, constraints=limits, virtual_packages=machine, channel_priority=priority)


async def install(rattler, records, prefix):
    await rattler.install(records, target_prefix=str(prefix), execute_link_scripts=True, show_progress=False)


async def exactly(rattler, urls):
    """Return the records of these files, each URL#DIGEST. Nothing is solved."""
    usual = rattler.Channel("x").base_url.rpartition("/x")[0]
    specs = [rattler.MatchSpec(url.replace(usual, ALIAS or usual, 1)) for url in urls]
    found = await rattler.Gateway().query([], ["noarch"], specs, recursive=False)
    return [record for records in found for record in records]


async def from_pixi(rattler, manifest, environment, lock):
    """pixi itself reads its files. packages.py installs what they have from PyPI."""
    await install(rattler, await solve(rattler, ["pixi >=0.69"]), TOOLS / "pixi")
    command = [TOOLS / "pixi/bin/pixi", "list", "--json", "--no-install", f"--environment={environment}"]
    env = {**os.environ, "PIXI_HOME": "/tmp/conda", "PIXI_CACHE_DIR": "/tmp/conda"}
    if not Path(lock).exists():
        run(command[0], "lock", f"--manifest-path={manifest}", env=env)
    packages = json.loads(run(*command, "--locked", f"--manifest-path={manifest}", env=env))
    Path("/src/pixi.json").write_text(json.dumps([found for found in packages if found["kind"] == "pypi"]))
    conda = [found for found in packages if found["kind"] == "conda"]
    for found in conda:
        if not re.search(r"\.(conda|tar\.bz2)$", found["url"] or ""):
            sys.exit(f"{found['name']} is a conda package that pixi builds from source, which this block cannot do.")
    return await exactly(rattler, (f"{found['url']}#sha256:{found['sha256']}" for found in conda))


async def main():
    if sys.version_info[1] < 10:  # The last py-rattler for this Python fetches a newer one, which starts over.
        older = library("rattler", "py-rattler")
        await install(older, await solve(older, ["python 3.12.*", "pip"]), TOOLS / "newer")
        os.execv(TOOLS / "newer/bin/python", [TOOLS / "newer/bin/python", "-EsB", *sys.argv])
    rattler, pixi = library("rattler", f"py-rattler=={sys.argv[2]}"), REQUEST.get("pixi")
    if pixi:
        write_manifests()
    if "explicit" in REQUEST:
        records = await exactly(rattler, REQUEST["explicit"])
    elif pixi and (Path(pixi["lock"]).exists() or not REQUEST.get("pins")):
        records = await from_pixi(rattler, pixi["manifest"], pixi["environment"], pixi["lock"])
    else:
        named = [spec.rpartition("::")[0] for spec in REQUEST["specs"] if "::" in spec]
        specs, channels = REQUEST.get("pins") or REQUEST["specs"], [*REQUEST["channels"], *named]
        records = await solve(rattler, specs, channels, REQUEST.get("constraints", ()))
    await install(rattler, records, REQUEST["prefix"])
    if NOTE.exists():  # Installing makes the environment exactly these records, whatever it was.
        NOTE.write_text("any")
    if "record" in REQUEST:  # For `imgbuild lock`.
        Path(REQUEST["record"]).parent.mkdir(parents=True, exist_ok=True)
        Path(REQUEST["record"]).write_text("".join(sorted(map(pin, records))))


def pin(record):
    digest = f"sha256={record.sha256.hex()}" if record.sha256 else f"md5={record.md5.hex()}"
    return f"{record.name.normalized} =={record.version} {record.build}[{digest}]\n"


os.environ["RATTLER_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = str(CACHE)
try:
    asyncio.run(main())
except BaseException as error:  # rattler's errors have no common class.
    print(f"cannot make the conda environment: {error}", file=sys.stderr, flush=True)
    os._exit(1)
# Packages are kept, and lists of them are not, so that each build sees today's.
for directory in ("/tmp/conda", *CACHE.glob("repodata"), TOOLS / "newer", TOOLS / "pixi", *TOOLS.glob("rattler-*")):
    shutil.rmtree(directory, ignore_errors=True)
# rattler's threads can crash the interpreter while it shuts down.
os._exit(0)
