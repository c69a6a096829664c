"""What the conda block needs to know of a pixi workspace before pixi itself reads it."""

import re
from dataclasses import dataclass
from pathlib import Path

from imgbuild import shell
from imgbuild.errors import Place, bad_input, suggest
from imgbuild.recipe.projects.locks import pixi_manifest

PLATFORMS = {"amd64": "linux-64", "arm64": "linux-aarch64"}


@dataclass(frozen=True)
class Workspace:
    manifest: Path
    channels: list[str]
    exports: str  # A script that sets its variables. As in pixi, a value may name another.
    has_pypi: bool
    warnings: list[str]


def read_workspace(directory: Path, environment: str, architecture: str, at: Place) -> Workspace:
    manifest = pixi_manifest(directory)
    assert manifest is not None
    toml, top = manifest
    environments = {"default": []} | toml.get("environments", {}, top)
    if environment not in environments:
        raise bad_input(
            f'pixi has no environment "{environment}" here', at, suggest(environment, environments, "It has")
        )
    chosen = environments[environment]
    if not isinstance(chosen, dict):
        chosen = {"features": chosen}
    features = [toml.get(f"feature/{name}", {}, top) for name in reversed(toml.get("features", [], chosen))]
    features = features if toml.get("no-default-feature", False, chosen) else [top, *features]
    targets = ("unix", "linux", PLATFORMS.get(architecture, f"linux-{architecture}"))
    tables = [
        one for feature in features for one in (feature, *(toml.get(f"target/{name}", {}, feature) for name in targets))
    ]
    variables = {name: str(value) for table in tables for name, value in toml.get("activation/env", {}, table).items()}
    of_the_checkout = [name for name, value in variables.items() if "PIXI_" in value or not shell.NAME.fullmatch(name)]
    of_the_checkout += (str(script) for table in tables for script in toml.get("activation/scripts", [], table))
    kept = {
        name: re.sub(r'["`]', r"\\\g<0>", value) for name, value in variables.items() if name not in of_the_checkout
    }
    settings = toml.get("workspace", {}, top) or toml.get("project", {}, top)
    channels = (one for table in (*features, settings) for one in toml.get("channels", [], table))
    return Workspace(
        toml.path,
        channels=[str(one.get("channel") if isinstance(one, dict) else one) for one in channels],
        exports="".join(f'export {name}="{value}"\n' for name, value in kept.items()),
        has_pypi=toml.path.name == "pyproject.toml" or any(table.get("pypi-dependencies") for table in tables),
        warnings=[
            f"{toml.place(name)}: pixi's activation of {name} is left out, as it needs the checkout; use `env`"
            for name in of_the_checkout
        ],
    )
