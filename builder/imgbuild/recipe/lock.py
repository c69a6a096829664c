"""imgbuild.lock, which is JSON:

{"version": 1, "variants": {"NAME:VARIANT": {PLATFORM: {"bases": {REF: DIGEST}, "inputs": DIGEST, "environment": {}}}}}

`inputs` is the fingerprint of the plan from which `environment` was captured. Both are null if nothing was.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from imgbuild import atomic, shell
from imgbuild.describe import describe, fingerprint
from imgbuild.errors import Error, Place, bad_input, shown
from imgbuild.oci.reference import DIGEST
from imgbuild.plan import Plan
from imgbuild.progress import SILENT, Progress
from imgbuild.recipe.blocks import bundled_folder
from imgbuild.recipe.document import read_text

NAME = "imgbuild.lock"
VERSION = 1
RELOCK = "Run `imgbuild lock` with the same --set, --base and --platform, and commit the file."


@dataclass(frozen=True)
class Entry:
    bases: dict[str, str]
    inputs: str | None = None
    environment: dict[str, str] | None = None


Lock = dict[str, dict[str, Entry]]


def lock_path(plan: Plan) -> Path:
    """Beside the recipe, or beside its folder `recipes`. That of a bundled recipe is in the current folder."""
    folder = plan.recipe.parent
    if folder.resolve() == bundled_folder().resolve():
        return Path(NAME).absolute()
    return (folder.parent if folder.name == "recipes" else folder) / NAME


def key_of(plan: Plan) -> str:
    return f"{plan.name}:{plan.variant}"


def read_lock(path: Path) -> Lock:
    if not path.exists():
        return {}
    advice = "Remove it, and run `imgbuild lock`."
    try:
        document = json.loads(read_text(path))
        if (version := document["version"]) != VERSION:
            summary = f"{shown(path)} has the format version {version}, and this imgbuild reads only {VERSION}"
            raise bad_input(summary, advice="Upgrade imgbuild.")
        variants = document["variants"].items()
        return {name: {platform: _entry(**fields) for platform, fields in found.items()} for name, found in variants}
    except json.JSONDecodeError as error:
        raise bad_input(f"this is not valid JSON: {error.msg}", Place(shown(path), error.lineno), advice) from error
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise bad_input(f"{shown(path)} is malformed: {type(error).__name__}: {error}", advice=advice) from error


def _entry(bases: dict[str, str], inputs: str | None, environment: dict[str, str] | None) -> Entry:
    if not all(map(DIGEST.fullmatch, bases.values())):
        raise ValueError("a base's digest is not a sha256")
    if not all(
        shell.NAME.fullmatch(name) and value.encode().count(0) == 0 for name, value in (environment or {}).items()
    ):
        raise ValueError("a variable is not valid")
    return Entry(bases, inputs, environment)


def write_lock(path: Path, lock: Lock) -> None:
    variants = {name: {platform: asdict(entry) for platform, entry in found.items()} for name, found in lock.items()}
    with atomic.replace(path) as file:
        file.write(json.dumps({"version": VERSION, "variants": variants}, indent=2, sort_keys=True).encode() + b"\n")


def apply_lock(plans: Sequence[Plan], locked: bool = False, progress: Progress = SILENT) -> list[Plan]:
    """The plans with what their lock files pin. With `locked`, a file that is missing or stale is an error."""
    locks = {path: read_lock(path) for path in map(lock_path, plans)}
    pinned = []
    for plan in plans:
        path = lock_path(plan)
        entry = locks[path].get(key_of(plan), {}).get(str(plan.platform))
        stale = f"it has no {plan.variant} for {plan.platform}" if entry is None else _staleness(entry, plan)
        if locked and stale:
            raise Error(
                f"{shown(path)} is stale: {stale}" if path.exists() else f"there is no {shown(path)}", advice=RELOCK
            )
        if entry and stale:
            progress.warn(f"{shown(path)} is stale: {stale}")
        if entry:
            captured = None if stale or entry.environment is None else tuple(entry.environment.items())
            pins = tuple((base, entry.bases[base]) for base in plan.bases if base in entry.bases)
            plan = replace(plan, pins=pins, captured=captured)
        pinned.append(plan)
    return pinned


def _staleness(entry: Entry, plan: Plan) -> str | None:
    if missing := [base for base in plan.bases if base not in entry.bases]:
        return f"{plan.variant} now has the base {missing[0]}"
    if entry.inputs is not None and entry.inputs != fingerprint(describe(plan, portable=True)):
        return f"{plan.variant} has changed since its environment was captured"
    return None
