"""Times the way from an edited line to a checked SIF, and a cold build, for docs/performance.md."""

import argparse
import contextlib
import os
import re
import shutil
import statistics
import subprocess
import time
from pathlib import Path

from convert import LAST_RELEASE, PATIENCE, describe_machine, installed, megabytes, release, table
from testbed.bases import DEBIAN, publish
from testbed.machine import CHECKOUT, clean_up, imgbuild, new_directory, prepared, run, write
from testbed.services import docker_daemon, docker_registry

ROUNDS = 2
QUICK_RUNS = 6  # In each round.
CHECKS = "gl-selftest | grep llvmpipe && python3 /app/solver.py"


def remote_base(registry):
    recipe = write(new_directory("base") / "imgbuild.yaml", "name: empty\nbase: debian:trixie-slim\n")
    imgbuild("build", "--recipe", recipe, "--bootstrap", "--engine", "docker")
    return publish(DEBIAN, registry)


class Project:
    """A copy of the project, and the commands that turn it into out/project-latest.sif."""

    def __init__(self, base, commands, *, generated=False, user=False):
        self.directory, self.commands, self.user, self.edits = new_directory("project"), commands, user, 0
        self.env = {"IMGBUILD_CACHE": self.directory / "cache", "DOCKER_BUILDKIT": "1"}
        shutil.copytree(Path(__file__).with_name("project"), self.directory, dirs_exist_ok=True)
        recipe = self.directory / "imgbuild.yaml"
        recipe.write_text(recipe.read_text().replace("debian:trixie-slim", base))
        (self.directory / "out").mkdir()
        (self.directory / "out").chmod(0o777)
        if generated:
            imgbuild("generate", cwd=self.directory)
        self.source = next(self.directory.glob("images/latest/**/solver.py" if generated else "solver.py"))

    def edit_and_build(self):
        self.edits += 1
        self.source.write_text(re.sub(r"EDIT = \d+", f"EDIT = {self.edits}", self.source.read_text()))
        os.sync()
        started = time.monotonic()
        for argv in self.commands:
            run(*argv, cwd=self.directory, env=self.env, user=self.user and argv != checking(), timeout=PATIENCE)
        seconds = time.monotonic() - started
        assert f"solved {self.edits} " in run(*checking(), cwd=self.directory).stdout
        return seconds


def checking():
    return ["apptainer", "exec", "--userns", "--cleanenv", "--no-home", "out/project-latest.sif", "sh", "-c", CHECKS]


def editing(ours, base):
    build, sif = ["build", "--recipe", "imgbuild.yaml", "--format", "sif", "--engine"], "out/project-latest.sif"
    quick = {
        "imgbuild, built-in engine": Project(base, [[*ours, *build, "builtin"]]),
        "imgbuild's last release, built-in engine": Project(
            base, [[*installed(release(LAST_RELEASE)), *build, "builtin"]]
        ),
        "imgbuild with Docker": Project(base, [[*ours, *build, "docker"]]),
    }
    by_docker = [
        ["docker", "build", "--network", "host", "--tag", "localhost/by-hand:1", "images/latest"],
        ["apptainer", "build", "--force", sif, "docker-daemon:localhost/by-hand:1"],
    ]
    by_definition = f"cd images/latest && apptainer build --force --fakeroot --no-https ../../{sif} Singularity.def"
    slow = {
        "`docker build`, then `apptainer build`": Project(base, [*by_docker, checking()], generated=True),
        "`apptainer build --fakeroot`": Project(
            base, [["sh", "-c", by_definition], checking()], generated=True, user=True
        ),
    }
    times = {name: [] for name in quick | slow}
    for project in (quick | slow).values():  # The first build fills the caches.
        project.edit_and_build()
    # A machine's speed drifts, so the tools take turns.
    for name in [*list(quick) * QUICK_RUNS, *slow] * ROUNDS:
        times[name].append((quick | slow)[name].edit_and_build())
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    rows = [
        [name, f"{median:.2f} s", f"{min(times[name]):.2f} to {max(times[name]):.2f} s", f"{median / own:.1f}"]
        for own in list(medians.values())[:1]
        for name, median in medians.items()
    ]
    size = megabytes((next(iter(quick.values())).directory / sif).stat().st_size)
    table(f"From an edited line to a checked SIF of {size}", ["", "median", "range", "over the first"], *rows)


def own_memory(pid):
    """Add up the resident memory of imgbuild and of its supervisors. The steps' processes are below those."""
    total = 0
    with contextlib.suppress(OSError):
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")).split()
        for number in (pid, *children):
            total += int(Path(f"/proc/{number}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    return total


def cold_build(ours, base, engine):
    directory, memory = new_directory("cold"), 0
    run("docker", "system", "prune", "--all", "--force")
    argv = [*ours, "build", "--recipe", CHECKOUT / "recipes/hpc.yaml", "--variant", "mpich-glvnd", "--base", base]
    argv += ["--engine", engine, "--format", "sqsh,sif"]
    env = os.environ | {"IMGBUILD_CACHE": str(directory / "cache"), "IMGBUILD_SCRATCH": str(directory)}
    os.sync()
    started = time.monotonic()
    with (directory / "log").open("w") as log:
        process = subprocess.Popen(argv, cwd=directory, env=env, stdout=log, stderr=log)
        while process.poll() is None:
            memory = max(memory, own_memory(process.pid))
            time.sleep(0.05)
    seconds = time.monotonic() - started
    assert process.returncode == 0, (directory / "log").read_text()
    shutil.rmtree(directory)
    return seconds, memory


def cold(ours, base):
    results = {"builtin": [], "docker": []}
    for engine in ("builtin", "docker", "docker", "builtin"):
        results[engine].append(cold_build(ours, base, engine))
    rows = [
        [engine, " and ".join(f"{seconds:.0f} s" for seconds, _ in runs), megabytes(max(memory for _, memory in runs))]
        for engine, runs in results.items()
    ]
    table(
        "mpich-glvnd to both files, with empty caches", ["engine", "two runs", "memory, without steps or daemon"], *rows
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["editing", "cold"])
    only = parser.parse_args().only
    with prepared(), docker_daemon(), docker_registry() as registry:
        describe_machine()
        ours, base = installed(CHECKOUT), remote_base(registry)
        for part in (editing, cold):
            if only in (None, part.__name__):
                part(ours, base)


if __name__ == "__main__":
    try:
        main()
    finally:
        clean_up()
