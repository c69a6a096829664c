"""What a rule reports."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]
SEVERITIES = ("error", "warning", "note")
CLUSTER = ("enroot", "pyxis", "apptainer")
EVERY_RUNTIME = ("docker", *CLUSTER)
ADAPT = "`imgbuild adapt`"
MOST_NAMED = 8


@dataclass(frozen=True)
class Finding:
    id: str
    severity: Severity
    message: str
    fix: str
    evidence: tuple[str, ...]
    """Each is `FILE:LINE`, a path or a field of the config."""
    runtimes: tuple[str, ...] = CLUSTER


def listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - MOST_NAMED
    return ", ".join(distinct[:MOST_NAMED]) + f" and {more} more" * (more > 0)
