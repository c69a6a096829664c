from dataclasses import asdict
from typing import Annotated

from imgbuild.cli import options
from imgbuild.cli.options import option
from imgbuild.cli.variants import Variant
from imgbuild.errors import bad_input


def size(
    chosen: Variant,
    naming: options.Naming,
    source: options.SourceOrVariant = None,
    against: Annotated[str | None, option("against", "Show what differs from this SOURCE.", "OTHER")] = None,
    top: Annotated[int, option("top", "How many rows each table has. JSON has them all.", "N")] = 12,
    platform: options.Platform = None,
    insecure: options.Insecure = False,
    as_json: options.Json = False,
) -> None:
    """Say where an image's bytes are, by step, package and directory. Nothing in it is run.

    Example: imgbuild size out/app-latest.sif --against old.sif
    """
    from imgbuild.cli.display import display, printable
    from imgbuild.cli.sizes import difference_lines, report_lines
    from imgbuild.pipeline.find import source_of
    from imgbuild.registry.credentials import Access
    from imgbuild.size.contents import open_contents
    from imgbuild.size.difference import difference
    from imgbuild.size.report import report
    from imgbuild.sources import source_named

    if top < 1:
        raise bad_input("--top must be 1 or more")
    progress, access = display(), Access(insecure=insecure)
    if source is None:
        plan, *others = chosen.plans(platform)
        if others:
            raise bad_input("size takes one variant and one platform at a time")
        source = source_of(plan, options.build_options(naming), progress)
    with open_contents(source_named(source), platform, access, progress) as contents:
        if against is None:
            found = report(contents)
            fields, lines = asdict(found), report_lines(source, found, top)
        else:
            with open_contents(source_named(against), platform, access, progress) as other:
                changes = difference(contents, other)
            fields, lines = {"against": against, **asdict(changes)}, difference_lines(source, against, changes, top)
    if as_json:
        options.print_json({"source": source, **fields})
    else:
        print(*map(printable, lines), sep="\n")
