"""Times an edit from `submit` to its job's end, on an image with PyTorch's CUDA build, for docs/performance.md."""

import argparse
import os
import resource
import shutil
import statistics
import time

from rebuild import remote_base

from convert import LAST_RELEASE, PATIENCE, describe_machine, installed, measure, megabytes, release, table
from testbed.machine import CHECKOUT, clean_up, new_directory, prepared, run, write
from testbed.services import docker_daemon, docker_registry
from testbed.slurm import PLUGIN, slurm
from testbed.ssh import HOST, LoginNode

TORCH, SMALL = "torch==2.14.1", "numpy"
RUNTIMES = ["apptainer", *["pyxis"] * bool(PLUGIN)]
EDITS, IMPORTS = 5, 20
MANY_FILES = 100_000


def disk_used(directory):
    return int(run("du", "-sB1", directory, status=None).stdout.split()[0])


class Project:
    def __init__(self, tool, base, requirement, engine="builtin"):
        self.directory, self.storage, self.edits = new_directory("project"), new_directory("storage"), 0
        self._command = ["env", "-C", self.directory, *tool]
        self._options, self.memory = ["--recipe", "imgbuild.yaml", "--engine", engine], 0
        self._env = {
            "IMGBUILD_CACHE": self.storage / "cache",
            "IMGBUILD_SCRATCH": self.storage,
            "IMGBUILD_SSH_SECONDS": 60,
        }
        steps = "[{use: python, with: {requirements: requirements.txt}}, copy: {from: train.py, to: /app/}]"
        write(
            self.directory / "imgbuild.yaml",
            f"name: {self.directory.name.replace('_', 'x')}\nbase: {base}\nsteps: {steps}\n",
        )
        write(self.directory / "requirements.txt", f"{requirement}\n")
        self.edit()

    def edit(self):
        self.edits += 1
        write(self.directory / "train.py", f"print('edit {self.edits}.')\n")

    def call(self, name, *words, env=None):
        return measure(*self._command, name, *self._options, *words, env=self._env | (env or {}))

    def submit(self, login, runtime, start=0):
        """Return the seconds from an edit to the job's end. It starts at this fraction of a second."""
        self.edit()
        os.sync()
        time.sleep((start - time.time()) % 1)
        check = ["sh", "-c", f"python /app/train.py | grep -F 'edit {self.edits}.'"]
        measured = self.call("submit", "--host", HOST, "--runtime", runtime, "--follow", "--", *check, env=login.env)
        self.memory = max(self.memory, measured.memory)
        return measured.seconds

    def add_package(self, login):
        with (self.directory / "requirements.txt").open("a") as file:
            file.write("iniconfig\n")
        return self.submit(login, "apptainer")

    def remove(self):
        shutil.rmtree(self.storage)


def largest_sif(login):
    return max(login.home.glob("imgbuild/images/*.sif"), key=lambda path: path.stat().st_size)


def by_hand(login, project, *, shares_login):
    """Return the seconds that rsync and a bind mount take."""
    ssh = "ssh" + f" -oControlPath={login.directory}/master -oControlMaster=auto -oControlPersist=60" * shares_login
    job = f"srun apptainer exec --bind train.py:/app/train.py {largest_sif(login)} python /app/train.py"
    project.edit()
    line = f"rsync -e '{ssh}' {project.directory}/train.py {HOST}: && {ssh} {HOST} {job}"
    return measure("sh", "-c", f"({line}) >/dev/null 2>&1", env=login.env).seconds


def edits(login, small, large, engine):
    rows = []
    for runtime in RUNTIMES:
        for project in (small, large) * 2:  # The node has then run both parts before.
            project.submit(login, runtime)
        before, large.memory = set(login.home.rglob("*")), 0
        large.submit(login, runtime)
        added = sum(path.stat().st_size for path in set(login.home.rglob("*")) - before if path.is_file())
        by_hand(login, large, shares_login=True)
        # Slurm starts batch jobs on the full second, so the rounds are spread evenly over one.
        rounds = [
            [project.submit(login, runtime, number / EDITS) for project in (large, small)]
            + [by_hand(login, large, shares_login=shares) for shares in (False, True)]
            for number in range(EDITS)
        ]
        own, *others = map(statistics.median, zip(*rounds, strict=True))
        beside = [f"{other:.2f} s; {own / other:.2f} times" for other in others]
        rows.append([runtime, f"{own:.2f} s", *beside, f"{added / 1e3:.0f} kB", megabytes(large.memory)])
    head = ["runtime", "to the job's end", "a small image", "rsync and a bind mount", "the same over an open login"]
    head += ["added on the cluster", "memory"]
    table(
        f"One edited line in an image of {megabytes(largest_sif(login).stat().st_size)}, engine {engine}", head, *rows
    )


def imports(login, project):
    project.call("build", "--format", "sif")
    top = max(login.home.glob("imgbuild/images/*.top"), key=lambda path: path.stat().st_mtime)
    ways = [["--overlay", f"{top}:ro", largest_sif(login)], [next(project.directory.glob("out/*.sif"))]]
    start = ["apptainer", "exec", "--userns", "--cleanenv", "--no-home"]
    pairs = [[measure(*start, *way, "python", "-c", "import torch").seconds for way in ways] for _ in range(IMPORTS)]
    medians = [f"{statistics.median(column):.2f} s" for column in zip(*pairs, strict=True)]
    ratio = statistics.median(parts / whole for parts, whole in pairs)
    table("`import torch` under Apptainer", ["two parts", "the whole file", "ratio"], [*medians, f"{ratio:.3f}"])
    shutil.rmtree(project.directory / "out")


def first_build(project):
    measured = project.call("build")
    return [f"{measured.seconds:.0f} s", f"{disk_used(project.storage) / 1e9:.1f} GB", megabytes(measured.memory)]


def with_builtin(ours, base, cluster):
    rows, login, old = [], LoginNode(cluster), Project(installed(release(LAST_RELEASE)), base, TORCH)
    built = first_build(old)
    old.submit(login, "apptainer")
    rows.append(["the last release", *built, f"{old.add_package(login):.0f} s"])
    old.remove()
    shutil.rmtree(login.home)

    login, small, large = LoginNode(cluster), Project(ours, base, SMALL), Project(ours, base, TORCH)
    built = first_build(large)
    edits(login, small, large, "builtin")
    rows.append(["imgbuild", *built, f"{large.add_package(login):.1f} s"])
    table("Building it", ["", "the first build", "its disk", "its memory", "one more package, to the job's end"], *rows)
    imports(login, large)
    large.remove()
    shutil.rmtree(login.home)


def with_docker(ours, base, cluster):
    login, small, large = LoginNode(cluster), *(Project(ours, base, name, "docker") for name in (SMALL, TORCH))
    edits(login, small, large, "docker")
    large.remove()
    shutil.rmtree(login.home)


def many_files(ours, base, cluster):
    directory = new_directory("many")
    for number in range(MANY_FILES):
        write(directory / f"data/{number // 200}/{number}.txt", str(number))
    with (directory / "data.bin").open("wb") as file:
        file.truncate(2_000_000_000)
    write(
        directory / "imgbuild.yaml",
        f"name: many\nbase: {base}\nsteps: [copy: {{from: ., to: /app, gitignore: true}}]\n",
    )
    argv, used, edited = ["env", "-C", directory, *ours, "run", "--engine=builtin", "--", "true"], [], []
    for _ in range(2 + EDITS):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        run(*argv, timeout=PATIENCE)
        used.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2]))
    for number in range(EDITS):
        write(directory / "train.py", f"print({number})")
        edited.append(measure(*argv))
    row = [f"{statistics.median(seconds):.1f} s" for seconds in (used[2:], [one.seconds for one in edited])]
    head = ["CPU with nothing changed", "after an edit", "its memory"]
    table(f"`run` on {MANY_FILES:,} files and 2 GB of data", head, [*row, megabytes(max(one.memory for one in edited))])


def main():
    parts = {part.__name__: part for part in (with_builtin, with_docker, many_files)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    names = parser.parse_args().only
    with prepared(), docker_daemon(), docker_registry() as registry, slurm() as cluster:
        describe_machine()
        ours, base = installed(CHECKOUT), remote_base(registry)
        for name in names:
            parts[name](ours, base, cluster)


if __name__ == "__main__":
    try:
        main()
    finally:
        clean_up()
