import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from imgbuild.cli import options
from imgbuild.cli.options import option
from imgbuild.errors import FAILED, bad_input


def verify(
    source: options.SourceOrVariant = None,
    recipe: options.RecipeFile = None,
    variant: options.Variants = None,
    everything: options.All = False,
    settings: options.Settings = None,
    base: options.Base = None,
    context: options.ContextFolder = None,
    image: options.Image = None,
    tag_suffix: options.TagSuffix = "",
    output: Annotated[Path, option("output", "Where Apptainer's builds are.", "FOLDER")] = Path("out"),
    bench: Annotated[str | None, option("bench", "Also time this shell command on each route.", "COMMAND")] = None,
    repeats: Annotated[int, option("repeats", "How often to time it.", "N")] = 5,
    timeout: Annotated[float, option("timeout", "How long a route may take to start.", "SECONDS")] = 30,
    srun_options: Annotated[str, option("srun-options", "Such as '--partition debug'.", "WORDS")] = "",
    insecure: options.Insecure = False,
    as_json: options.Json = False,
) -> None:
    """Run an image by every route that this machine has, and compare what each gives.

    \b
    Example: imgbuild verify --variant mpich-glvnd --bench gl-selftest
    """
    from imgbuild.building.find import source_of
    from imgbuild.building.options import BuildOptions
    from imgbuild.check.verify import Settings, verify
    from imgbuild.cli.display import display
    from imgbuild.cli.verdict import verdict_lines

    if repeats < 1 or timeout <= 0:
        raise bad_input("--repeats and --timeout must be above 0")
    try:
        asked = Settings(timeout, bench, repeats, shlex.split(srun_options), insecure)
    except ValueError as error:
        raise bad_input(f"--srun-options: {error}") from error
    plans = []
    if source is None or variant or recipe:
        plans = options.chosen_plans(recipe, variant, everything, settings, base, None, context)
        plans = options.within_licences(plans, variant)
    naming = BuildOptions(image, tag_suffix, output=output)
    if source is None:
        subjects = [(source_of(plan, naming, display()), plan.checks) for plan in plans]
    else:
        subjects = [(source, tuple(check for plan in plans for check in plan.checks))]

    verdicts = []
    for subject, checks in subjects:
        verdicts.append(verify(subject, checks, asked, display()))
        if not as_json:
            print("\n".join(verdict_lines(verdicts[-1])), flush=True)
    if as_json:
        options.print_json([asdict(verdict) for verdict in verdicts])
    if not all(verdict.ok for verdict in verdicts):
        raise typer.Exit(FAILED)
