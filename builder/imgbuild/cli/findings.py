"""`doctor`'s findings as text."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from imgbuild.cli.display import printable
from imgbuild.doctor.finding import SEVERITIES, Finding, listed


def finding_lines(findings: Sequence[Finding]) -> Iterator[str]:
    for finding in findings:
        yield f"\n{finding.severity}: {finding.id}"
        parts = {"": finding.message, "at:  ": listed(finding.evidence), "on:  ": listed(finding.runtimes)}
        for label, text in (parts | {"fix: ": finding.fix}).items():
            indents = {"initial_indent": f"  {label}", "subsequent_indent": " " * (len(label) + 2)}
            yield textwrap.fill(printable(text), 110, break_on_hyphens=False, break_long_words=False, **indents)  # type: ignore[arg-type]
    counts = Counter(finding.severity for finding in findings)
    told = [f"{count} {name}{'s' * (count > 1)}" for name in SEVERITIES if (count := counts[name])]  # type: ignore[index]
    yield f"\n{', '.join(told)}." if told else "No findings."
