import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from imgbuild.cli import options
from imgbuild.cli.options import option
from imgbuild.cli.site_trial import SiteOptions, try_site
from imgbuild.cli.variants import Variants
from imgbuild.errors import FAILED, bad_input


def verify(
    chosen: Variants,
    naming: options.Naming,
    where: SiteOptions,
    source: options.SourceOrVariant = None,
    output: Annotated[Path, option("output", "Where Apptainer's builds are.", "DIR")] = Path("out"),
    bench: Annotated[str | None, option("bench", "Also time this shell command on each route.", "COMMAND")] = None,
    repeats: Annotated[int, option("repeats", "How often to time it.", "N")] = 5,
    timeout: Annotated[float, option("timeout", "How long a route may take to start.", "SECONDS")] = 30,
    srun_options: Annotated[str, option("srun-options", "Such as '--partition debug'.", "WORDS")] = "",
    insecure: options.Insecure = False,
    as_json: options.Json = False,
) -> None:
    """Run an image by every route that this machine has, and compare what each gives. Or try it on a cluster.

    Example: imgbuild verify --variant mpich-glvnd --bench gl-selftest
    """
    from imgbuild.cli.display import display
    from imgbuild.cli.verdict import verdict_lines
    from imgbuild.pipeline.find import source_of
    from imgbuild.verify.verify import Settings, verify

    if repeats < 1 or timeout <= 0:
        raise bad_input("--repeats and --timeout must be above 0")
    try:
        srun_words = shlex.split(srun_options)
    except ValueError as error:
        raise bad_input(f"--srun-options: {error}") from error
    if where.site or where.host:
        image = _for_submit(source, chosen, naming) + ["--insecure"] * insecure
        raise typer.Exit(0 if try_site(where, image, chosen, srun_words, as_json=as_json) else FAILED)
    if where != SiteOptions():
        raise bad_input("--remote-dir, --runtime, --setup and --host-mpi go with --site or --host")
    settings = Settings(timeout, bench=bench, repeats=repeats, srun_options=srun_words, insecure=insecure)
    plans = chosen.licensed(chosen.plans()) if source is None or chosen.variant or chosen.recipe else []
    if source is None:
        built_with = options.build_options(naming, output=output)
        subjects = [(source_of(plan, built_with, display()), plan.checks) for plan in plans]
    else:
        subjects = [(source, tuple(check for plan in plans for check in plan.checks))]

    verdicts = []
    for subject, checks in subjects:
        verdicts.append(verify(subject, checks, settings, display()))
        if not as_json:
            print("\n".join(verdict_lines(verdicts[-1])), flush=True)
    if as_json:
        options.print_json([asdict(verdict) for verdict in verdicts])
    if not all(verdict.ok for verdict in verdicts):
        raise typer.Exit(FAILED)


def _for_submit(source: str | None, chosen: Variants, naming: options.Naming) -> list[str]:
    words = [f"--recipe={chosen.recipe}"] if chosen.recipe else []
    if source is not None:
        return [source, *words]
    if len(plans := chosen.plans()) > 1:
        raise bad_input(f"choose one variant to try on the cluster, not {len(plans)}")
    given = {"variant": plans[0].variant, "base": chosen.base, "context": chosen.context, **vars(naming)}
    words += (f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value)
    return [*words, *(f"--set={setting}" for setting in chosen.settings or ())]
