from dataclasses import asdict

import typer

from imgbuild.cli import options
from imgbuild.errors import FAILED, bad_input


def doctor(
    source: options.SourceOrVariant = None,
    recipe: options.RecipeFile = None,
    variant: options.Variants = None,
    settings: options.Settings = None,
    base: options.Base = None,
    context: options.ContextFolder = None,
    image: options.Image = None,
    tag_suffix: options.TagSuffix = "",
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

    if source is None:
        from imgbuild.building.find import source_of
        from imgbuild.building.options import BuildOptions

        if not variant:
            raise bad_input("name an image as SOURCE, or one that is built with --variant")
        plan, *others = options.chosen_plans(recipe, variant, False, settings, base, platform, context)
        if others:
            raise bad_input("doctor takes one variant and one platform at a time")
        source = source_of(plan, BuildOptions(image, tag_suffix), display())
    with open_patient(source, platform, Access(insecure=insecure), display()) as patient:
        findings = examine(patient)
    if as_json:
        options.print_json({"source": source, "findings": list(map(asdict, findings))})
    else:
        print("\n".join(finding_lines(findings)))
    if any(finding.severity == "error" for finding in findings):
        raise typer.Exit(FAILED)
