from dataclasses import asdict
from typing import Annotated

from imgbuild.cli import options
from imgbuild.errors import shown


def lock(
    recipe: options.RecipeFile = None,
    variant: options.Variants = None,
    everything: options.All = False,
    settings: options.Settings = None,
    base: options.Base = None,
    platform: options.Platforms = None,
    context: options.ContextFolder = None,
    bases_only: Annotated[bool, options.option("bases-only", "Build nothing, and record no environment.")] = False,
    engine: options.Engine = "auto",
    network: options.Network = None,
    secret: options.Secrets = None,
    insecure: options.Insecure = False,
    as_json: options.Json = False,
) -> None:
    """Write imgbuild.lock: the digest of each base, and the environment that baking finds.

    \b
    Example: imgbuild lock --variant 'mpich*'
    """
    plans = options.chosen_plans(recipe, variant, everything or not variant, settings, base, platform, context)
    plans = plans if bases_only else options.within_licences(plans, variant)

    from imgbuild.building.options import BuildOptions
    from imgbuild.ci import locking
    from imgbuild.cli.display import display
    from imgbuild.recipe.choose import find_recipes

    known = {f"{found.name}:{name}" for found in find_recipes(recipe) for name in found.variants}
    asked = BuildOptions(engine=engine, network=network, secrets=secret or (), insecure=insecure, named_base=base)
    locks = locking.lock(plans, known, asked, not bases_only, display())
    entries = [
        {"lock": shown(path), "variant": key.partition(":")[2], "platform": name, **asdict(entry)}
        for path, found in locks.items()
        for key, platforms in found.items()
        for name, entry in platforms.items()
    ]
    if as_json:
        options.print_json(entries)
        return
    print(*(f"Wrote {shown(path)}" for path in locks), sep="\n")
    print(*dict.fromkeys(f"  {name}  {digest}" for plan in entries for name, digest in plan["bases"].items()), sep="\n")
