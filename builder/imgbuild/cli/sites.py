"""`--site`: a recipe's defaults for the options of `submit`."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from imgbuild.cli.job_options import JobOptions
from imgbuild.cli.options import option
from imgbuild.errors import Error, bad_input, suggest

DEFAULT_KEEP = "20GB"


@dataclass(frozen=True)
class Destination:
    site: Annotated[str | None, option("site", "Take defaults from this entry of the recipe's `sites`.", "NAME")] = None
    host: Annotated[str | None, option("host", "The login node. Default: this machine.", "[USER@]HOST")] = None
    remote_dir: Annotated[str | None, option("remote-dir", "Default: imgbuild in $SCRATCH or $HOME.", "DIR")] = None
    keep: Annotated[
        str | None,
        typer.Option(help=f"How much stays there for `jobs rerun`. Default: {DEFAULT_KEEP}.", metavar="SIZE"),
    ] = None

    @property
    def kept_bytes(self) -> int:
        from imgbuild.system.cache import parse_size

        return parse_size(self.keep or DEFAULT_KEEP, "--keep")


def with_site(to: Destination, asked: JobOptions, recipe: Path | None) -> tuple[Destination, JobOptions, list[str]]:
    """Fill in what the command line has left open, and return the site's words for the scheduler too."""
    from imgbuild.recipe.choose import find_recipes
    from imgbuild.recipe.words import BOOLEANS
    from imgbuild.schedulers.job import parse_options

    if to.site is None:
        return to, asked, []
    sites = {name: (found, site) for found in find_recipes(recipe) for name, site in found.sites.items()}
    if to.site not in sites:
        advice = suggest(to.site, sites, "Sites") or 'Add it to the recipe, under "sites".'
        raise bad_input(f'unknown site "{to.site}"', advice=advice)
    found, site = sites[to.site]
    others: list[str] = []
    asked = replace(asked, env=asked.variables())  # So that a typed --env-file beats the site's `env` too.
    for name, given in vars(site).items():
        if name == "at" or given is None:
            continue
        texts = list(map(str, given)) if isinstance(given, list) else [str(given)]
        try:
            if name == "options":
                others = texts if isinstance(given, list) else shlex.split(given)
                parse_options(others)
            elif hasattr(to, name):
                to = replace(to, **{name: getattr(to, name) or texts[0]})
            elif isinstance(getattr(asked, name), bool):
                if texts[0].lower() not in BOOLEANS:
                    raise bad_input(f'"{name.replace("_", "-")}" takes true or false')
                flag: dict[str, Any] = {name: getattr(asked, name) or BOOLEANS[texts[0].lower()]}
                asked = replace(asked, **flag)
            else:
                asked = replace(asked, **{name: _merged(name, texts, getattr(asked, name), found.path.parent)})
        except (Error, ValueError) as error:
            raise bad_input(getattr(error, "summary", str(error)), given.at, getattr(error, "advice", "")) from error
    return to, asked, others


def _merged(name: str, texts: list[str], typed: Any, beside: Path) -> Any:
    """Check one of a site's job options. The command line's value replaces it, or is added to a list."""
    from imgbuild.launch.given import local_paths, parse_bind, parse_variable
    from imgbuild.system import places

    if name in ("bind", "env", "setup"):
        for text in texts if name != "setup" else ():
            parse_bind(text, local_paths()) if name == "bind" else parse_variable(text)
        return [*texts, *(typed or ())]
    if name == "env_file":
        return [*(beside / places.expanded(text) for text in texts), *(typed or ())]
    paths = dict.fromkeys(("home", "results", "workdir"), Path(texts[0]))
    paths["stage"] = beside / places.expanded(texts[0])
    value: Any = paths.get(name, texts[0])
    JobOptions(**{name: value}).resources()
    return value if typed is None else typed
