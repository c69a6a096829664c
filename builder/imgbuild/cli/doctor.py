from dataclasses import asdict

import typer

from imgbuild.cli import options
from imgbuild.cli.variants import Variant
from imgbuild.errors import FAILED, bad_input


def doctor(
    chosen: Variant,
    naming: options.Naming,
    source: options.SourceOrVariant = None,
    platform: options.Platform = None,
    insecure: options.Insecure = False,
    as_json: options.Json = False,
) -> None:
    """Say what will go wrong with an image on a cluster. Nothing in it is run.

    Example: imgbuild doctor docker-daemon:vendor/app:1
    """
    from imgbuild.cli.display import display
    from imgbuild.cli.findings import finding_lines
    from imgbuild.doctor.examine import examine
    from imgbuild.doctor.image import open_examined
    from imgbuild.registry.credentials import Access

    if source is None:
        from imgbuild.pipeline.find import source_of

        if not chosen.variant:
            raise bad_input("name an image as SOURCE, or one that is built with --variant")
        plan, *others = chosen.plans(platform)
        if others:
            raise bad_input("doctor takes one variant and one platform at a time")
        source = source_of(plan, options.build_options(naming), display())
    with open_examined(source, platform, Access(insecure=insecure), display()) as examined:
        findings = examine(examined)
    if as_json:
        options.print_json({"source": source, "findings": list(map(asdict, findings))})
    else:
        print("\n".join(finding_lines(findings)))
    if any(finding.severity == "error" for finding in findings):
        raise typer.Exit(FAILED)
