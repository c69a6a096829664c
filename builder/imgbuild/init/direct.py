"""`build --file`: a project as a plan; or a Dockerfile or a definition file, if that means the same."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from imgbuild.errors import Problems, bad_input, shown
from imgbuild.init.draft import Given
from imgbuild.init.project import from_project, kind_of, source_file
from imgbuild.init.translate import name_for, read_source
from imgbuild.oci.platform import parse_platform
from imgbuild.pipeline.bases import peek_at_base
from imgbuild.pipeline.options import BuildOptions
from imgbuild.plan import Plan
from imgbuild.progress import Progress
from imgbuild.recipe.resolve import Overrides, Recipe


def plans_of_file(
    source: Path,
    options: BuildOptions,
    progress: Progress,
    *,
    context: Path | None,
    arguments: Sequence[str],
    platforms: Sequence[str],
    target: str,
) -> list[Plan]:
    """Return a plan for each platform. Errors and progress name the lines of `source`."""
    named, source, values = source, source_file(source), dict(map(_argument, arguments))
    if kind_of(source):
        if values or target:
            option = (
                "--build-arg is for a Dockerfile or a definition file" if values else "--target is for a Dockerfile"
            )
            raise bad_input(f"{option}, and {shown(source)} is a project")
        draft = from_project(source, source.parent, whole_directory=named.is_dir())
        recipe = Recipe(source, generated=list(draft.lines(name_for(source.parent))))
        overrides = (
            Overrides(base=options.named_base, platform=name, context=context, fabrics=False) for name in platforms
        )
        plans = [recipe.plan("latest", override) for override in overrides]
        for warning in plans[0].warnings:
            progress.warn(warning)
        return plans
    if options.named_base:
        raise bad_input(f"{shown(source)} names its own base, so --base does not go with it")
    if (rules := source.with_name(f"{source.name}.dockerignore")).exists():
        raise bad_input(f"{shown(rules)} would not be read", advice="Put its rules into the context's .dockerignore.")
    plans = []
    for platform in map(parse_platform, platforms):
        base = functools.cache(functools.partial(peek_at_base, platform=platform, options=options))
        given = Given(base, {name: value for name, value in values.items() if value is not None}, platform, target)
        draft, found = read_source(source, [context] if context else [source.parent, Path()], given=given)
        problems = Problems()
        for remark in draft.remarks:
            if not remark.harmless:
                problems.add(bad_input(f"this would not build as it is written: {remark.text}", remark.at))
        if problems.errors:
            problems.errors[-1].advice = f"`imgbuild init --from {shown(source)}` writes a recipe that you can adjust."
            problems.report()
        draft.keys = {"bake": False, "onbuild": "skip"} | draft.keys
        recipe = Recipe(found.directory / source.name, generated=list(draft.lines(name_for(found.directory))))
        plans.append(recipe.plan("latest", Overrides(platform=str(platform), fabrics=False)))
    for remark in draft.remarks:
        progress.note(str(remark))
    if unused := [name for name in values if name not in draft.vars and not name.lower().endswith("_proxy")]:
        progress.warn(f"{shown(source)} does not use --build-arg {', '.join(unused)}")
    return plans


def _argument(text: str) -> tuple[str, str | None]:
    """As for Docker, a name alone takes its value from the environment."""
    name, equals, value = text.partition("=")
    if not name or text != text.encode(errors="replace").decode():
        raise bad_input("--build-arg takes NAME=VALUE or NAME, as UTF-8 text")
    return name, value if equals else os.environ.get(name)
