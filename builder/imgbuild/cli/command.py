"""What every command does with its words, beyond the parser's own ways."""

from typing import Any

from typer.core import TyperCommand


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.allow_extra_args = True
        extra = super().parse_args(ctx, args)
        if extra and not ctx.resilient_parsing:
            hint = f" A variant is named with --variant {extra[0]}" * ("variant" in ctx.params)
            ctx.fail(f'unexpected argument "{extra[0]}".{hint}')
        return extra
