from collections import Counter
from dataclasses import asdict
from typing import Annotated

from imgbuild.cli import options
from imgbuild.cli.variants import Variants
from imgbuild.errors import shown


def lock(
    chosen: Variants,
    platform: options.Platforms = None,
    bases_only: Annotated[bool, options.option("bases-only", "Build nothing: pin only bases and commits.")] = False,
    engine: options.Engine = "auto",
    snapshot: options.Snapshot = None,
    network: options.Network = None,
    secrets: options.Secrets = None,
    ssh: options.Agents = None,
    insecure: options.Insecure = False,
    as_json: options.Json = False,
) -> None:
    """Write imgbuild.lock: the bases, commits and packages as they are now, and the baked environment.

    Example: imgbuild lock --variant 'mpich*'
    """
    plans = chosen.plans(platform, default_all=True)
    plans = plans if bases_only else chosen.licensed(plans)

    from imgbuild.cli.display import display
    from imgbuild.pipeline.lock import lock
    from imgbuild.recipe.choose import find_recipes

    known = {f"{found.name}:{name}" for found in find_recipes(chosen.recipe) for name in found.variants}
    given = {
        "engine": engine,
        "network": network,
        "secrets": secrets,
        "ssh": ssh,
        "insecure": insecure,
        "snapshot": snapshot,
    }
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
    print(
        *dict.fromkeys(
            f"  {name}  {digest}" for row in entries for name, digest in (row["bases"] | (row["commits"] or {})).items()
        ),
        sep="\n",
    )
    for row in (row for row in entries if row["packages"] or row["others"]):
        pins = {(found["manager"], pin) for found in row["packages"] for pin in found["pins"]}
        counts = Counter([*(manager for manager, _ in pins), *(line.split()[0] for line in row["others"])])
        print(
            f"  {row['variant']}  packages: {', '.join(f'{count} of {name}' for name, count in sorted(counts.items()))}"
        )
