"""Times `srun --container-image` with imgbuild's importer and with pyxis's own, for docs/performance.md."""

import contextlib
import re
import shutil
import subprocess
import time

from convert import RECIPE, build, describe_machine, installed, table
from testbed.machine import (
    CHECKOUT,
    TOOLS,
    clean_up,
    imgbuild_command,
    new_directory,
    prepared,
    run,
    user_variables,
    write,
)
from testbed.services import docker_daemon, docker_registry
from testbed.slurm import PLUGIN, slurm

CASES = {"cold": 0, "again": 0, "after a 1 MB change": 1}


def timed_srun(cluster, name, directory):
    """Return the time until pyxis has the squashfs, and the time of the whole command."""
    variables = [f"{name}={directory}" for name in ("IMGBUILD_CACHE", "XDG_CACHE_HOME", "XDG_DATA_HOME", "TMPDIR")]
    argv = [*cluster(True), *variables, "srun", f"--container-image={name}", "true"]
    run("sync")
    started, marks = time.monotonic(), {}
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            marks[(re.findall(r"pyxis: (import\w+)", line) or [line])[0]] = time.monotonic()
    assert process.returncode == 0, list(marks)
    return marks["imported"] - marks["importing"], time.monotonic() - started


def start_sites(stack):
    """Return a cluster for each way to import, with a registry that has both versions of the image."""
    importer = installed(CHECKOUT, TOOLS / "bin/python")[-1].with_name("imgbuild-pyxis")
    # pyxis does not pass this variable on from a job.
    enroot = write(
        new_directory("bin") / "enroot", f'#!/bin/sh\nENROOT_ALLOW_HTTP=y exec {shutil.which("enroot")} "$@"', 0o755
    )
    env, sites = {"PATH": f"{enroot.parent}:{user_variables()['PATH']}"}, {}
    for tool, program in (("imgbuild-pyxis", importer), ("pyxis's own import", None)):
        cluster = stack.enter_context(slurm(importer=program, slurmd_env=env))
        sites[tool] = cluster, (registry := stack.enter_context(docker_registry(inside=cluster())))
        for change in (0, 1):
            options = ["--variant=science", "--bootstrap", "--engine=docker", f"--set=change={change}", "--push"]
            options += [f"--recipe={RECIPE}", f"--image={registry}/bench", f"--tag-suffix=-{change}"]
            run(*cluster(), *imgbuild_command(), "build", *options)
    return sites


def main():
    if not PLUGIN:
        print("pyxis is not installed, so its importer is not timed")
        return
    with prepared(), docker_daemon(), contextlib.ExitStack() as stack:
        describe_machine()
        build("science", 0, "--engine=docker")  # Here, where the package mirror can be reached.
        sites = start_sites(stack)
        times = {}
        for tool, (cluster, registry) in sites.items():
            directory = new_directory("node")
            directory.chmod(0o1777)
            for case, change in CASES.items():
                names = [f"docker://{registry}/bench:{tag}" for tag in (f"science-{change}", "latest")]
                run(*cluster(), "skopeo", "copy", "--src-tls-verify=false", "--dest-tls-verify=false", *names)
                times[tool, case] = timed_srun(cluster, f"{registry}#bench:latest", directory)
            shutil.rmtree(directory)
        ours, theirs = sites
        for number, title in enumerate(("The import", "The whole srun")):
            seconds = {key: pair[number] for key, pair in times.items()}
            rows = [[tool, *(f"{seconds[tool, case]:.1f} s" for case in CASES)] for tool in sites]
            rows.append(["ratio", *(f"{seconds[theirs, case] / seconds[ours, case]:.1f}" for case in CASES)])
            table(f"{title}, of the image science", ["", *CASES], *rows)


if __name__ == "__main__":
    try:
        main()
    finally:
        clean_up()
