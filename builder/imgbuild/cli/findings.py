"""`doctor`'s findings as text."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from imgbuild.cli.display import printable
from imgbuild.doctor.finding import SEVERITIES, Finding, listed


def finding_lines(findings: Sequence[Finding]) -> Iterator[str]:
    wrapper = textwrap.TextWrapper(110, break_on_hyphens=False, break_long_words=False)
    for finding in findings:
        yield f"\n{finding.severity}: {finding.id}"
        parts = {"": finding.message, "at:  ": listed(finding.evidence), "on:  ": listed(finding.runtimes)}
        for label, text in (parts | {"fix: ": finding.fix}).items():
            wrapper.initial_indent, wrapper.subsequent_indent = f"  {label}", " " * (len(label) + 2)
            yield wrapper.fill(printable(text))
    counts = Counter[str](finding.severity for finding in findings)
    totals = [f"1 {name}" if count == 1 else f"{count} {name}s" for name in SEVERITIES if (count := counts[name])]
    yield f"\n{', '.join(totals)}." if totals else "No findings."
