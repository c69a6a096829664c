"""Times imgbuild beside `apptainer build` and `enroot import`, and prints the tables of docs/performance.md."""

import argparse
import functools
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from testbed.layouts import entry, layout
from testbed.machine import CHECKOUT, ROOT, clean_up, imgbuild, imgbuild_command, new_directory, prepared, run
from testbed.runtimes import mounted
from testbed.services import docker_daemon, docker_registry

RECIPE = Path(__file__).resolve().with_name("images.yaml")
IMAGES = ("science", "small-files")
ZSTD = "-comp zstd -Xcompression-level 3"
PATIENCE = 3600
READS = 7
LAST_RELEASE = "e3339ff"
MANY_FILES = 1_500_000
REBUILDS = 3


@dataclass
class Measured:
    seconds: float
    memory: int
    """The peak resident size of its largest process."""


def measure(*argv, env=None):
    os.sync()
    report = ROOT / "memory"
    started = time.monotonic()
    run("/usr/bin/time", "--format=%M", f"--output={report}", *argv, env=env, timeout=PATIENCE)
    return Measured(time.monotonic() - started, int(report.read_text()) * 1024)


def installed(source, python=sys.executable):
    """Install imgbuild as a user would, with its bytecode."""
    environment = new_directory("installed")
    run(python, "-m", "venv", environment)
    run(environment / "bin/pip", "install", "--quiet", source, env={"PYTHONPYCACHEPREFIX": None})
    return ["env", "-u", "PYTHONPYCACHEPREFIX", "-u", "PYTHONPATH", environment / "bin/imgbuild"]


def release(commit):
    source = new_directory("released")
    run("sh", "-c", f'git -c safe.directory="$0" -C "$0" archive {commit} | tar -x -C "$1"', CHECKOUT, source)
    return source


def ours(source, directory, zstd, command=None):
    options = [
        "--sqsh",
        directory / "a.sqsh",
        "--sif",
        directory / "a.sif",
        "--compression",
        "zstd" if zstd else "gzip",
    ]
    return measure(
        *(command or imgbuild_command()), "convert", source, *options, env={"IMGBUILD_CACHE": directory / "cache"}
    )


def apptainer(source, directory, zstd):
    options = ["--force", "--no-https", *(["--mksquashfs-args", ZSTD] if zstd else [])]
    env = {"APPTAINER_CACHEDIR": directory / "cache"}
    return measure("apptainer", "build", *options, directory / "a.sif", source, env=env)


def enroot(source, directory, zstd):
    env = {
        "ENROOT_ALLOW_HTTP": "y",
        "ENROOT_CACHE_PATH": directory / "cache",
        "ENROOT_SQUASH_OPTIONS": ZSTD * zstd or None,
    }
    replace = 'rm -f "$0" && exec enroot import --output "$0" "$1"'
    return measure("sh", "-c", replace, directory / "a.sqsh", source.replace("/bench", "#bench"), env=env)


PEERS = {"`apptainer build`": apptainer} | ({"`enroot import`": enroot} if shutil.which("enroot") else {})


@functools.cache
def own_tool():
    return functools.partial(ours, command=installed(CHECKOUT))


def megabytes(count):
    return f"{count / 1e6:,.0f} MB"


def table(title, *rows):
    print(f"\n{title}\n")
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def build(variant, change, *options):
    words = ["--recipe", RECIPE, "--variant", variant, "--bootstrap", "--set", f"change={change}", *options]
    return imgbuild("build", *words, timeout=PATIENCE)


def publish(variant, registry):
    """The image before and after its change."""
    for change in (0, 1):
        build(variant, change, "--engine=docker", f"--image={registry}/bench", f"--tag-suffix=-{change}", "--push")
    size = run("docker", "image", "inspect", "--format={{.Size}}", f"{registry}/bench:{variant}-0").stdout
    return [f"docker://{registry}/bench:{variant}-{change}" for change in (0, 1)], int(size)


def compare(variant, registry):
    """Prints the image's table, and returns the SIF that each tool wrote with its defaults."""
    sources, size = publish(variant, registry)
    rows, sifs = [], {}
    for zstd in (False, True):
        setting, times = "zstd 3" if zstd else "defaults", {}
        own = {"imgbuild": own_tool()}
        tools = own | PEERS
        pairs, written = {name: [] for name in tools}, {}
        # A machine's speed drifts, so imgbuild runs before, between and after the peers.
        for name in [*own, *(name for peer in PEERS for name in (peer, *own))]:
            print(f"{variant}: {name}, {setting}", file=sys.stderr)
            directory = new_directory("output")
            pairs[name].append([tools[name](source, directory, zstd) for source in sources])
            written[name] = max(path.stat().st_size for path in directory.glob("a.*"))
            if not zstd and name in ("imgbuild", *PEERS) and (directory / "a.sif").exists():
                sifs[name] = (directory / "a.sif").rename(new_directory("kept") / "a.sif")
            shutil.rmtree(directory)
        for name, measured in pairs.items():
            times[name] = [statistics.median(pair[n].seconds for pair in measured) for n in (0, 1)]
            sizes = max(result.memory for pair in measured for result in pair), written[name]
            rows.append([name, setting, *(f"{seconds:.1f} s" for seconds in times[name]), *map(megabytes, sizes)])
        ratios = [f"**{sum(times[peer][n] for peer in PEERS) / times['imgbuild'][n]:.1f} times**" for n in (0, 1)]
        rows.append(["the peers together, over imgbuild", setting, *ratios, "", ""])
    table(f"{variant}, {megabytes(size)}", ["", "setting", "cold", "after a 1 MB change", "memory", "file"], *rows)
    return sifs


def reading(sifs):
    code = "import scipy, scipy.linalg, scipy.optimize, scipy.stats"

    def through_kernel(sif):
        with mounted(sif) as root:
            return measure("chroot", root, "python3", "-c", code).seconds

    def through_apptainer(sif):
        return measure("apptainer", "exec", "--userns", "--cleanenv", "--no-home", sif, "python3", "-c", code).seconds

    rows = []
    for way, start in (("mounted by the kernel", through_kernel), ("`apptainer exec --userns`", through_apptainer)):
        rounds = [[start(sif) for sif in sifs.values()] for _ in range(READS)]
        rows.append([way, *(f"{statistics.median(column):.2f} s" for column in zip(*rounds, strict=True))])
    table(f"`{code}`, from a fresh mount", ["SIF written by", *sifs], *rows)


def inside_builds():
    """Conversion is the build's last part, so it lasts from the end of the one before to the end of `Writing`."""
    rows = []
    for engine in ("docker", "buildah"):
        options = ["--engine", engine, "--format", "sqsh,sif", "--output", new_directory("built")]
        build("science", 0, *options)
        times = []
        for change in range(2, 2 + REBUILDS):
            os.sync()
            words = ["build", "--recipe", RECIPE, "--variant=science", "--bootstrap", f"--set=change={change}"]
            argv = list(map(str, [*imgbuild_command(), *words, *options]))
            with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
                ends = {line.split()[0]: time.monotonic() for line in process.stderr if ": done in " in line}
            assert process.returncode == 0
            times.append(ends["Writing"] - ends["Checking"])
        rows.append([engine, f"{statistics.median(times):.1f} s"])
    table("science, inside `build --format sqsh,sif`", ["engine", "converting, after a 1 MB change"], *rows)


def scaling():
    text = b"".join(path.read_bytes() for path in sorted(Path(os.__file__).parent.glob("*.py")))
    rows = []
    for size in (200_000_000, 2_000_000_000):
        directory = new_directory("scale")
        layout(directory / "image", [[entry("one", (text * (size // len(text) + 1))[:size])]], compression="+zstd")
        result = ours(directory / "image", directory, zstd=False)
        rows.append([megabytes(size), f"{result.seconds:.1f} s", megabytes(result.memory)])
        shutil.rmtree(directory)
    table("One file of text, from an OCI layout", ["size", "cold", "memory"], *rows)


def many_files():
    directory = new_directory("many")
    name = "opt/project/lib/python3.12/site-packages/package{}/module_{}.py"
    files = (entry(name.format(n // 50, n), b"# %d\n" % n * 20, mtime=1_700_000_000 + n) for n in range(MANY_FILES))
    layout(directory / "image", [files], compression="+zstd")
    result = own_tool()(directory / "image", directory, zstd=False)
    shutil.rmtree(directory)
    row = [f"{result.seconds:.1f} s", megabytes(result.memory)]
    table(f"{MANY_FILES:,} files in one layer, from an OCI layout", ["cold", "memory"], row)


def describe_machine():
    processor = re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1] or os.uname().machine
    filesystem = run("findmnt", "--noheadings", "--output=FSTYPE", "--target", ROOT).stdout.strip()
    versions = [run("apptainer", "--version").stdout.strip()]
    versions += [f"enroot {run('enroot', 'version').stdout.strip()}" if shutil.which("enroot") else "no enroot"]
    print(f"{len(os.sched_getaffinity(0))} cores of {processor}, {filesystem}; {', '.join(versions)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", choices=IMAGES, help="only this image")
    arguments = parser.parse_args()
    with prepared(), docker_daemon(), docker_registry() as registry:
        describe_machine()
        for variant in [arguments.image] if arguments.image else IMAGES:
            sifs = compare(variant, registry)
            if variant == "science":
                reading(sifs)
                inside_builds()
        scaling()
        many_files()


if __name__ == "__main__":
    try:
        main()
    finally:
        clean_up()
