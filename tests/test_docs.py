"""The manual's examples work, and its reference agrees with the command line."""

import json
import re
import shlex

import jsonschema
import pytest
import typer.main
import yaml

import imgbuild
from imgbuild.cli import app
from imgbuild.recipe.schema import schema_text
from testbed.machine import CHECKOUT, write

PAGES = {path.name: path.read_text() for path in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]}
EXAMPLES = [(name, text) for name, page in PAGES.items() for text in re.findall(r"(?s)```yaml\n(.*?)```", page)]
COMMANDS = typer.main.get_command(app).commands


def options_of(name):
    return {word for parameter in COMMANDS[name].params for word in parameter.opts if word.startswith("--")}


@pytest.mark.parametrize(("page", "text"), EXAMPLES, ids=[name for name, _ in EXAMPLES])
def test_every_recipe_and_block_generates(page, text, work):
    if not text.startswith("name:"):
        write("blocks/example.yaml", text)
        write("blocks/solver/Makefile", "")
        text = "name: example\nbase: debian:trixie-slim\nsteps: [use: example]"
    write("hello.c", "")
    write("pyproject.toml", "[project]\nname = 'example'")
    recipe = imgbuild.Recipe(write("imgbuild.yaml", text))
    jsonschema.validate(yaml.safe_load(text), json.loads(schema_text()))
    for variant in recipe.variants:
        assert "Dockerfile" in imgbuild.generate(recipe.plan(variant), work / variant)


def test_the_manual_shows_every_command_and_names_only_options_that_help_has():
    manual = "\n".join(PAGES.values())
    assert [name for name in COMMANDS if not re.search(f"(imgbuild[ -]|`){name}\\b", manual)] == []
    for name, option in re.findall(r"`([a-z]+) (--[a-z-]+)", manual):
        assert name not in COMMANDS or option in {*options_of(name), "--help"}, (name, option)


def test_every_example_uses_options_that_exist_and_every_command_has_one():
    texts = [*PAGES.values(), *(command.help for command in COMMANDS.values())]
    lines = [line for text in texts for line in re.findall(r"(?m)^(?:\s*Example: |\$ )?imgbuild ([a-z]+ --\w.*)", text)]
    for name, *words in (shlex.split(line.partition(" -- ")[0], comments=True) for line in lines):
        assert name == "job" or {word for word in words if word.startswith("--")} <= {*options_of(name), "--help"}
    assert len(lines) > 20 and all(f"Example: imgbuild {name}" in found.help for name, found in COMMANDS.items())


def test_every_link_leads_to_a_page_and_a_heading():
    for name, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            page = (CHECKOUT / ("" if name == "README.md" else "docs") / (target or name)).read_text()
            headings = [
                re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in re.findall(r"(?m)^#+ (.*)", page)
            ]
            assert not anchor or anchor in headings, (name, target, anchor)


def test_the_schema_takes_what_is_bundled_and_refuses_a_misspelling():
    recipes, blocks = json.loads(schema_text()), json.loads(schema_text(block=True))
    for path in CHECKOUT.glob("recipes/**/*.yaml"):
        jsonschema.validate(yaml.safe_load(path.read_text()), blocks if path.parent.name == "blocks" else recipes)
    for wrong in ({"stesp": []}, {"steps": [{"pakages": "git"}]}, {"steps": [{"fetch": {"url": "x"}}]}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"name": "a", **wrong}, recipes)


def test_every_public_name_can_be_imported():
    assert [getattr(imgbuild, name).__name__ for name in imgbuild.__all__] == imgbuild.__all__
    assert all(f"`{name}" in PAGES["commands.md"].replace("`imgbuild.", "`") for name in imgbuild.__all__)
