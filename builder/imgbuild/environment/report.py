"""What baking found, read back from the image."""

from __future__ import annotations

from dataclasses import dataclass, field

from imgbuild.environment import HOME
from imgbuild.progress import Progress

READ_REPORT = ("/bin/sh", "-c", f"PATH=/usr/bin:/bin:$PATH && cat {HOME}/report")


@dataclass(frozen=True)
class Report:
    baked: dict[str, str] = field(default_factory=dict)
    """Variables for ENV."""
    per_user: dict[str, str] = field(default_factory=dict)
    commands: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    """What was left out, with the reason."""


def parse_report(data: bytes) -> Report:
    report = Report()
    tables = {"baked": report.baked, "per-user": report.per_user, "command": report.commands}
    fields = data.decode(errors="surrogateescape").split("\0")
    for kind, name, text in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
        if kind == "baked" and text != text.encode(errors="replace").decode():
            report.skipped[name] = "it is not UTF-8, so only shells and Apptainer get it"
        else:
            tables.get(kind, report.skipped)[name] = text
    return report


def announce(report: Report, progress: Progress) -> None:
    """Say what was baked and what was not. Only names are shown, since a value may be private."""
    if report.baked:
        progress.note(f"Baked into ENV and /etc/profile.d: {', '.join(report.baked)}")
    if report.per_user:
        progress.note(f"Follows each user's HOME, so it is in scripts and not in ENV: {', '.join(report.per_user)}")
    if report.commands:
        progress.note(f"Aliases made into commands: {', '.join(report.commands)}")
    for reason in dict.fromkeys(report.skipped.values()):
        names = ", ".join(name for name, why in report.skipped.items() if why == reason)
        progress.note(f"Not baked, as {reason}: {names}")
