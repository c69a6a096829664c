from dataclasses import asdict
from typing import Annotated

from imgbuild.cli import options
from imgbuild.cli.variants import Variants
from imgbuild.errors import shown


def lock(
    chosen: Variants,
    platform: options.Platforms = None,
    bases_only: Annotated[bool, options.option("bases-only", "Build nothing, and record no environment.")] = False,
    engine: options.Engine = "auto",
    network: options.Network = None,
    secrets: options.Secrets = None,
    insecure: options.Insecure = False,
    as_json: options.Json = False,
) -> None:
    """Write imgbuild.lock: the digest of each base, and the environment that baking finds.

    Example: imgbuild lock --variant 'mpich*'
    """
    plans = chosen.plans(platform, default_all=True)
    plans = plans if bases_only else chosen.licensed(plans)

    from imgbuild.cli.display import display
    from imgbuild.pipeline.lock import lock
    from imgbuild.recipe.choose import find_recipes

    known = {f"{found.name}:{name}" for found in find_recipes(chosen.recipe) for name in found.variants}
    given = {"engine": engine, "network": network, "secrets": secrets, "insecure": insecure}
    asked = options.build_options(**given, named_base=chosen.base)
    locks = lock(plans, asked, display(), known=known, capture=not bases_only)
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
    print(*dict.fromkeys(f"  {name}  {digest}" for row in entries for name, digest in row["bases"].items()), sep="\n")
