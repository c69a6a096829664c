from typing import Any

from imgbuild.cli import options
from imgbuild.cli.variants import Variants


def show(chosen: Variants, platform: options.Platform = None, as_json: options.Json = False) -> None:
    """Print a variant with every block, variable and condition resolved.

    Example: imgbuild show --variant mpich-glvnd
    """
    import yaml

    from imgbuild.plan.describe import describe

    class Dumper(yaml.SafeDumper):
        def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
            return super().represent_scalar(tag, value, "|" if "\n" in value else style)

    described = [describe(plan) for plan in chosen.plans(platform)]
    if as_json:
        options.print_json(described)
    else:
        print(yaml.dump_all(described, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=110), end="")
