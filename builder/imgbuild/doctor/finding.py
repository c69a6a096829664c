"""What a rule reports."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]
SEVERITIES = ("error", "warning", "note")
CLUSTER = ("enroot", "pyxis", "apptainer")
EVERY_RUNTIME = ("docker", *CLUSTER)
ADAPT = "`imgbuild adapt`"
MAX_LISTED = 8


@dataclass(frozen=True)
class Finding:
    id: str
    severity: Severity
    message: str
    fix: str
    evidence: tuple[str, ...]  # Each is `FILE:LINE`, a path or a field of the config.
    runtimes: tuple[str, ...] = CLUSTER


def listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    shown, more = ", ".join(distinct[:MAX_LISTED]), len(distinct) - MAX_LISTED
    return f"{shown} and {more} more" if more > 0 else shown
