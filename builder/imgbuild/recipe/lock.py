"""imgbuild.lock, which is JSON:

    {"version": 4, "variants": {"NAME:VARIANT": {PLATFORM: ENTRY}}}

`Entry` describes an ENTRY. Version 3 has none of its fields after `time`, version 2 none after `baking`, and
version 1 none after `environment`. What they lack is read as null.
"""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from imgbuild import environment, shell
from imgbuild.errors import Error, Place, bad_input, shown
from imgbuild.oci.reference import DIGEST
from imgbuild.plan import Git, Plan
from imgbuild.plan.describe import describe, describe_own_parts, fingerprint, without_code
from imgbuild.progress import SILENT, Progress
from imgbuild.recipe.blocks import bundled_directory
from imgbuild.recipe.document import read_text
from imgbuild.recipe.pins import SYSTEM, Pinned, git_key, keys_of, may_install_nothing, with_commits, with_pins
from imgbuild.system import atomic

NAME = "imgbuild.lock"
MAX_BYTES = 256 << 20
VERSION = 4
RELOCK = "Run `imgbuild lock` with the same --set, --base and --platform, and commit the file."


@dataclass(frozen=True)
class Entry:
    """One variant on one platform. After `lock --bases-only`, all but `bases` and `commits` is null."""

    bases: dict[str, str]  # A digest for each base.
    inputs: str | None = None  # A digest of the whole plan, bundled blocks included.
    environment: dict[str, str] | None = None  # The variables that baking found.
    # A digest of what the user wrote. If `inputs` changes and this does not, imgbuild was upgraded.
    own_inputs: str | None = None
    baking: str | None = None  # A digest of the scripts that found the variables.
    commits: dict[str, str] | None = None  # For each "URL REF" of a `git` step.
    packages: list[Pinned] | None = None
    others: list[str] | None = None  # What `run` steps have installed, as "MANAGER PREFIX NAME VERSION".
    time: str | None = None  # When the packages were pinned, as snapshot archives write it.
    fabrics: bool | None = None  # True if it describes an image that gets the libraries for a cluster's network.


Lock = dict[str, dict[str, Entry]]


def captured_entry(plan: Plan, baked: Mapping[str, str]) -> Entry:
    """Return the entry for a pinned plan whose baking found these variables."""
    return Entry(
        bases=dict(plan.pins),
        inputs=_inputs(plan),
        environment=dict(baked),
        own_inputs=fingerprint(describe_own_parts(plan)),
        baking=_baking_digest(),
    )


def _inputs(plan: Plan) -> str:
    return fingerprint(describe(without_code(plan), portable=True))


def _baking_digest() -> str:
    return fingerprint([environment.without_comments(path).decode() for path in environment.BAKING_SCRIPTS])


def lock_path(plan: Plan) -> Path:
    return project_directory(plan.recipe) / NAME


def project_directory(recipe: Path) -> Path:
    """Return the directory that has the recipe, or has `recipes/`. For a bundled recipe, it is the current one."""
    directory = recipe.absolute().parent
    if directory.resolve() == bundled_directory().resolve():
        return Path.cwd()
    return directory.parent if directory.name == "recipes" else directory


def key_of(plan: Plan) -> str:
    return f"{plan.name}:{plan.variant}"


def read_lock(path: Path) -> Lock:
    """Read a lock file of any version. One that does not exist is empty."""
    if not path.exists():
        return {}
    advice = "Remove it, and run `imgbuild lock`."
    try:
        document = json.loads(read_text(path, MAX_BYTES))
        if (version := document["version"]) not in range(1, VERSION + 1):
            summary = f"{shown(path)} has the format version {version}, and this imgbuild reads up to {VERSION}"
            raise bad_input(summary, advice="Upgrade imgbuild.")
        variants = document["variants"].items()
        return {name: {platform: _entry(fields) for platform, fields in found.items()} for name, found in variants}
    except json.JSONDecodeError as error:
        raise bad_input(f"this is not valid JSON: {error.msg}", Place(shown(path), error.lineno), advice) from error
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise bad_input(f"{shown(path)} is malformed: {type(error).__name__}: {error}", advice=advice) from error


def _entry(fields: Mapping[str, object]) -> Entry:
    entry = Entry(**fields)  # type: ignore[arg-type]
    if not all(map(DIGEST.fullmatch, entry.bases.values())):
        raise ValueError("a base's digest is not a sha256")
    for name, value in (entry.environment or {}).items():
        if not shell.NAME.fullmatch(name) or b"\0" in value.encode():
            raise ValueError("a variable is not valid")
    if not all(re.fullmatch("[0-9a-f]{7,64}", commit) for commit in (entry.commits or {}).values()):
        raise ValueError("a commit is not valid")
    if entry.packages is not None:
        entry = replace(entry, packages=[Pinned(**found) for found in entry.packages])  # type: ignore[arg-type]
    if not all(isinstance(text, str) for found in entry.packages or () for text in found.key):
        raise ValueError("a step's stage, manager and wanted are text")
    pins = [pin for found in entry.packages or () for pin in list.copy(found.pins)]
    if not all(re.fullmatch(r"\w.*", pin) for pin in pins) or any(line.count(" ") != 3 for line in entry.others or ()):
        raise ValueError("a package's pin is not valid")
    return entry


@contextlib.contextmanager
def changing_lock(path: Path) -> Iterator[Lock]:
    """Read a lock file, and write it back afterwards. Other processes wait to do the same."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, directory := os.open(path.parent, os.O_RDONLY))
        fcntl.flock(directory, fcntl.LOCK_EX)
        yield (lock := read_lock(path))
        variants = {key: {platform: asdict(entry) for platform, entry in found.items()} for key, found in lock.items()}
        text = json.dumps({"version": VERSION, "variants": variants}, indent=2, sort_keys=True)
        with atomic.replace(path) as file:
            file.write(f"{text}\n".encode())


def apply_lock(
    plans: Sequence[Plan], locked: bool = False, progress: Progress = SILENT, *, bootstrap: bool = False
) -> list[Plan]:
    """Return the plans with what their lock files pin. With `locked`, a file that is missing or stale is an error.

    With `bootstrap` the base is another, so only the pins of git, pip and conda apply.
    """
    locks = {path: read_lock(path) for path in map(lock_path, plans)}
    pinned = []
    for plan in plans:
        path = lock_path(plan)
        if entry := locks[path].get(key_of(plan), {}).get(str(plan.platform)):
            if not entry.fabrics and plan.without_fabrics:
                plan = plan.without_fabrics()
            if bootstrap:
                plan = with_commits(plan, entry.commits or {})
                plan = with_pins(plan, [found for found in entry.packages or () if found.key[1] != SYSTEM], ())
            else:
                plan = _with_bases_and_environment(entry, plan, shown(path), locked, progress)
                plan = _with_packages(entry, plan, locked, progress)
        elif locked and path.exists():
            raise Error(f"{shown(path)} is stale: it has no {plan.variant} for {plan.platform}", advice=RELOCK)
        elif locked:
            raise Error(f"there is no {shown(path)}", advice=RELOCK)
        pinned.append(plan)
    return pinned


def _with_packages(entry: Entry, plan: Plan, locked: bool, progress: Progress) -> Plan:
    file, plan = shown(lock_path(plan)), with_commits(plan, entry.commits or {})
    if loose := next((step for step in plan.every_step if isinstance(step, Git) and not step.commit), None):
        stale = f"{file} is stale: it has no commit for {git_key(loose)}"
        if locked:
            raise Error(stale, at=loose.origin.own_place, advice=RELOCK)
        progress.warn(stale)
    if entry.packages is None:
        if locked:
            progress.warn(f"{file} pins no packages, so newer ones may be installed. Run `imgbuild lock` to pin them")
        return plan
    known = {found.key for found in entry.packages}
    if missed := [step for key, step in keys_of(plan).items() if key not in known and not may_install_nothing(step)]:
        places = ", ".join(dict.fromkeys(f"{(at := step.origin.own_place).file}:{at.line}" for step in missed))
        progress.warn(f"{file} does not pin the packages of {places}. Run `imgbuild lock` to renew it")
    return replace(with_pins(plan, entry.packages, entry.others or ()), locked_at=entry.time or "")


def _with_bases_and_environment(entry: Entry, plan: Plan, file: str, locked: bool, progress: Progress) -> Plan:
    pinned = replace(plan, pins=tuple((base, entry.bases[base]) for base in plan.bases if base in entry.bases))
    changed = entry.inputs is not None and entry.inputs != _inputs(plan)
    stale = ""
    if missing := [base for base in plan.bases if base not in entry.bases]:
        stale = f"{plan.variant} now has the base {missing[0]}"
    elif changed and entry.own_inputs not in (None, fingerprint(describe_own_parts(plan))):
        stale = f"{plan.variant} has changed since its environment was captured"
    if stale and locked:
        raise Error(f"{file} is stale: {stale}", advice=RELOCK)
    if stale:
        progress.warn(f"{file} is stale: {stale}")
    if stale or entry.environment is None:
        return pinned
    if changed and entry.own_inputs is None:
        progress.warn(
            f"{file} may be stale: {plan.variant} has changed since its environment was captured, and a version 1 lock "
            "cannot tell your changes from an upgrade of imgbuild. Run `imgbuild lock` to renew it"
        )
    elif changed and not plan.groups:
        progress.note(f"An upgrade of imgbuild has changed {plan.variant}. Run `imgbuild lock` to renew {file}.")
    upgraded = entry.own_inputs is not None and (changed or entry.baking != _baking_digest())
    return replace(pinned, captured=tuple(entry.environment.items()), upgraded=upgraded)
