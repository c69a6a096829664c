"""What every command adds to Typer: option groups, an unwrapped example, and a hint for a stray argument."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from typer.core import TyperCommand

from imgbuild.errors import bad_input


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.allow_extra_args = True
        extra = super().parse_args(ctx, args)
        if extra and not ctx.resilient_parsing:
            hint = f" A variant is named with --variant {extra[0]}" if "variant" in ctx.params else ""
            hint = " The command goes after --" if "command" in ctx.meta else hint
            ctx.fail(f'unexpected argument "{extra[0]}".{hint}')
        return extra


class WithCommand(Command):
    """Sets aside what follows `--`, as `meta["command"]`, which the parser would mix with the other arguments."""

    usage = ""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[end + 1 :]
        if sum(word.partition("=")[0] == "--stage" for word in args[:end]) > 1:  # The parser would keep only the last.
            raise bad_input(
                "--stage takes one path", advice="Name a directory that holds all, or mount more with --bind."
            )
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [self.usage]


def with_groups(function: Callable[..., None]) -> Callable[..., None]:
    """Expand each dataclass parameter into one option per field for Typer, and reassemble it for the command."""
    groups, parameters = {}, list[inspect.Parameter]()
    for name, parameter in inspect.signature(function).parameters.items():
        if dataclasses.is_dataclass(group := parameter.annotation) and isinstance(group, type):
            groups[name] = group
            parameters += inspect.signature(group).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(function)
    def command(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        function(**values)

    # A line that holds only \b keeps Click from wrapping the example.
    command.__doc__ = (inspect.getdoc(function) or "").replace("\nExample:", "\n\b\nExample:")
    flat = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters])
    command.__signature__ = flat  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
