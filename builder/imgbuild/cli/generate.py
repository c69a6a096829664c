from os.path import normpath
from pathlib import Path
from typing import Annotated

from imgbuild.cli import options
from imgbuild.cli.options import option
from imgbuild.cli.variants import Variants, with_lock
from imgbuild.errors import Error, bad_input


def generate(
    chosen: Variants,
    platform: options.Platform = None,
    output: Annotated[Path, option("output", "Where each variant's directory goes.", "DIR")] = Path("images"),
    shared: Annotated[bool, option("shared", "Make --output one build context for all variants.")] = False,
    check: Annotated[bool, option("check", "Write nothing, and fail if anything would change.")] = False,
    locked: options.Locked = False,
    allow_files: options.AllowFiles = None,
    as_json: options.Json = False,
) -> None:
    """Write each variant's Dockerfile and Singularity.def, with all that they copy.

    Example: imgbuild generate --shared
    """
    from imgbuild.cli.display import Lines
    from imgbuild.pipeline.private import exposures, without_own_files
    from imgbuild.plan.generated import is_shared_context
    from imgbuild.render.output import update

    if platform and "," in platform:
        raise bad_input("this command takes one --platform at a time")
    plans = list(map(without_own_files, with_lock(chosen.plans(platform, default_all=True), locked)))
    if not check:
        for warning in dict.fromkeys(
            text for plan in plans for text in exposures(plan, allow_files or (), generated=True)
        ):
            Lines().warn(warning)
    changes = update(plans, output, shared=shared, complete=chosen.everything or not chosen.variant, check=check)
    if as_json:
        options.print_json([{"variant": path.name, "folder": path, "changes": c} for path, c in changes.items()])
    else:
        for path, found in changes.items():
            print(f"{path}: {('out of date' if check else 'written') if found else 'up to date'}")
    if check and any(changes.values()):
        lines = [f"  {normpath(path / name)}: {how}" for path, found in changes.items() for name, how in found.items()]
        command = "generate --shared" if shared or is_shared_context(output) else "generate"
        advice = f"Run `imgbuild {command}`, and commit what it writes."
        details = "\n".join(dict.fromkeys(lines))
        raise Error("the generated files do not match the recipe", details=details, advice=advice)
