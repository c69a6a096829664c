"""For `imgbuild lock`: a plan whose steps write down what they install, and the reading of those records."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from imgbuild import environment
from imgbuild import plan as p
from imgbuild.engines.protocol import Engine
from imgbuild.errors import Place
from imgbuild.pipeline.installed import SCRIPT, parse_installed, read_installed
from imgbuild.recipe.pins import AUTOMATIC, Key, Pinned, key_of_step, with_request

RECORDS = f"{environment.HOME}/records"
HELPER = f"{environment.HOME}/build/record.sh"


class Recording:
    def __init__(self, plan: p.Plan) -> None:
        self._keys: list[Key] = []
        self._origin = p.Origin(Place(str(plan.recipe)))
        recording = plan.with_steps(self._recording)
        stages = dict.fromkeys(stage for stage, _, _ in self._keys if stage)
        collected = (p.CopyFromStage(self._origin, stage, RECORDS, RECORDS) for stage in stages)
        script = p.File(self._origin, f"{HELPER}.base", SCRIPT.read_text())
        listing = p.Run(self._origin, f"mkdir -p {RECORDS} && /bin/sh {HELPER}.base >{RECORDS}/base")
        self.plan = replace(recording, steps=(script, listing, *recording.steps, *collected))

    def _recording(self, stage: str, steps: Sequence[p.Step]) -> Iterator[p.Step]:
        user = None
        for step in steps:
            user = step if isinstance(step, p.User) else user
            if (key := key_of_step(stage, step)) is None:
                yield step
                continue
            record = f"{RECORDS}/{len(self._keys)}"
            self._keys.append(key)
            if isinstance(step, p.File):
                yield with_request(step, record=record)
                continue
            yield p.File(step.origin, HELPER, Path(__file__).with_name("record.sh").read_text())
            yield from [p.User(step.origin, "root")] if user else []
            yield from (p.Run(step.origin, f"/bin/sh {HELPER} {record}.before"), step)
            yield p.Run(step.origin, f"/bin/sh {HELPER} {record}")
            yield from [user] if user else []

    def read(self, engine: Engine, image: str) -> tuple[list[Pinned], list[str]]:
        """Return each step's pins, and the packages that `run` steps have installed."""
        dump = f'cd {RECORDS} && for name in *; do printf \'\\000%s\\n\' "$name" && /bin/cat "$name"; done'
        text = engine.run(image, ["/bin/sh", "-c", dump]).checked("cannot read what was installed").stdout.decode()
        records = {name: body for name, _, body in (part.partition("\n") for part in text.split("\0"))}
        pins: dict[Key, list[str]] = {}
        for number, key in enumerate(self._keys):
            before = {line.removesuffix(AUTOMATIC) for line in records.get(f"{number}.before", "").splitlines()}
            lines = records.get(str(number), "").splitlines()
            pins.setdefault(key, []).extend(line for line in lines if line.removesuffix(AUTOMATIC) not in before)
        known = {(key[1], *_name_and_version(key[1], pin)) for key, lines in pins.items() for pin in lines}
        base, now = parse_installed(records["base"]).packages, read_installed(engine, image).packages
        others = [
            f"{manager} {prefix} {name} {version}"
            for (manager, prefix, name), version in sorted(now.items())
            if base.get((manager, prefix, name)) != version and (manager, name, version) not in known
            if (manager, name) not in (("pip", "pip"), ("pip", "setuptools"))  # A new virtual environment has these.
        ]
        return [Pinned(*key, lines) for key, lines in pins.items()], others


def _name_and_version(manager: str, pin: str) -> tuple[str, str]:
    name, version, build = [*re.split(r"[ =\[]+", pin), "", ""][:3]
    if manager == "conda":
        return name, f"{version}={build}"
    return (canonicalize_name(name) if manager == "pip" else name.partition(":")[0]), version
