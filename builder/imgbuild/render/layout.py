"""What the two renderers share: where a variant's files lie, and the comments that lead into each step."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

from imgbuild import plan as p
from imgbuild.plan.generated import HEADER
from imgbuild.render.instructions import Copy, Source
from imgbuild.render.plain import comment

SHARED_NOTICE = "# Build it in the directory above this one, which all variants share:"


@dataclass(frozen=True)
class Layout:
    """Where a variant's files lie in their build context."""

    directory: str = ""  # In a shared context, the variant's own directory, with its "/".
    # The sources that lie in there too, because another variant has other content under the same name.
    unshared: Container[Source] = ()

    def name_of(self, source: Source) -> str:
        return self.directory + source.name if source in self.unshared else source.name

    def source_of(self, copy: Copy) -> str:
        """Return a copy's source as a builder reads it. A directory of the context ends with "/"."""
        if isinstance(copy.source, str):
            return copy.source
        ending = "/*" if copy.each else "/" if any(path for path, _ in copy.source.files) else ""
        return self.name_of(copy.source) + ending

    def header(self, plan: p.Plan, command: str) -> list[str]:
        where = SHARED_NOTICE if self.directory else "# Build it in this directory:"
        first = f"{HEADER} {plan.name}, variant {plan.variant}. Edit the recipe, not this file."
        return [first, where, "#", f"#   {command}"]


def introduction(origin: p.Origin | None, previous: p.Origin | None, *, first: bool) -> Iterator[str]:
    """Yield the comments before an instruction: the file that it is from if that changes, and the step's own."""
    if origin and not origin.file:
        return
    if first or (origin and origin.file) != (previous and previous.file):
        if not first:
            yield ""
        yield from comment(origin.file if origin else "Give every way into the container the same environment.")
    if origin and (not previous or origin.at != previous.at):
        yield from comment(origin.comment)
