"""Chooses a runtime, and becomes the script that runs a Launch under it."""

import functools
import hashlib
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from imgbuild import runtimes, shell
from imgbuild.errors import Error, bad_input, check_choice
from imgbuild.launch import SEED, Bind, Launch, Start, script
from imgbuild.launch.given import local_paths
from imgbuild.launch.image import LaunchImage, file_name
from imgbuild.progress import Progress
from imgbuild.run.image import RunImage
from imgbuild.run.kept import bring_up_to_date
from imgbuild.runtimes import Unavailable
from imgbuild.sources import Conversion, Source, file_kind
from imgbuild.system import cache, local, process

HOME = "/home/imgbuild"
PASSED_ON = re.compile(r"TERM|COLORTERM|USER|LOGNAME|(CUDA|ROCR|HIP)_VISIBLE_DEVICES")
# What one of several tasks needs to find the others.
OF_A_TASK = re.compile(r"(SLURM|PMIX?|OMPI|PRTE|HYDRA|MPI)_\w+|(LOCAL_)?RANK|WORLD_SIZE|MASTER_(ADDR|PORT)")
COUNTS = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def check(launch: Launch, runtime: str) -> None:
    """Find mistakes before anything is built."""
    check_choice("runtime", runtimes.LOCAL_ALIASES.get(runtime, runtime), ["auto", *runtimes.LOCAL])
    process.require("bash", "run", "Install it with the system's package manager.")
    for option, path in (("--stage", launch.stage), *(("--bind", bind.source) for bind in launch.binds)):
        if path and not path.exists():
            raise bad_input(f"{option}: there is no {path}")
    for name, value in launch.env.items():
        if value is None and name not in os.environ:
            raise bad_input(f"--env {name}: you have no variable of that name", advice=f"Write --env {name}=VALUE.")


def run(launch: Launch, source: Source, conversion: Conversion, progress: Progress, *, runtime: str) -> NoReturn:
    """`launch` has all but its image, which `source` names."""
    # The script takes over our PID. So this directory counts as in use until it ends, and the next run removes it.
    with local.scratch() as scratch, RunImage(source, conversion, progress, scratch) as held:
        gpu = script.usable_gpu()
        names = _preferred(held) if runtime == "auto" else [runtimes.LOCAL_ALIASES.get(runtime, runtime)]
        name, image, start = _first_that_works(names, held, gpu)
        if launch.host_mpi:
            read = held.converted(image.kind if image.kind != "engine" else "sqsh", thorough=True)
            image = replace(image, mpi=None, libraries=read.libraries, software=read.software)
        cache.prune(cache.limit(), cache.STARTED)
        local.prune(cache.limit(), cache.STARTED)
        if start.lacks:
            progress.warn(f"the command will not see the GPU: {name} lacks {start.lacks}")
        # Not the user's own home, whose packages and start-up files would reach the command.
        home = local.root() / "home"
        kept = home / ".writable" / hashlib.sha256(os.fsencode(source.key)).hexdigest()[:16]
        if image.writable:
            version = image.id or ascii(Path(str(image.location)).stat().st_mtime_ns)
            bring_up_to_date(kept, version, functools.partial(_copy_out, image, start))
        launch = replace(
            launch,
            image=image,
            results=launch.results or local_paths().pattern("."),
            # Images share a home, unless one has settings of its own for it.
            home=launch.home or (home / f".home-{file_name(image.home_settings)}" if image.home_settings else home),
            home_inside="" if launch.home else HOME,
            kept=kept,
            context=_context(image, progress),
        )
        process.become(_command(launch, start, gpu, scratch), {**start.env, "BASH_ENV": None})


def _command(launch: Launch, start: Start, gpu: str, scratch: Path) -> list[str]:
    call = shell.join(["run_here", str(local.root()), gpu])
    text = script.render(launch, start, Path(__file__).with_name("here.sh"), call)
    (scratch / "run").write_bytes(os.fsencode(text))
    return ["bash", str(scratch / "run")]


def _copy_out(image: LaunchImage, start: Start, to: Path) -> None:
    """Start the container once more, to copy what the image has in its writable directories."""
    for directory in image.writable:
        Path(f"{to}{directory}").mkdir(parents=True, exist_ok=True)
    command = ["/bin/sh", "/.imgbuild-start/seed", *image.writable]
    bare, binds, beside = replace(image, writable=()), [Bind(to, SEED)], to.parent
    launch = Launch(
        bare, command, workdir=beside, results=str(beside).replace("%", "%%"), home=beside, binds=binds, context={}
    )
    done = process.run(_command(launch, start, "", beside), env={**start.env, "BASH_ENV": None})
    done.checked("cannot copy the image's writable directories")


def _context(image: LaunchImage, progress: Progress) -> dict[str, str]:
    """Return those of our own variables that the command gets."""
    is_task = any(os.environ.get(name, "1") != "1" for name in COUNTS)
    if is_task and image.mpi not in (None, "none") and not {"PMI_RANK", "PMIX_RANK"} & set(os.environ):
        progress.warn(f"each task of an MPI program will be rank 0 of 1, unless srun gets --mpi={image.mpi}")
    names = (name for name in os.environ if PASSED_ON.fullmatch(name) or (is_task and OF_A_TASK.fullmatch(name)))
    return {name: os.environ[name] for name in names if shell.NAME.fullmatch(name)}


def _preferred(image: RunImage) -> list[str]:
    """Order the runtimes: first the one that has the image already."""
    first = [
        runtimes.NATIVE[form] for form in (*image.engines, file_kind(image.source.name)) if form in runtimes.NATIVE
    ]
    return list(dict.fromkeys([*first, *runtimes.LOCAL]))


def _first_that_works(names: Sequence[str], source: RunImage, gpu: str) -> tuple[str, LaunchImage, Start]:
    """One that can pass the GPU on beats one that cannot."""
    reasons, without_gpu = [], []
    for name in names:
        try:
            image, start = runtimes.local(name).here(source, gpu)
        except Unavailable as reason:
            reasons.append(f"{name}: {reason}")
            continue
        if not start.lacks:
            return name, image, start
        without_gpu.append((name, image, start))
        if not any(map(shutil.which, runtimes.GPU_PROGRAMS)):
            break
    if without_gpu:
        return without_gpu[0]
    if len(reasons) == 1:
        raise Error(f"cannot use {reasons[0]}")
    raise Error("no runtime works on this machine", details="\n".join(f"  {reason}" for reason in reasons))
