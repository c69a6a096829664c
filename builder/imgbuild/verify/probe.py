"""Running probe.sh by one route, and reading what it says."""

import functools
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from imgbuild import shell
from imgbuild.environment.report import BEGIN, END, Record, records_in
from imgbuild.system import process
from imgbuild.verify.routes import Route, RouteFailed


@dataclass(frozen=True)
class Answer:
    records: list[Record]
    seconds: float

    def of(self, kind: str) -> list[tuple[str, str]]:
        return [(first, second) for found, first, second in self.records if found == kind]

    @property
    def environment(self) -> dict[str, str]:
        text = os.fsdecode(bytes.fromhex("".join(data for _, data in self.of("environ"))))
        return {name: value for name, _, value in (item.partition("=") for item in text.split("\0") if item)}


@functools.cache
def _script() -> str:
    return Path(__file__).with_name("probe.sh").read_text()


def probe(route: Route, arguments: Sequence[str], timeout: float) -> Answer:
    return ask(route, ["/bin/sh", "-c", _script(), "imgbuild-probe", *arguments], timeout)


def ask(route: Route, argv: Sequence[str], timeout: float) -> Answer:
    """Run a command that prints records between BEGIN and END."""
    with route.enter() as way:
        typed = f"exec {shell.join(argv)}\n".encode() if way.typed else b""
        started = time.monotonic()
        result = process.run([*way.argv, *([] if way.typed else argv)], env=way.env, stdin=typed, timeout=timeout)
        seconds = time.monotonic() - started
    text = result.stdout.decode(errors="surrogateescape")
    began = BEGIN in text
    if END not in text:
        blame = "; the entrypoint may have taken over" if route.entrypoint and not began else ""
        if result.status == process.TIMED_OUT:
            raise RouteFailed(
                f"the command {'did not end' if began else 'did not start'} within {timeout:.0f} s{blame}"
            )
        # srun's last line only says that the task failed.
        said = [line for line in result.output.splitlines() if line.strip() and "Exited with exit" not in line]
        reason = " / ".join(said[-1:] if "imgbuild: " in result.complaint else said[-4:]) or result.complaint
        raise RouteFailed(f"the command did not run{blame}: {reason[-400:]}")
    return Answer(records_in(text), seconds)
