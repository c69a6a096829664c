"""A plan as plain data: for `show`, for the record inside an image, and to tell whether it has changed."""

import itertools
import json
import re
import stat
from collections.abc import Iterable
from typing import Any, assert_never

from imgbuild import plan as p
from imgbuild.errors import shown
from imgbuild.oci.image import digest_of
from imgbuild.plan.members import FileState, member_states, state_of
from imgbuild.system.digests import of_all

MANY_FILES = 1000


def describe(plan: p.Plan, portable: bool = False) -> dict[str, Any]:
    """Describe a plan with the recipe's keys, and the file and line of each step.

    The `portable` form is the same on every machine: it has digests of copied files, and no locations. Lock files
    hold its digest, so the form of an existing recipe must never change.
    """

    def stage(found: p.Stage) -> dict[str, Any]:
        base = {"base": found.base} if found.base else {}
        base |= {"parent": found.parent} if found.parent else {}
        return {"name": found.name, **base, "steps": describe_steps(found.steps, portable)}

    bake = {"files": list(plan.bake.files), "exclude": list(plan.bake.exclude)}
    checks = [{"run": check.run, "expect": check.expect, **_origin(check.origin, portable)} for check in plan.checks]
    return {
        "name": plan.name,
        "variant": plan.variant,
        "base": plan.base,
        "platform": str(plan.platform),
        "stages": list(map(stage, plan.stages)),
        "steps": describe_steps(plan.steps, portable),
        "entrypoint": plan.entrypoint if isinstance(plan.entrypoint, str) else list(plan.entrypoint),
        "cmd": None if plan.cmd is None else list(plan.cmd),
        "bake": bake if plan.bake.enabled else False,
        "checks": checks,
        **({"onbuild": "skip"} if plan.skips_triggers else {}),
        **_given(verbs=plan.verbs),
    }


def without_code(plan: p.Plan) -> p.Plan:
    """Leave out the project's own code, so that an edit does not make a lock file stale."""
    late = {stage.name for stage in plan.stages if stage.late}
    return plan.with_steps(lambda stage, steps: () if stage in late else itertools.filterfalse(_is_code, steps))


def _is_code(part: object) -> bool:
    return isinstance(part, p.Copy) and part.late


def describe_own_parts(plan: p.Plan) -> list[object]:
    """Describe what the user wrote, in a form that no change to a bundled block alters. Lock files hold its digest."""

    def part(found: p.Step | p.Check | str) -> object:
        if isinstance(found, p.Check):
            return [found.run, found.expect]
        return found if isinstance(found, str) else _step(found, portable=True)

    return [part(found) for found in plan.own_parts if not _is_code(found)]


def fingerprint(described: object) -> str:
    return digest_of(json.dumps(described, sort_keys=True).encode())


def _origin(origin: p.Origin, portable: bool) -> dict[str, str]:
    return {} if portable else {"at": f"{origin.at.file}:{origin.at.line}"}


def describe_steps(steps: Iterable[p.Step], portable: bool) -> list[dict[str, Any]]:
    return [{**_step(step, portable), **_origin(step.origin, portable)} for step in steps]


def _target(step: p.Copy | p.CopyFromStage) -> dict[str, object]:
    mode = step.chmod if step.mode is None else f"{step.mode:04o}"
    return {"to": step.to, **_given(mode=mode, owner=step.owner, name=step.inner_name)}


def _mount(mount: p.Mount) -> dict[str, object]:
    mode, owner = "" if mount.mode is None else f"{mount.mode:04o}", ":".join(map(str, mount.owner or ()))
    return _given(**mount._asdict() | {"mode": mode, "owner": owner})


def _given(**values: object) -> dict[str, object]:
    return {key: value for key, value in values.items() if value}


def _step(step: p.Step, portable: bool) -> dict[str, Any]:
    match step:
        case p.Packages():
            names = {manager: list(names) for manager, names in step.names}
            more = _given(listed_in=step.listed_in, for_fabric=step.for_fabric)
            return {"packages": names["any"] if list(names) == ["any"] else names} | more
        case p.Fetch():
            how = {"unpack": True, "strip": step.strip} if step.unpack else {"mode": f"{step.mode:04o}"}
            url = without_credentials(step.url) if portable else step.url
            return {"fetch": {"url": url, "sha256": step.sha256, "to": step.to, **how}}
        case p.Git():
            source = {"url": without_credentials(step.url), "ref": step.ref}
            commit = {"commit": step.commit} if step.commit else {}
            return {"git": {**source, **commit, "to": step.to, "submodules": step.submodules}}
        case p.Checkpoint():
            return {"checkpoint": step.name}
        case p.Workdir():
            return {"workdir": step.path}
        case p.Copy():
            source = {"contents": _copy_digest(step)} if portable else {"from": shown(step.source)}
            return {"copy": {**source, **_target(step), **_given(preserve=step.preserve, unpack=step.unpack)}}
        case p.CopyFromStage():
            return {"copy": {"stage": step.stage, "from": step.source, **_target(step), **_given(ignore=step.ignore)}}
        case p.File():
            # A bundled block passes the user's URLs to a build stage, and the image must not keep their passwords.
            content = (
                re.sub(r"(?<=://)[^/\s\"]+@", "", step.content) if portable and step.origin.used_at else step.content
            )
            more = _given(name=step.name, owner=step.owner)
            return {"file": {"path": step.path, "content": content, "mode": step.chmod or f"{step.mode:04o}", **more}}
        case p.Run():
            return {"run": step.script} | _given(mounts=list(map(_mount, step.mounts)), network="none" * step.offline)
        case p.Env():
            variables: dict[str, Any] = {}
            for variable in step.variables:
                change: Any = variable.value if variable.how == "set" else {variable.how: variable.value}
                if isinstance(change, dict) and variable.separator != ":":
                    change["separator"] = variable.separator
                earlier = variables.get(variable.name)
                both = isinstance(earlier, dict) and isinstance(change, dict)
                variables[variable.name] = earlier | change if both else change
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


def without_credentials(url: str) -> str:
    """Remove a URL's user and password, and its query, which is a secret in a signed URL."""
    return re.sub(r"(?<=//)[^/]*@|\?.*", "", url)


def _copy_digest(step: p.Copy) -> str:
    if step.members is None:
        return fingerprint([step.source.name, _recorded(state_of(step.source), step)])

    def of_members() -> str:
        return fingerprint({member: _recorded(state, step) for member, state in member_states(step).items()})

    if len(step.members) < MANY_FILES:
        return of_members()
    return of_all(f"copy {step.preserve}", step.source, step.members, of_members)


def _recorded(state: FileState, step: p.Copy) -> list[object]:
    described: list[object] = [state.content] if state.content else []
    described += [bool(state.mode & 0o100)] if stat.S_ISREG(state.mode) else []
    return [*described, state.mode] if step.preserve else described
