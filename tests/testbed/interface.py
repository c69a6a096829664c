"""What an imgbuild offers, as flat names. It uses only what every release has, so that it can describe any of them."""

import inspect
import json

import typer.main

import imgbuild as package
from imgbuild.cli import app
from testbed.machine import imgbuild, imgbuild_json, write


def commands():
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        for parameter in command.params:
            flags = [word for word in (*parameter.opts, *parameter.secondary_opts) if word.startswith("-")]
            for word in filter(None, [*flags, parameter.envvar]):
                yield f"{name} {word}".strip()
        yield name or "imgbuild"


def bundled():
    yield from (f"variant {variant['name']}" for variant in imgbuild_json("list"))
    for block in imgbuild_json("list", "--blocks"):
        yield f"block {block['name']}"
        yield from (f"block {block['name']}.{found['name']}: {found['type']}" for found in block["params"])


def recipe_keys():
    for kind, options in (("recipe", []), ("block", ["--block"])):
        for path in fields(json.loads(imgbuild("schema", *options).stdout)):
            *_, parent, key = ["", *path.split(".")]
            if parent == "properties":
                yield f"{kind} {key}"


def python_names():
    for name in package.__all__:
        found = getattr(package, name)
        yield name
        functions = {name: found}
        if inspect.isclass(found):
            members = {*vars(found), *inspect.get_annotations(found)}
            public = [member for member in members if not member.startswith("_")]
            yield from (f"{name}.{member}" for member in public)
            methods = inspect.getmembers(found, inspect.isfunction)
            functions |= {f"{name}.{key}": method for key, method in methods if key in public}
        for label, function in functions.items():
            for position, parameter in enumerate(inspect.signature(function).parameters.values()):
                if parameter.kind == parameter.KEYWORD_ONLY:
                    yield f"{label}({parameter.name}=)"
                elif parameter.name != "self":
                    yield f"{label}({position}: {parameter.name})"


def fields(document):
    """Every key in a JSON document, with the keys that lead to it."""
    if isinstance(document, list):
        return {path for item in document for path in fields(item)}
    items = document.items() if isinstance(document, dict) else ()
    return {path for key, value in items for path in (key, *(f"{key}.{below}" for below in fields(value)))}


def _json_fields(*command_lines):
    for line in command_lines:
        printed = imgbuild(line[0], "--json", *line[1:], status=None).stdout
        found = (f"{line[0]} {path}" for path in fields(json.loads(printed)))
        yield from (field for field in found if not field.startswith("generate changes."))  # Those are file names.


def json_fields(image):
    """Of the commands that need no engine. Run it in a project, with a source that has an entrypoint."""
    write("other/Dockerfile", "FROM localhost/base\nEXPOSE 80")
    yield from _json_fields(
        ["list"],
        ["list", "--blocks"],
        ["show"],
        ["generate"],
        ["matrix"],
        ["init", "--from", "other/Dockerfile", "--recipe", "other/imgbuild.yaml"],
        ["convert", image, "--sif", "a.sif"],
        ["doctor", image],
        ["job", "a.sif", "--", "true"],
        ["cache"],
    )


def engine_json_fields(registry, base, variant):
    """Of the others. Run it in a project whose one variant has a check that fails on `base`."""
    docker, naming = ["--engine", "docker"], ["--image", f"{registry}/interface"]
    yield from _json_fields(
        ["lock", *docker],
        ["build", *docker, *naming],
        ["push", *docker, *naming],
        ["adapt", f"docker-daemon:{base}", "--sqsh", "a.sqsh"],
        ["verify", f"docker-daemon:{base}", "--variant", variant],
    )
