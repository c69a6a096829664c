from typing import Annotated

import typer

from imgbuild.cli import options
from imgbuild.errors import bad_input, check_choice


def cache(
    action: Annotated[str, typer.Argument(metavar="show|prune", show_default=False)] = "show",
    keep: Annotated[str | None, options.option("keep", "With prune: keep the last-used SIZE.", "SIZE")] = None,
    as_json: options.Json = False,
) -> None:
    """Show what the cache holds, or prune it.

    Example: imgbuild cache prune --keep 5GB
    """
    from imgbuild.cli.display import size
    from imgbuild.system import cache, local

    check_choice("action", action, ("show", "prune"))
    if keep is not None and action != "prune":
        raise bad_input("--keep goes with `imgbuild cache prune`")
    limit = cache.limit()
    kept = cache.parse_size(keep or "0", "--keep")
    removed = [*cache.prune(kept), *local.prune(kept)] if action == "prune" else []
    unpacked = [item.size for item in local.items()]
    items, freed = cache.items(), sum(item.size for item in removed)
    total = sum(item.size for item in items)
    sizes = {part: [item.size for item in items if item.part == part] for part in cache.PARTS}
    if as_json:
        parts = {part: {"entries": len(found), "size": sum(found)} for part, found in sizes.items()}
        trees = {"directory": local.location(), "entries": len(unpacked), "size": sum(unpacked)}
        found = {"folder": cache.root(), "size": total, "limit": limit, "freed": freed, "parts": parts}
        options.print_json(found | {"unpacked": trees})
        return
    if action == "prune":
        print(f"Freed {size(freed)}")
    print(f"{cache.root()} holds {size(total)}; its limit is {size(limit)}")
    for part, entries in sizes.items():
        if entries:
            print(f"  {part:<10}{len(entries):>6}{size(sum(entries)):>11}")
    if unpacked:
        print(f"{local.location()} holds {size(sum(unpacked))} of unpacked layers")
