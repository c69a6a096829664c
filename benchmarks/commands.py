"""Times the commands that should be quick, each beside its yardstick, for docs/performance.md."""

import statistics
from pathlib import Path

from convert import describe_machine, measure, publish, table
from testbed.machine import clean_up, imgbuild_command, new_directory, prepared
from testbed.services import docker_daemon, docker_registry

ROUNDS = 11


def in_turns(title, commands):
    """Each command is a function that gives its words. The first is the yardstick."""
    # The first round fills the caches.
    rounds = [[measure(*words()).seconds for words in commands.values()] for _ in range(ROUNDS + 1)][1:]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    rows = [[name, f"{time:.2f} s", f"{time / times[0]:.1f}"] for name, time in zip(commands, times, strict=True)]
    table(title, ["", "time", "over the first"], *rows)


def starting():
    commands = {
        "`imgbuild --help`": lambda: [*imgbuild_command(), "--help"],
        "`imgbuild list`": lambda: [*imgbuild_command(), "list"],
        "`imgbuild generate`, every variant": lambda: [
            *imgbuild_command(),
            "generate",
            "--output",
            new_directory("new"),
        ],
    }
    in_turns("Starting", commands)


def diagnosing(registry):
    [source, _], _ = publish("science", registry)
    convert = [*imgbuild_command(), "convert", source, "--sqsh", "a.sqsh", "--sif", "a.sif"]

    def convert_anew():
        for name in ("a.sqsh", "a.sif"):
            Path(name).unlink(missing_ok=True)
        return convert

    commands = {
        "`imgbuild convert`, writing both files": convert_anew,
        "`imgbuild convert`, finding both up to date": lambda: convert,
        "`imgbuild doctor`": lambda: [*imgbuild_command(), "doctor", source],
    }
    in_turns("science, with every layer in the cache", commands)


if __name__ == "__main__":
    try:
        with prepared(), docker_daemon(), docker_registry() as address:
            describe_machine()
            starting()
            diagnosing(address)
    finally:
        clean_up()
