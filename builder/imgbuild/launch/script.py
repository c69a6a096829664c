"""A Launch as a bash script: its values, followed by the shipped scripts that act on them."""

import base64
import gzip
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from imgbuild import shell
from imgbuild.launch import Launch, Start
from imgbuild.system import process

SCRIPTS = Path(__file__).with_name("scripts")
INCLUDE = re.compile(r"(?m)^(?:source|\.) (\.\.?/\S+\.sh)\n")
PACKED = "IMGBUILD_JOB"  # load.sh runs the script that this variable holds.


def bundle(*scripts: Path, included: set[Path] | None = None) -> str:
    """Join shipped scripts. Each `source ./FILE` becomes that file's text, the first time that it is named."""
    included, parts = set() if included is None else included, list[str]()
    for script in (path.resolve() for path in scripts):
        if script not in included:
            included.add(script)
            text = re.sub(r"\A# shellcheck shell=.*\n", "", script.read_text())
            pieces = enumerate(INCLUDE.split(text))  # Every second one is the name of a file.
            parts += (bundle(script.parent / piece, included=included) if i % 2 else piece for i, piece in pieces)
    return "".join(parts)


def render(launch: Launch, start: Start, scheduler: Path, call: str, *, first: Sequence[Path] = ()) -> str:
    """`call` starts the job, with a function of the `scheduler`'s script. The `first` scripts run before --setup."""
    settings = "".join(_assignments(_settings(launch, start)))
    included = set[Path]()
    parts = [
        settings,
        # Two submissions of one script have different numbers. One number may come again for another script.
        f"launch_token={hashlib.sha256(os.fsencode(f'{settings}{launch.values_file}')).hexdigest()[:12]}\n",
        f"source {shell.quote(str(launch.values_file))} || exit\n" if launch.values_file else values(launch),
        "\n# The rest is the same in every job.\n\n",
        bundle(*first, SCRIPTS / "setup.sh", included=included),
        *(
            f"IFS= read -r -d '' launch_{name} <<'END_OF_SCRIPT'\n{bundle(SCRIPTS / f'{name}.sh')}END_OF_SCRIPT\n"
            for name in ("start", "seed")
        ),
        bundle(scheduler, start.script, included=included),
        f"\n{call}\n",
    ]
    return "".join(parts)


def values(launch: Launch) -> str:
    """Return the lines that hold the values of the user's variables."""
    return "".join(_assignments({"values": _pairs(launch.env), "fallbacks": _pairs(launch.fallbacks)}))


def _settings(launch: Launch, start: Start) -> dict[str, object]:
    """Return the variables that launch.sh describes."""
    image = launch.image
    return {
        "command": list(launch.command),
        "image": start.image,
        "is_file": isinstance(start.image, Path),
        "immutable": image.immutable,
        "offset": image.offset,
        "top": start.top,
        "top_id": start.top and image.id,
        "removed": start.top and list(image.removed),
        "mpi": image.mpi,
        "host_mpi": launch.host_mpi,
        "allow_tcp": launch.allow_tcp,
        "libraries": list(image.libraries),
        "software": launch.host_mpi and list(image.software),
        "runtime": list(start.words),
        "workdir": launch.workdir,
        "project": launch.project,
        "subdirectory": launch.subdirectory,
        "results": launch.results,
        "parent": launch.parent,
        "home": launch.home,
        "home_inside": launch.home_inside,
        "home_is_own": launch.home is None or bool(launch.home_inside),
        "stage": launch.stage,
        "stage_inside": launch.stage_inside,
        "binds": [
            word for one in launch.binds for word in (str(one.source), one.target, "ro" if one.read_only else "rw")
        ],
        "inherited": [name for name, value in launch.env.items() if value is None],
        "context": _pairs(launch.context or {}),
        "setup": list(launch.setup),
        "caches": launch.keep_caches and image.name,
        "writable": list(image.writable),
        "kept": launch.kept,
        "is_job": launch.context is None,
        "is_interactive": launch.interactive,
        "record": launch.record,
        "downloads": launch.downloads,
        "sweep": launch.sweep.words(),
        "resume": None if launch.resume is None else str(launch.resume),
        "resume_signal": launch.resume is not None and launch.resume_signal,
        "is_plugin": start.is_plugin,
        "per_user": image.has_per_user_caches,
        "sets_capabilities": image.sets_capabilities,
        "occupied": list(image.occupied),
        "uid": None if start.uid is None else str(start.uid),
        "accounts": image.accounts,
    }


def _pairs(variables: Mapping[str, str | None]) -> list[str]:
    return [f"{name}={value}" for name, value in variables.items() if value is not None]


def _assignments(settings: Mapping[str, object]) -> Iterator[str]:
    for name, value in settings.items():
        if value:
            yield assignment(name, value)


def assignment(name: str, value: object) -> str:
    if isinstance(value, list):
        return f"launch_{name}=({shell.join(value)})\n"
    return f"launch_{name}={shell.quote('yes' if value is True else str(value))}\n"


def packed(script: str) -> str:
    """Return an assignment that carries a script where only one line fits. `loader` runs it."""
    return f"{PACKED}={base64.b64encode(gzip.compress(os.fsencode(script), mtime=0)).decode()}"


def loader() -> str:
    return (SCRIPTS / "load.sh").read_text().splitlines()[-1]


def usable_gpu() -> str:
    """Return "nvidia" or "amd" if this user has such a GPU here."""
    return process.run(["bash", "-c", f"{bundle(SCRIPTS / 'gpu.sh')}usable_gpu"], env={"BASH_ENV": None}).text
