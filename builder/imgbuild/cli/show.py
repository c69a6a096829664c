from typing import Any

from imgbuild.cli import options


def show(
    recipe: options.RecipeFile = None,
    variant: options.Variants = None,
    everything: options.All = False,
    settings: options.Settings = None,
    base: options.Base = None,
    platform: options.Platform = None,
    context: options.ContextFolder = None,
    as_json: options.Json = False,
) -> None:
    """Print a variant with every block, variable and condition resolved.

    \b
    Example: imgbuild show --variant mpich-glvnd
    """
    import yaml

    from imgbuild.describe import describe

    class Dumper(yaml.SafeDumper):
        def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
            return super().represent_scalar(tag, value, "|" if "\n" in value else style)

    plans = options.chosen_plans(recipe, variant, everything, settings, base, platform, context)
    described = [describe(plan) for plan in plans]
    if as_json:
        options.print_json(described)
    else:
        print(yaml.dump_all(described, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=110), end="")
