"""The packages and commits that a lock file pins, and the steps that install exactly those."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from imgbuild import environment
from imgbuild import plan as p
from imgbuild.plan.describe import fingerprint, without_credentials
from imgbuild.plan.verbs import with_verbs

AUTOMATIC = " auto"  # After an apt pin: only another package has asked for it.
SYSTEM = "apt"  # In a key, for whichever manager the base turns out to have.
# step.sh gives these two to the apt and the pip of `run` steps.
PREFERENCES, CONSTRAINTS = (f"{environment.HOME}/build/locked-{name}" for name in ("apt", "pip"))

Key = tuple[str, str, str]  # A stage, which is "" for the image; a package manager; and what the step asks it for.


@dataclass(frozen=True)
class Pinned:
    """What one step has installed. Each pin is a line in its package manager's own syntax."""

    stage: str
    manager: str
    wanted: str
    pins: list[str]

    @property
    def key(self) -> Key:
        return self.stage, SYSTEM if self.manager == "rpm" else self.manager, self.wanted


def key_of_step(stage: str, step: p.Step) -> Key | None:
    """Return None unless it installs packages."""
    if isinstance(step, p.Packages):
        names = step.for_apt or [name for _, names in step.names for name in names]
        return (
            stage,
            SYSTEM,
            f"the libraries of {step.listed_in.rpartition('/')[2]}" if step.listed_in else " ".join(names),
        )
    if isinstance(step, p.File) and step.manager:
        return stage, step.manager, fingerprint(json.loads(step.content))[:23]
    return None


def keys_of(plan: p.Plan) -> dict[Key, p.Step]:
    stages = [*((stage.name, stage.steps) for stage in plan.stages), ("", plan.steps)]
    return {key: step for name, steps in stages for step in steps if (key := key_of_step(name, step))}


def may_install_nothing(step: p.Step) -> bool:
    """Whether only a build can tell that it needs any package."""
    if isinstance(step, p.File):
        return bool(json.loads(step.content).get("optional"))
    return isinstance(step, p.Packages) and bool(step.listed_in or step.for_fabric)


def git_key(step: p.Git) -> str:
    return f"{without_credentials(step.url)} {step.ref}"


def with_request(step: p.File, **more: object) -> p.File:
    return replace(step, content=json.dumps(json.loads(step.content) | more, indent=1) + "\n")


def with_commits(plan: p.Plan, commits: Mapping[str, str]) -> p.Plan:
    def pinned(step: p.Step) -> p.Step:
        return replace(step, commit=step.commit or commits.get(git_key(step), "")) if isinstance(step, p.Git) else step

    return plan.with_steps(lambda _, steps: map(pinned, steps))


def with_pins(plan: p.Plan, packages: Sequence[Pinned], others: Sequence[str]) -> p.Plan:
    """`others` are the packages that `run` steps have installed."""
    pins = {found.key: found for found in packages}

    def pinned(stage: str, steps: Sequence[p.Step]) -> Iterator[p.Step]:
        first_run = next((step for step in steps if isinstance(step, p.Run) and not stage), None)
        for step in steps:
            if step is first_run:
                yield from _for_run_steps(step.origin, others)
            if (key := key_of_step(stage, step)) is None or key not in pins:
                yield step
            elif isinstance(step, p.Packages):
                yield _with_versions(step, pins[key])
            elif isinstance(step, p.File):
                yield with_request(step, pins=pins[key].pins)

    return replace(with_verbs(plan).with_steps(pinned), unpinned=tuple(others))


def _with_versions(step: p.Packages, pinned: Pinned) -> p.Packages:
    if not (pins := pinned.pins):
        return step
    if pinned.manager == "rpm":  # The step has installed nothing else, so the base has the other names.
        return replace(step, names=(("dnf", tuple(pins)), ("zypper", tuple(pins))))
    versions = {pin.partition("=")[0]: pin.removesuffix(AUTOMATIC) for pin in pins}
    automatic = tuple(pin.partition("=")[0] for pin in pins if pin.endswith(AUTOMATIC))
    present = [name for name in step.for_apt if name.partition("=")[0].partition("/")[0] not in versions]
    return replace(step, names=(("apt", (*present, *versions.values())),), automatic=automatic)


def _for_run_steps(origin: p.Origin, others: Sequence[str]) -> Iterator[p.File]:
    rows = [line.split(" ") for line in others]
    apt = [(name, version) for manager, _, name, version in rows if manager == "apt"]
    if preferences := [f"Package: {name}\nPin: version {version}\nPin-Priority: 1001\n" for name, version in apt]:
        yield p.File(origin, PREFERENCES, "\n".join(preferences))
    pip = {(name, version) for manager, _, name, version in rows if manager == "pip"}
    names = [name for name, _ in pip]
    if constraints := [f"{name}=={version}\n" for name, version in sorted(pip) if names.count(name) == 1]:
        yield p.File(origin, CONSTRAINTS, "".join(constraints))
