"""Runs probe.sh on one route, and parses its output."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from imgbuild import shell
from imgbuild.environment.report import BEGIN, END, Record, records_in
from imgbuild.system import process
from imgbuild.verify.failure import RouteFailed
from imgbuild.verify.routes import Route

SCRIPT = Path(__file__).with_name("probe.sh").read_text()


@dataclass(frozen=True)
class ProbeOutput:
    records: list[Record]
    seconds: float

    def of(self, kind: str) -> list[tuple[str, str]]:
        return [(first, second) for found, first, second in self.records if found == kind]

    @property
    def environment(self) -> dict[str, str]:
        text = os.fsdecode(bytes.fromhex("".join(data for _, data in self.of("environ"))))
        return {name: value for name, _, value in (item.partition("=") for item in text.split("\0") if item)}


def probe(route: Route, arguments: Sequence[str], timeout: float) -> ProbeOutput:
    return run_on(route, ["/bin/sh", "-c", SCRIPT, "imgbuild-probe", *arguments], timeout)


def run_on(route: Route, argv: Sequence[str], timeout: float) -> ProbeOutput:
    """Run a command that prints records between BEGIN and END."""
    with route.enter() as launcher:
        words, stdin = ((), f"exec {shell.join(argv)}\n") if launcher.via_stdin else (argv, "")
        words = launcher.carrying(words) if launcher.carrying else words
        started = time.monotonic()
        result = process.run([*launcher.argv, *words], env=launcher.env, stdin=stdin.encode(), timeout=timeout)
        seconds = time.monotonic() - started
    text = result.stdout.decode(errors="surrogateescape")
    if END in text:
        return ProbeOutput(records_in(text), seconds)
    hint = "; the entrypoint may have taken over" if route.entrypoint and BEGIN not in text else ""
    if result.status == process.TIMED_OUT:
        raise RouteFailed(f"the command did not {'end' if BEGIN in text else 'start'} within {timeout:.0f} s{hint}")
    # srun's last line only says that the task failed.
    lines = [line for line in result.output.splitlines() if line.strip() and "Exited with exit" not in line]
    reason = " / ".join(lines[-1:] if "imgbuild: " in result.last_line else lines[-4:]) or result.last_line
    raise RouteFailed(f"the command did not run{hint}: {reason[-400:]}")
