"""Chooses a runtime, and becomes it."""

import shutil
from collections.abc import Sequence
from typing import NoReturn

from imgbuild.cluster.request import Bind
from imgbuild.cluster.slurm import shipped
from imgbuild.errors import Error, bad_input, check_choice
from imgbuild.progress import Progress
from imgbuild.run.image import RunImage
from imgbuild.run.launch import RUNTIMES, Launch, preferred
from imgbuild.run.session import Session
from imgbuild.runtimes import Unavailable
from imgbuild.system import cache, local, process

ALIASES = {"pyxis": "enroot", "singularity": "apptainer"}


def check(runtime: str, binds: Sequence[Bind]) -> None:
    check_choice("runtime", ALIASES.get(runtime, runtime), ["auto", *RUNTIMES])
    for bind in binds:
        if not bind.source.exists():
            raise bad_input(f"--bind: there is no {bind.source}")


def run(
    image: RunImage,
    command: Sequence[str],
    progress: Progress,
    *,
    runtime: str,
    binds: Sequence[Bind],
    env: Sequence[tuple[str, str | None]],
) -> NoReturn:
    # Not afterwards, when the image's own file could go.
    cache.prune(cache.limit())
    local.prune(cache.limit())
    # The runtime takes over our PID. So this directory counts as in use until it ends, and the next run removes it.
    with local.scratch() as scratch, image.holding:
        names = preferred(image) if runtime == "auto" else [ALIASES.get(runtime, runtime)]
        session = Session(command, binds, env, scratch, image.source)
        name, launch = _first_that_works(names, image, session)
        for stamp, directories in session.unseeded.items():
            (scratch / "seed").mkdir(exist_ok=True)
            copy = ["/bin/sh", "-c", shipped("seed"), "seed", *directories]
            seeding = RUNTIMES[name](image, Session(copy, (), (), scratch / "seed", image.source, seeding=True))
            process.run(seeding.argv, env=seeding.env).checked("cannot copy the image's writable directories")
            stamp.touch()
        if launch.lacks:
            progress.warn(f"the command will not see the GPU: {name} lacks {launch.lacks}")
        process.become(launch.argv, launch.env)


def _first_that_works(names: Sequence[str], image: RunImage, session: Session) -> tuple[str, Launch]:
    """One that can pass the GPU on beats one that cannot."""
    reasons, without_gpu = [], []
    for name in names:
        try:
            launch = RUNTIMES[name](image, session)
        except Unavailable as reason:
            reasons.append(f"{name}: {reason}")
            continue
        if not launch.lacks:
            return name, launch
        without_gpu.append((name, launch))
        if not any(shutil.which(program) for program in ("apptainer", "singularity", "nvidia-container-cli")):
            break
    if without_gpu:
        return without_gpu[0]
    if len(reasons) == 1:
        raise Error(f"cannot use {reasons[0]}")
    raise Error("no runtime works on this machine", details="\n".join(f"  {reason}" for reason in reasons))
