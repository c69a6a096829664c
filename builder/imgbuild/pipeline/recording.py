"""For `imgbuild lock`: a plan whose steps write down what they install, and the reading of those records."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from packaging.utils import canonicalize_name

from imgbuild import environment
from imgbuild import plan as p
from imgbuild.contents.packages import Package, packages_in
from imgbuild.contents.records import SCRIPT, Records
from imgbuild.engines.protocol import Engine
from imgbuild.errors import Place
from imgbuild.pipeline.installed import read_records, versions_in
from imgbuild.plan.verbs import with_verbs
from imgbuild.progress import Progress
from imgbuild.recipe.pins import AUTOMATIC, Key, Pinned, key_of_step, may_install_nothing, with_request

RECORDS = f"{environment.HOME}/records"
HELPER = f"{environment.HOME}/build/records.sh"
SEPARATOR = "imgbuild-record "


class Recording:
    def __init__(self, plan: p.Plan) -> None:
        self._keys: list[Key] = []
        self._conditional: set[Key] = set()
        self._origin = p.Origin(Place(str(plan.recipe)))
        recording = with_verbs(plan).with_steps(self._recording)
        stages = dict.fromkeys(stage for stage, _, _ in self._keys if stage)
        collected = (p.CopyFromStage(self._origin, stage, RECORDS, RECORDS) for stage in stages)
        self.plan = replace(recording, steps=(*_listing(self._origin, "base"), *recording.steps, *collected))

    def _recording(self, stage: str, steps: Sequence[p.Step]) -> Iterator[p.Step]:
        user = None
        for step in steps:
            user = step if isinstance(step, p.User) else user
            if (key := key_of_step(stage, step)) is None:
                yield step
                continue
            number = len(self._keys)
            self._keys.append(key)
            self._conditional |= {key} if may_install_nothing(step) else set()
            if isinstance(step, p.File):
                yield with_request(step, record=f"{RECORDS}/{number}")
                continue
            yield from [p.User(step.origin, "root")] if user else []
            yield from (
                *_listing(step.origin, f"{number}.before", "system"),
                step,
                *_listing(step.origin, str(number), "system"),
            )
            yield from [user] if user else []

    def read(self, engine: Engine, image: str, progress: Progress) -> tuple[list[Pinned], list[str]]:
        """Return each step's pins, and the packages that `run` steps have installed."""
        dump = f'cd {RECORDS} && for name in *; do echo "{SEPARATOR}$name" && /bin/cat "$name"; done'
        text = engine.run(image, ["/bin/sh", "-c", dump]).checked("cannot read what was installed").stdout
        parts = (part.partition(b"\n") for part in text.split(SEPARATOR.encode()))
        records = {name.decode(): body for name, _, body in parts}
        pins: dict[Key, list[str]] = {}
        known: set[tuple[str, str, str]] = set()
        for number, key in enumerate(self._keys):
            record = records.get(str(number), b"")
            if (before := records.get(f"{number}.before")) is None:
                pins.setdefault(key, []).extend(lines := record.decode().splitlines())
                known |= {(key[1], *_name_and_version(key[1], pin)) for pin in lines}
                continue
            if not (after := sorted(packages_in(Records(record)), key=lambda one: one.name)):
                if key not in self._conditional:
                    progress.warn("the base has neither dpkg nor rpm, and the lock pins no other system packages")
                continue
            earlier = {(package.name, package.version) for package in packages_in(Records(before))}
            new = [one for one in after if (one.name, one.version) not in earlier]
            manager = "rpm" if any(one.manager == "rpm" for one in new) else "apt"
            if new or key not in self._conditional:
                pins.setdefault((key[0], manager, key[2]), []).extend(map(_pin, new))
            known |= {(one.manager, one.name.partition(":")[0], one.version) for one in new}
        base, now = versions_in(Records(records["base"])), versions_in(read_records(engine, image))
        others = [
            f"{manager} {prefix} {name} {version}"
            for (manager, prefix, name), version in sorted(now.items())
            if base.get((manager, prefix, name)) != version and (manager, name, version) not in known
            if (manager, name) not in (("pip", "pip"), ("pip", "setuptools"))  # A new virtual environment has these.
        ]
        return [Pinned(*key, lines) for key, lines in pins.items()], others


def _listing(origin: p.Origin, name: str, only: str = "") -> tuple[p.Step, ...]:
    run = p.Run(origin, f"mkdir -p {RECORDS} && /bin/sh {HELPER} {only} >{RECORDS}/{name}")
    return p.File(origin, HELPER, SCRIPT.read_text()), run


def _pin(package: Package) -> str:
    if package.manager == "rpm":
        return f"{package.name}-{package.version}"
    return f"{package.name}={package.version}{AUTOMATIC * package.automatic}"


def _name_and_version(manager: str, pin: str) -> tuple[str, str]:
    name, version, build = [*re.split(r"[ =\[]+", pin), "", ""][:3]
    return (name, f"{version}={build}") if manager == "conda" else (canonicalize_name(name), version)
