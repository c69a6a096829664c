from pathlib import Path
from typing import Annotated

from imgbuild.cli import options
from imgbuild.errors import Error


def generate(
    recipe: options.RecipeFile = None,
    variant: options.Variants = None,
    everything: options.All = False,
    settings: options.Settings = None,
    base: options.Base = None,
    platform: options.Platform = None,
    context: options.ContextFolder = None,
    output: Annotated[Path, options.option("output", "Gets a folder for each variant.", "FOLDER")] = Path("images"),
    check: Annotated[bool, options.option("check", "Write nothing, and fail if anything would change.")] = False,
    locked: options.Locked = False,
    as_json: options.Json = False,
) -> None:
    """Write each variant's Dockerfile and Singularity.def, with all that they copy.

    \b
    Example: imgbuild generate --check
    """
    from imgbuild.render.folders import check_folders, generate_folders

    everything = everything or not variant
    plans = options.chosen_plans(recipe, variant, everything, settings, base, options.one_platform(platform), context)
    plans = options.with_lock(plans, locked)
    changes = check_folders(plans, output, everything) if check else generate_folders(plans, output)
    if as_json:
        options.print_json(
            [{"variant": path.name, "folder": path, "changes": found} for path, found in changes.items()]
        )
    else:
        for path, found in changes.items():
            print(f"{path}: {('out of date' if check else 'written') if found else 'up to date'}")
    if check and any(changes.values()):
        lines = [f"  {path / name}: {state}" for path, found in changes.items() for name, state in found.items()]
        advice = "Run `imgbuild generate`, and commit what it writes."
        raise Error("the generated files do not match the recipe", details="\n".join(lines), advice=advice)
