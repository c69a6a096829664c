"""The manual's examples work, and it mentions every option."""

import re

import pytest
import typer.main

import imgbuild
from imgbuild.cli import app
from testbed.machine import CHECKOUT, write

PAGES = {path.name: path.read_text() for path in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]}
EXAMPLES = [(name, text) for name, page in PAGES.items() for text in re.findall(r"(?s)```yaml\n(.*?)```", page)]


@pytest.mark.parametrize(("page", "text"), EXAMPLES, ids=[name for name, _ in EXAMPLES])
def test_every_recipe_and_block_generates(page, text, work):
    if not text.startswith("name:"):
        write("blocks/example.yaml", text)
        write("blocks/solver/Makefile", "")
        text = "name: example\nbase: debian:trixie-slim\nsteps: [use: example]"
    recipe = imgbuild.Recipe(write("imgbuild.yaml", text))
    for variant in recipe.variants:
        assert "Dockerfile" in imgbuild.generate(recipe.plan(variant), work / variant)


def test_every_command_and_option_is_mentioned():
    commands = typer.main.get_command(app).commands
    names = {name for command in commands.values() for parameter in command.params for name in parameter.opts}
    wanted = [*(name for name in names if name.startswith("--")), *(f"`{name}" for name in commands)]
    assert [name for name in wanted if not any(name in page for page in PAGES.values())] == []


def test_every_public_name_can_be_imported():
    assert [getattr(imgbuild, name).__name__ for name in imgbuild.__all__] == imgbuild.__all__
