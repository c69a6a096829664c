from dataclasses import asdict
from typing import Annotated

import typer

from imgbuild.cli import options
from imgbuild.errors import FAILED


def doctor(
    source: Annotated[str, typer.Argument(help="As for convert, or a .sqsh or SIF.", metavar="SOURCE")],
    platform: options.Platform = None,
    insecure: options.Insecure = False,
    as_json: options.Json = False,
) -> None:
    """Say what will go wrong with an image on a cluster. Nothing in it is run.

    \b
    Example: imgbuild doctor docker-daemon:vendor/app:1
    """
    from imgbuild.cli.display import display
    from imgbuild.cli.findings import finding_lines
    from imgbuild.doctor.examine import examine
    from imgbuild.doctor.patient import open_patient
    from imgbuild.oci.credentials import Access

    with open_patient(source, platform, Access(insecure=insecure), display()) as patient:
        findings = examine(patient)
    if as_json:
        options.print_json({"source": source, "findings": list(map(asdict, findings))})
    else:
        print("\n".join(finding_lines(findings)))
    if any(finding.severity == "error" for finding in findings):
        raise typer.Exit(FAILED)
