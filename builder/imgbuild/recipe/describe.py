"""Recipes, blocks and plans as plain data, for `list` and `show`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, assert_never

from imgbuild import plan as p
from imgbuild.recipe.blocks import Blocks, type_of
from imgbuild.recipe.document import Node, Table, Text, shown
from imgbuild.recipe.resolve import Recipe


def variants(recipes: Iterable[Recipe]) -> list[dict[str, Any]]:
    return [{"name": variant, "recipe": shown(recipe.path)} for recipe in recipes for variant in recipe.variants]


def blocks(recipe: Recipe) -> list[dict[str, Any]]:
    library = Blocks(recipe.path.parent)
    return [
        {
            "name": block.name,
            "description": str(block.model.description or "").strip(),
            "file": shown(block.path),
            "params": [
                {
                    "name": str(name),
                    "type": type_of(parameter),
                    "default": None if parameter.default is None else _plain(parameter.default),
                    "choices": parameter.choices.split()
                    if isinstance(parameter.choices, Text)
                    else [str(choice) for choice in parameter.choices or ()],
                    "description": str(parameter.description or "").strip(),
                }
                for name, parameter in block.model.params.items()
            ],
        }
        for block in map(library.get, sorted(library.paths))
    ]


def _plain(node: Node) -> Any:
    if isinstance(node, Table):
        return {str(key): _plain(value) for key, value in node.items()}
    return str(node) if isinstance(node, Text) else [_plain(item) for item in node]


def plan(plan: p.Plan) -> dict[str, Any]:
    """In the recipe's own words, with where each step was written."""
    bake = {"files": list(plan.bake.files), "exclude": list(plan.bake.exclude)}
    return {
        "name": plan.name,
        "variant": plan.variant,
        "base": plan.base,
        "platform": str(plan.platform),
        "stages": [{"name": stage.name, "steps": _steps(stage.steps)} for stage in plan.stages],
        "steps": _steps(plan.steps),
        "entrypoint": plan.entrypoint if isinstance(plan.entrypoint, str) else list(plan.entrypoint),
        "cmd": None if plan.cmd is None else list(plan.cmd),
        "bake": plan.bake.enabled and bake,
        "checks": [{"run": check.run, "expect": check.expect, **_origin(check.origin)} for check in plan.checks],
    }


def _origin(origin: p.Origin) -> dict[str, str]:
    return {"at": f"{origin.at.file}:{origin.at.line}"}


def _steps(steps: Iterable[p.Step]) -> list[dict[str, Any]]:
    return [{**_step(step), **_origin(step.origin)} for step in steps]


def _step(step: p.Step) -> dict[str, Any]:
    match step:
        case p.Packages():
            names = {manager: list(names) for manager, names in step.names}
            return {"packages": names["any"] if list(names) == ["any"] else names}
        case p.Fetch():
            how = {"unpack": True, "strip": step.strip} if step.unpack else {"mode": f"{step.mode:04o}"}
            return {"fetch": {"url": step.url, "sha256": step.sha256, "to": step.to, **how}}
        case p.Workdir():
            return {"workdir": step.path}
        case p.Copy():
            mode = {} if step.mode is None else {"mode": f"{step.mode:04o}"}
            return {"copy": {"from": shown(step.source), "to": step.to, **mode}}
        case p.File():
            return {"file": {"path": step.path, "content": step.content, "mode": f"{step.mode:04o}"}}
        case p.Run():
            return {"run": step.script}
        case p.Env():
            variables: dict[str, Any] = {}
            for variable in step.variables:
                change = variable.value if variable.how == "set" else {variable.how: variable.value}
                earlier = variables.get(variable.name)
                both = isinstance(earlier, dict) and isinstance(change, dict)
                variables[variable.name] = earlier | change if both else change  # type: ignore[operator]
            return {"env": variables}
        case p.Alias():
            return {"alias": dict(step.commands)}
        case p.User():
            return {"user": step.name}
        case p.Labels():
            return {"labels": dict(step.labels)}
        case p.Outputs():
            return {"outputs": {"stage": step.stage, "paths": list(step.paths)}}
        case _:
            assert_never(step)
