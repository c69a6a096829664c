"""The options of `verify --site`, and its report."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from imgbuild.cli import options
from imgbuild.cli.variants import Variants

if TYPE_CHECKING:
    from imgbuild.verify.site import SiteReport, Timing

JOB_MINUTES = 5


@dataclass(frozen=True)
class SiteOptions:
    """They are not read from the environment, where they are meant for `submit`."""

    site: Annotated[str | None, typer.Option(help="Try this entry of `sites`, on two nodes.", metavar="NAME")] = None
    host: Annotated[str | None, typer.Option(help="Or try this login node.", metavar="[USER@]HOST")] = None
    remote_dir: Annotated[str | None, typer.Option(help="As for submit.", metavar="DIR")] = None
    runtime: Annotated[str | None, typer.Option(help="As for submit.", metavar="pyxis|apptainer")] = None
    setup: Annotated[list[str] | None, typer.Option(help="As for submit.", metavar="LINE")] = None
    host_mpi: Annotated[str | None, typer.Option(help="As for submit.", metavar="PREFIX|auto")] = None


def try_site(given: SiteOptions, image: Sequence[str], chosen: Variants, more: Sequence[str], *, as_json: bool) -> bool:
    """`image` has the words that name it for `submit`, and `more` those for the scheduler."""
    from imgbuild.cli.display import display
    from imgbuild.cli.job_options import JobOptions
    from imgbuild.cli.sites import Destination, with_site
    from imgbuild.cluster.site import visit
    from imgbuild.recipe.choose import find_recipes
    from imgbuild.schedulers import runs
    from imgbuild.sources import file_kind
    from imgbuild.verify.site import verify_site

    typed = JobOptions(runtime=given.runtime, setup=given.setup, host_mpi=given.host_mpi)
    to, asked, of_site = with_site(Destination(given.site, given.host, given.remote_dir), typed, chosen.recipe)
    entry: dict[str, Any] = {}
    for recipe in find_recipes(chosen.recipe) if given.site else ():
        if site := recipe.sites.get(given.site or ""):
            written = ((name.replace("_", "-"), value) for name, value in site if name != "at" and value is not None)
            entry = {name: list(map(str, value)) if isinstance(value, list) else str(value) for name, value in written}
    place = {"host": to.host, "remote-dir": to.remote_dir, "setup": asked.setup}
    entry |= {key: value for key, value in place.items() if value}
    entry |= {"options": shlex.join([*of_site, *more])} if more else {}

    # One GPU on each node, if the site's jobs have any.
    gpus = asked.gpus and asked.resources().gpu_count and f"{asked.gpus.rstrip('0123456789')}2"
    passed = place | {"keep": to.keep, "partition": asked.partition, "gpus": gpus, "mpi": asked.mpi}
    passed |= {
        "bind": asked.bind,
        "env": asked.env,
        "env-file": list(map(str, asked.env_file or ())),
        "time": str(JOB_MINUTES),
    }
    words = [
        f"--{name}={one}"
        for name, value in passed.items()
        if value
        for one in (value if isinstance(value, list) else [value])
    ]
    with visit(to.host, to.remote_dir, ()) as reach_site:  # The jobs share this login.
        found, kind = reach_site(), file_kind(image[0]) if image else None
        first = found.runtime(asked.runtime, kind)
        runtimes = [first] if asked.runtime else [name for name in found.runtimes if runs(name, kind)]
        host_mpi = asked.launch((), found.paths).host_mpi
        report = verify_site([*image, *words, *of_site, *more], entry, runtimes, host_mpi, display())
    if as_json:
        options.print_json(asdict(report))
    else:
        print("\n".join(_lines(report, given.site or (to.host or "").rpartition("@")[2])))
    return report.ok


def _lines(report: "SiteReport", name: str) -> Iterator[str]:
    import yaml

    from imgbuild.cli.display import printable, table

    def figures(timing: "Timing | None") -> list[str]:
        return [timing.mpi, f"{timing.latency_us:.1f} us", f"{timing.bandwidth_mb_s:,} MB/s"] if timing else ["-"] * 3

    rows, notes = [["runtime", "whose MPI", "MPI", "latency", "bandwidth", "network"]], []
    for trial in report.trials:
        whose = "the site's" if trial.host_mpi else "the image's"
        rows.append([trial.runtime, whose, *figures(trial.timing), "failed" if trial.error else trial.network])
        notes += [f"Under {trial.runtime}, with {whose} MPI: {trial.error}"] if trial.error else []
    rows += [["no container", "the site's", *figures(report.outside), ""]] if report.outside else []
    yield ""
    yield from map(printable, (*table(rows), "", *notes))
    if ran := next((trial for trial in report.trials if not trial.error), None):
        if not ran.timing:
            yield "Nothing was timed: the image needs an MPI, and mpi-selftest, mpicc or Python to call it with."
        yield printable(f"GPU: {'; '.join(ran.gpus) or 'none seen'}")
        yield printable(f"EGL: {ran.egl or 'not tried, since the image has no gl-selftest'}")
    if report.entry is None:
        yield "No job has worked."
        return
    if "allow-tcp" in report.entry and not report.ok:
        yield "No job could use the fast network. With this entry, jobs run on TCP."
    yield "\nFor the recipe:\n"
    yield yaml.safe_dump({"sites": {name: report.entry}}, sort_keys=False, allow_unicode=True, width=1000).rstrip()
