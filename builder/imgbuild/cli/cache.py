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
    from imgbuild.system import cache

    check_choice("action", action, ("show", "prune"))
    if keep is not None and action != "prune":
        raise bad_input("--keep goes with `imgbuild cache prune`")
    limit = cache.limit()
    removed = cache.prune(cache.parse_size(keep or "0", "--keep")) if action == "prune" else []
    items, freed = cache.items(), sum(item.size for item in removed)
    total = sum(item.size for item in items)
    sizes = {part: [item.size for item in items if item.part == part] for part in cache.PARTS}
    if as_json:
        parts = {part: {"entries": len(found), "size": sum(found)} for part, found in sizes.items()}
        options.print_json({"folder": cache.root(), "size": total, "limit": limit, "freed": freed, "parts": parts})
        return
    if action == "prune":
        print(f"Freed {size(freed)}")
    print(f"{cache.root()} holds {size(total)}; its limit is {size(limit)}")
    for part, found in sizes.items():
        if found:
            print(f"  {part:<10}{len(found):>6}{size(sum(found)):>11}")
